#include "kv/cache_group.h"

#include <algorithm>

#include "tensor/alignment.h"

namespace tiercel {
namespace {

// A prompt's pages are all allocated at admission, so that it cannot run out of them half computed.
class FullAttentionGroup final : public CacheGroup {
 public:
  explicit FullAttentionGroup(int page_size) : page_size_(page_size) {}

  int get_first_page_index(int) const override { return 0; }
  int get_end_page_index(int, int token_count) const override {
    return count_max_pages(token_count);
  }
  int count_max_pages(int token_count) const override { return ceil_div(token_count, page_size_); }

 private:
  const int page_size_;
};

// A sequence holds the pages of its window and of its next chunk.
class SlidingWindowGroup final : public CacheGroup {
 public:
  SlidingWindowGroup(int window, int page_size, int max_chunk_tokens)
      : window_(window), page_size_(page_size), max_chunk_tokens_(max_chunk_tokens) {}

  int get_first_page_index(int position) const override {
    return std::max(0, position + 1 - window_) / page_size_;
  }

  int get_end_page_index(int position, int token_count) const override {
    return ceil_div(std::min(token_count, position + max_chunk_tokens_), page_size_);
  }

  // The window may start at the last slot of a page, which adds one.
  int count_max_pages(int token_count) const override {
    const int span = std::min(window_, token_count) - 1 + max_chunk_tokens_;
    return std::min(ceil_div(token_count, page_size_), ceil_div(span - 1, page_size_) + 1);
  }

 private:
  const int window_, page_size_, max_chunk_tokens_;
};

}  // namespace

std::unique_ptr<CacheGroup> make_cache_group(const KvGroupSpec& spec, int page_size,
                                             int max_chunk_tokens) {
  if (spec.window == 0) return std::make_unique<FullAttentionGroup>(page_size);
  return std::make_unique<SlidingWindowGroup>(spec.window, page_size, max_chunk_tokens);
}

}  // namespace tiercel
