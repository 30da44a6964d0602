// Reference counts and the eviction order of the KV pages. It never touches their contents.
#pragma once

#include <cstdint>
#include <list>
#include <vector>

namespace tiercel {

// A page is referenced, evictable (unreferenced, but in the prefix cache) or free.
class PagePool {
 public:
  explicit PagePool(int page_count);

  int size() const { return int(ref_counts_.size()); }
  int available_count() const { return int(free_.size() + evictable_.size()); }
  int get_ref_count(int32_t page) const { return ref_counts_[page]; }

  // Returns a page with one reference: a free one, or else the one that has been evictable longest,
  // which the caller must remove from the prefix cache. available_count() must not be 0.
  int32_t allocate_page();

  // The page must be referenced or evictable.
  void retain_page(int32_t page);

  // After its last reference, the page is evictable if `is_cached`, and otherwise free.
  void release_page(int32_t page, bool is_cached);

 private:
  std::vector<int> ref_counts_;
  std::vector<int32_t> free_;  // a stack, so that memory that is already committed is used first
  std::list<int32_t> evictable_;
  std::vector<std::list<int32_t>::iterator> evictable_entries_;  // by page
};

}  // namespace tiercel
