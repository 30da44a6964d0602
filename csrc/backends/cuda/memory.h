// CUDA runtime error checking, and owners of device and pinned memory.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace tiercel::cuda {

inline void check_cuda(cudaError_t status, const char* operation) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed ") + operation + ": " +
                           cudaGetErrorString(status) + " (" + cudaGetErrorName(status) + ")");
}

constexpr size_t align_size(size_t size) { return (size + 15) / 16 * 16; }

// Destroys a CUDA handle. Errors are ignored, because every call fails after a device fault.
template <auto kDestroy>
struct HandleDeleter {
  void operator()(auto* handle) const { static_cast<void>(kDestroy(handle)); }
};
template <class Handle, auto kDestroy>
using UniqueHandle = std::unique_ptr<std::remove_pointer_t<Handle>, HandleDeleter<kDestroy>>;

using DeviceBuffer = UniqueHandle<uint8_t*, cudaFree>;
using PinnedBuffer = UniqueHandle<uint8_t*, cudaFreeHost>;

// Allocates device memory and enqueues its zeroing on `stream`.
inline DeviceBuffer allocate_device_buffer(size_t size, cudaStream_t stream) {
  void* memory = nullptr;
  size = std::max<size_t>(size, 1);
  check_cuda(cudaMalloc(&memory, size),
             ("to allocate " + std::to_string(size >> 20) + " MiB").c_str());
  DeviceBuffer bytes(static_cast<uint8_t*>(memory));
  check_cuda(cudaMemsetAsync(memory, 0, size, stream), "to zero memory");
  return bytes;
}

inline PinnedBuffer allocate_pinned_buffer(size_t size) {
  void* memory = nullptr;
  check_cuda(cudaMallocHost(&memory, size), "to allocate pinned memory");
  return PinnedBuffer(static_cast<uint8_t*>(memory));
}

// Page-locked host memory for one step's transfers, which the device reads and writes directly.
class PinnedArena {
 public:
  // Aligned to 16 bytes, and valid until reset().
  uint8_t* allocate(size_t size) {
    if (blocks_.empty() || used_ + size > capacity_) {
      capacity_ = std::max(size, 2 * capacity_ + (64 << 10)), used_ = 0;
      blocks_.push_back(allocate_pinned_buffer(capacity_));
    }
    return blocks_.back().get() + std::exchange(used_, used_ + align_size(size));
  }

  void reset() { used_ = 0; }

 private:
  std::vector<PinnedBuffer> blocks_;  // kept: cudaFreeHost synchronizes the device
  size_t capacity_ = 0, used_ = 0;
};

// Device memory that is freed all at once. The driver rounds an allocation up to 2 MiB, which could
// double the size of a small expert, so small allocations share slabs.
class DeviceArena {
 public:
  // Zeroed, and aligned to kAlignment.
  uint8_t* allocate(size_t size, cudaStream_t stream) {
    size = (size + kAlignment - 1) / kAlignment * kAlignment;
    const size_t slab_size = std::min(kMaxSlabBytes, total_size_ / 8);
    total_size_ += size;
    if (size > free_size_) {
      const bool starts_slab = 16 * size <= slab_size;
      blocks_.push_back(allocate_device_buffer(starts_slab ? slab_size : size, stream));
      if (!starts_slab) return blocks_.back().get();
      free_ = blocks_.back().get(), free_size_ = slab_size;
    }
    free_size_ -= size;
    return std::exchange(free_, free_ + size);
  }

 private:
  static constexpr size_t kAlignment = 256, kMaxSlabBytes = 256 << 20;

  std::vector<DeviceBuffer> blocks_;
  uint8_t* free_ = nullptr;
  size_t free_size_ = 0, total_size_ = 0;
};

// A growable device buffer. Old allocations are kept, because recorded launches and graphs still
// point to them.
class ScratchBuffer {
 public:
  template <class T>
  T* reserve(size_t count, cudaStream_t stream) {
    if (blocks_.empty() || count * sizeof(T) > size_) {
      size_ = std::max(count * sizeof(T), 2 * size_);
      blocks_.push_back(allocate_device_buffer(size_, stream));
    }
    return reinterpret_cast<T*>(blocks_.back().get());
  }

 private:
  std::vector<DeviceBuffer> blocks_;
  size_t size_ = 0;
};

}  // namespace tiercel::cuda
