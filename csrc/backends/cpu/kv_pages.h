// The memory of the KV pages, which all cache groups share.
#pragma once

#include <algorithm>
#include <cstring>

#include "backends/cpu/processor.h"

namespace tiercel::cpu {

class KvPages {
 public:
  KvPages(Processor& cpu, int page_count, size_t page_bytes)
      : cpu_(cpu), page_bytes_(page_bytes), size_(page_count * page_bytes), memory_(size_) {
    cpu.numa.interleave_memory({memory_.data(), size_});  // Any thread may read any page.
  }

  size_t get_page_bytes() const { return page_bytes_; }
  uint8_t* get_page(int32_t page) const { return memory_.data() + page * page_bytes_; }

  // Faults in the memory up to the end of `last_page`; pages are first used in ascending order.
  // Otherwise several threads would fault on the same huge page, and each would zero a copy of it.
  // Every thread zeroes a huge page, even if fewer are needed yet, because that takes no longer.
  void commit_pages(int32_t last_page) {
    const size_t end = (last_page + 1) * page_bytes_;
    if (end <= committed_bytes_) return;
    const auto count_huge_pages = [&](size_t end_offset) {
      return int((end_offset - committed_bytes_ + kHugePageBytes - 1) / kHugePageBytes);
    };
    const int thread_count = cpu_.pool.size();
    const int count = std::min(ceil_div(count_huge_pages(end), thread_count) * thread_count,
                               count_huge_pages(size_));
    cpu_.pool.run("commit KV", count, [&](int index, int) {
      memory_.data()[committed_bytes_ + index * kHugePageBytes] = 0;
    });
    committed_bytes_ += count * kHugePageBytes;
  }

  void copy_page(int32_t source, int32_t destination) {
    if (source == destination) return;
    write_page("copy page", destination, [&](size_t offset, size_t size) {
      std::memcpy(get_page(destination) + offset, get_page(source) + offset, size);
    });
  }

  void clear_page(int32_t page) {
    write_page("clear page", page,
               [&](size_t offset, size_t size) { std::memset(get_page(page) + offset, 0, size); });
  }

 private:
  // Calls write(offset, size) for each part of the page, in parallel.
  template <class Write>
  void write_page(std::string_view name, int32_t page, Write write) {
    constexpr size_t kTaskBytes = 32 << 10;
    commit_pages(page);
    cpu_.pool.run(name, int((page_bytes_ + kTaskBytes - 1) / kTaskBytes), [&](int task, int) {
      const size_t offset = task * kTaskBytes;
      write(offset, std::min(kTaskBytes, page_bytes_ - offset));
    });
  }

  Processor& cpu_;
  const size_t page_bytes_, size_;
  Buffer<uint8_t> memory_;
  size_t committed_bytes_ = 0;
};

}  // namespace tiercel::cpu
