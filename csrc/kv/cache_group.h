// The policy of each type of cache group: which pages a sequence needs, and which it may free.
#pragma once

#include <memory>

#include "kv/kv_cache_layout.h"

namespace tiercel {

// A page index is a position divided by the page size.
class CacheGroup {
 public:
  virtual ~CacheGroup() = default;

  // Returns the first page index that the token at `position` reads. Once every earlier token is
  // computed, the sequence may free the pages before it, and a prefix hit can do without them.
  virtual int get_first_page_index(int position) const = 0;

  // Returns the end of the page indices that a sequence of `token_count` tokens needs, if its next
  // chunk starts at `position`.
  virtual int get_end_page_index(int position, int token_count) const = 0;

  // Returns the largest number of pages that a sequence of up to `token_count` tokens needs at
  // once.
  virtual int count_max_pages(int token_count) const = 0;
};

// A chunk has at most `max_chunk_tokens`.
std::unique_ptr<CacheGroup> make_cache_group(const KvGroupSpec&, int page_size,
                                             int max_chunk_tokens);

}  // namespace tiercel
