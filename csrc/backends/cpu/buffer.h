// Page-aligned memory that the operating system commits on first access.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <new>

namespace tiercel::cpu {

inline constexpr size_t kHugePageBytes = 2 << 20;

template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t count) { reserve(count); }

  T* data() const { return memory_.get(); }

  // Ensures capacity for `count` elements. Growing replaces the contents with zeros.
  T* reserve(size_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes > memory_.get_deleter().bytes) {
      void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (memory == MAP_FAILED) throw std::bad_alloc();
      madvise(memory, bytes, MADV_HUGEPAGE);
      memory_ = {static_cast<T*>(memory), Unmapper{bytes}};
    }
    return data();
  }

 private:
  struct Unmapper {
    size_t bytes;
    void operator()(T* memory) const { munmap(memory, bytes); }
  };
  std::unique_ptr<T, Unmapper> memory_{nullptr, Unmapper{0}};
};

}  // namespace tiercel::cpu
