// Allocates, shares and frees the KV pages and recurrent state of sequences, across all cache
// groups. It works with page and slot numbers and never touches their contents.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "kv/cache_group.h"
#include "kv/page_pool.h"
#include "kv/prefix_cache.h"
#include "kv/state_cache.h"

namespace tiercel {

struct KvManagerConfig {
  std::vector<KvGroupSpec> groups;
  int page_count;
  int page_size;
  int max_chunk_tokens;  // that one step computes for one sequence
  StateCacheConfig state = {};
};

// Returns the number of pages that one sequence of `token_count` tokens needs to run.
int count_required_pages(std::span<const KvGroupSpec> groups, int page_size, int max_chunk_tokens,
                         int token_count);

// A sequence's pages in one group. Full pages may be shared; the others belong to it alone.
struct PageTable {
  std::vector<int32_t> pages;  // by page index
  int first_index = 0;         // The entries before this one are kNoPage.
};

// Everything that one sequence holds. The manager sets all but the first two members.
struct SequenceKv {
  uint64_t cache_namespace = 0;
  int prompt_length = 0;
  int branch_position = 0;        // where its tokens left the prefix tree when it was admitted
  std::vector<PageTable> tables;  // by group; empty unless it is running
  std::vector<PrefixCache::Node*> nodes;  // one for each full page that has been computed
  SequenceState state;
};

// Only an unreferenced page is evicted, least recently released first, and only when none is free.
//
// Caching every page behind a sliding window would use as much memory as full attention. Such a
// page is therefore cached only where another request is likely to resume: near or after the end of
// the prompt, and where the sequence branches from an earlier one.
class KvCacheManager {
 public:
  // The first `token_count` tokens of `match` have the pages that every group needs to resume, and
  // a snapshot if the model has recurrent state.
  struct PrefixHit {
    PrefixCache::Match match;
    int token_count = 0;
  };

  explicit KvCacheManager(const KvManagerConfig&);

  int group_count() const { return int(groups_.size()); }
  const PagePool& page_pool() const { return pool_; }
  const PrefixCache& prefix_cache() const { return cache_; }

  // Each returns null if the model has no recurrent layer.
  StateCache* state_cache() { return states_.get(); }
  const StateCache* state_cache() const { return states_.get(); }

  // The hit is valid until a method that is not const is called.
  PrefixHit match_prefix(uint64_t cache_namespace, std::span<const int32_t> tokens) const;

  // Returns by how much start_sequence() would reduce the number of available pages.
  int count_admission_pages(const PrefixHit&, int token_count) const;

  // Shares the hit's full pages, copies a partial one, and allocates the rest, as allocate_pages()
  // does. count_admission_pages() must be available, and a state slot if the model needs one.
  void start_sequence(SequenceKv&, const PrefixHit&, std::span<const int32_t> tokens,
                      std::span<const int> snapshot_hints = {});

  // Allocates what a sequence of `token_count` tokens needs to compute a chunk that starts at
  // `position`. Returns false if the pages run out; the sequence keeps those that it got.
  bool allocate_pages(SequenceKv&, int position, int token_count);

  // Offers the KV of `computed_tokens` to other sequences: its full pages, and the rest too if
  // `include_partial`. Then frees the pages behind each window. Those tokens cannot be rolled back.
  void commit_tokens(SequenceKv&, std::span<const int32_t> computed_tokens, bool include_partial);

  // Caches all the computed pages that the sequence holds, and releases every page and slot.
  void free_pages(SequenceKv&, std::span<const int32_t> computed_tokens);

  // Returns the copies that must be made, in order, before any page allocated so far is written.
  std::vector<PageCopy> drain_page_copies() { return std::exchange(page_copies_, {}); }

 private:
  int find_longest_hit(const PrefixCache::Match&, int group, int max_token_count) const;
  bool should_cache_page(const SequenceKv&, int group, int index) const;
  void cache_pages(SequenceKv&, std::span<const int32_t> tokens, bool include_partial,
                   bool is_final);
  void cache_full_page(SequenceKv&, int group, int index);
  int32_t allocate_page(int group, int32_t source = kNoPage);
  void release_page(int32_t page) { pool_.release_page(page, cache_.contains_page(page)); }

  const KvManagerConfig config_;
  std::vector<std::unique_ptr<CacheGroup>> groups_;
  PagePool pool_;
  PrefixCache cache_;
  std::unique_ptr<StateCache> states_;
  std::vector<const HeadShape*> page_shapes_;  // by page: the shape that it last had, or null
  std::vector<PageCopy> page_copies_;
};

}  // namespace tiercel
