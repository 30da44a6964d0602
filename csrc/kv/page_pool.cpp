#include "kv/page_pool.h"

#include <numeric>

namespace tiercel {

PagePool::PagePool(int page_count)
    : ref_counts_(page_count), free_(page_count), evictable_entries_(page_count) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

int32_t PagePool::allocate_page() {
  if (free_.empty()) {
    free_.push_back(evictable_.front());
    evictable_.pop_front();
  }
  const int32_t page = free_.back();
  free_.pop_back();
  ref_counts_[page] = 1;
  return page;
}

void PagePool::retain_page(int32_t page) {
  if (ref_counts_[page]++ == 0) evictable_.erase(evictable_entries_[page]);
}

void PagePool::release_page(int32_t page, bool is_cached) {
  if (--ref_counts_[page] > 0) return;
  if (is_cached) {
    evictable_entries_[page] = evictable_.insert(evictable_.end(), page);
  } else {
    free_.push_back(page);
  }
}

}  // namespace tiercel
