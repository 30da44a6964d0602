#include "kv/kv_cache_manager.h"

#include <algorithm>

#include "tensor/alignment.h"

namespace tiercel {
namespace {

// A later request can resume anywhere in this many pages at the end of a prompt. They usually cover
// the last user message, and what a chat template rewrites in the next turn.
constexpr int kResumablePromptPages = 16;

TokenPath get_path(const SequenceKv& kv, std::span<const int32_t> tokens) {
  return {kv.cache_namespace, kv.nodes, tokens};
}

}  // namespace

int count_required_pages(std::span<const KvGroupSpec> groups, int page_size, int max_chunk_tokens,
                         int token_count) {
  int count = 0;
  for (const KvGroupSpec& spec : groups) {
    count += make_cache_group(spec, page_size, max_chunk_tokens)->count_max_pages(token_count);
  }
  return count;
}

KvCacheManager::KvCacheManager(const KvManagerConfig& config)
    : config_(config),
      pool_(config.page_count),
      cache_(config.page_count, config.page_size, int(config.groups.size())),
      page_shapes_(config.page_count) {
  for (const KvGroupSpec& spec : config.groups) {
    groups_.push_back(make_cache_group(spec, config.page_size, config.max_chunk_tokens));
  }
  if (config.state.slot_count > 0)
    states_ = std::make_unique<StateCache>(config.state, cache_, config.page_size);
}

KvCacheManager::PrefixHit KvCacheManager::match_prefix(uint64_t cache_namespace,
                                                       std::span<const int32_t> tokens) const {
  PrefixHit hit{cache_.match_prefix(cache_namespace, tokens)};
  hit.token_count = hit.match.token_count;
  // A group that accepts a hit may reject a shorter one, so repeat until every group agrees. The
  // recurrent state follows the groups that have pages.
  const int total_count = group_count() + (states_ != nullptr);
  for (int group = 0, agreeing_count = 0; agreeing_count < total_count;
       group = (group + 1) % total_count) {
    const TokenPath path{cache_namespace, hit.match.nodes, tokens.first(hit.token_count)};
    const int count = group < group_count() ? find_longest_hit(hit.match, group, hit.token_count)
                                            : states_->find_snapshot(path).token_count;
    agreeing_count = count == hit.token_count ? agreeing_count + 1 : 1;
    hit.token_count = count;
  }
  return hit;
}

// Returns the longest prefix of `match` after which `group` has every page that the next token
// reads.
int KvCacheManager::find_longest_hit(const PrefixCache::Match& match, int group,
                                     int max_token_count) const {
  int longest = 0;
  int run_start = 0;  // of the consecutive nodes that have a page
  for (int index = 0; index * config_.page_size < max_token_count; ++index) {
    const int token_count = std::min(max_token_count, (index + 1) * config_.page_size);
    if (match.nodes[index]->get_page(group) == kNoPage) {
      run_start = index + 1;
    } else if (groups_[group]->get_first_page_index(token_count) >= run_start) {
      longest = token_count;
    }
  }
  return longest;
}

int KvCacheManager::count_admission_pages(const PrefixHit& hit, int token_count) const {
  int count = 0;
  for (int group = 0; group < group_count(); ++group) {
    const int first_index = groups_[group]->get_first_page_index(hit.token_count);
    count += groups_[group]->get_end_page_index(hit.token_count, token_count) - first_index;
    for (int index = first_index; index < hit.token_count / config_.page_size; ++index) {
      count -= pool_.get_ref_count(hit.match.nodes[index]->get_page(group)) > 0;
    }
  }
  return count;
}

void KvCacheManager::start_sequence(SequenceKv& kv, const PrefixHit& hit,
                                    std::span<const int32_t> tokens,
                                    std::span<const int> snapshot_hints) {
  const int shared_count = hit.token_count / config_.page_size;
  kv.branch_position = hit.match.token_count;
  kv.nodes.assign(hit.match.nodes.begin(), hit.match.nodes.begin() + shared_count);
  for (PrefixCache::Node* node : kv.nodes) cache_.retain_node(node);

  // A partial page is referenced too, so that allocating for one group cannot evict the page that a
  // later group copies.
  kv.tables.resize(group_count());
  for (int group = 0; group < group_count(); ++group) {
    PageTable& table = kv.tables[group];
    table.first_index = groups_[group]->get_first_page_index(hit.token_count);
    table.pages.assign(table.first_index, kNoPage);
    for (int index = table.first_index; index < ceil_div(hit.token_count, config_.page_size);
         ++index) {
      pool_.retain_page(table.pages.emplace_back(hit.match.nodes[index]->get_page(group)));
    }
  }
  for (int group = 0; group < group_count() && hit.token_count % config_.page_size > 0; ++group) {
    int32_t& page = kv.tables[group].pages.back();
    release_page(page);  // In a full pool, it then serves as its own copy.
    page = allocate_page(group, page);
  }
  allocate_pages(kv, hit.token_count, int(tokens.size()));
  if (states_) {
    states_->start_sequence(kv.state, get_path(kv, tokens.first(hit.token_count)), snapshot_hints);
  }
}

bool KvCacheManager::allocate_pages(SequenceKv& kv, int position, int token_count) {
  for (int group = 0; group < group_count(); ++group) {
    std::vector<int32_t>& pages = kv.tables[group].pages;
    const int end_index = groups_[group]->get_end_page_index(position, token_count);
    while (int(pages.size()) < end_index) {
      if (pool_.available_count() == 0) return false;
      pages.push_back(allocate_page(group));
    }
  }
  return true;
}

int32_t KvCacheManager::allocate_page(int group, int32_t source) {
  const int32_t page = pool_.allocate_page();
  cache_.detach_page(page);
  const HeadShape& shape = config_.groups[group].heads;
  const HeadShape* previous_shape = std::exchange(page_shapes_[page], &shape);
  // Backend::clear_page() explains why a page of another shape must be cleared.
  if (source != kNoPage || (previous_shape && *previous_shape != shape)) {
    page_copies_.push_back({source, page});
  }
  return page;
}

void KvCacheManager::commit_tokens(SequenceKv& kv, std::span<const int32_t> computed_tokens,
                                   bool include_partial) {
  cache_pages(kv, computed_tokens, include_partial, false);
  if (states_) states_->commit_snapshots(kv.state, get_path(kv, computed_tokens));
  for (int group = 0; group < group_count(); ++group) {
    PageTable& table = kv.tables[group];
    const int first_index = groups_[group]->get_first_page_index(int(computed_tokens.size()));
    while (table.first_index < first_index) {
      release_page(std::exchange(table.pages[table.first_index++], kNoPage));
    }
  }
}

void KvCacheManager::free_pages(SequenceKv& kv, std::span<const int32_t> computed_tokens) {
  cache_pages(kv, computed_tokens, true, true);
  if (states_) states_->free_slots(kv.state, get_path(kv, computed_tokens));
  // A page is useless without the pages before it, so the last are released, and evicted, first.
  int end_index = 0;
  for (const PageTable& table : kv.tables) end_index = std::max(end_index, int(table.pages.size()));
  for (int index = end_index - 1; index >= 0; --index) {
    for (const PageTable& table : kv.tables) {
      if (index >= table.first_index && index < int(table.pages.size()))
        release_page(table.pages[index]);
    }
  }
  for (PrefixCache::Node* node : kv.nodes) cache_.release_node(node);
  kv.tables.clear();
  kv.nodes.clear();
}

// This is always true for full attention, whose first page index is 0.
bool KvCacheManager::should_cache_page(const SequenceKv& kv, int group, int index) const {
  const CacheGroup& policy = *groups_[group];
  const int resumable_position = kv.prompt_length - kResumablePromptPages * config_.page_size;
  if (index >= policy.get_first_page_index(resumable_position)) return true;
  const int branch_index = kv.branch_position / config_.page_size;
  return branch_index > 0 && index <= branch_index &&
         index >= policy.get_first_page_index(branch_index * config_.page_size);
}

// If `is_final`, the pages that are still in a window are cached too, so that a sequence that was
// preempted or cancelled during prefill can resume.
void KvCacheManager::cache_pages(SequenceKv& kv, std::span<const int32_t> tokens,
                                 bool include_partial, bool is_final) {
  const auto acquire_next_node = [&] {
    const auto rest = tokens.subspan(kv.nodes.size() * config_.page_size);
    return cache_.acquire_node(kv.cache_namespace, kv.nodes.empty() ? nullptr : kv.nodes.back(),
                               rest.first(std::min<size_t>(rest.size(), config_.page_size)));
  };
  const int first_new_index = int(kv.nodes.size());
  const int full_count = int(tokens.size()) / config_.page_size;
  while (int(kv.nodes.size()) < full_count) kv.nodes.push_back(acquire_next_node());
  const bool has_partial = include_partial && tokens.size() % config_.page_size > 0;
  PrefixCache::Node* partial_node = has_partial ? acquire_next_node() : nullptr;

  for (int group = 0; group < group_count(); ++group) {
    const PageTable& table = kv.tables[group];
    for (int index = is_final ? table.first_index : first_new_index;
         index < full_count + has_partial; ++index) {
      if (!is_final && !should_cache_page(kv, group, index)) continue;
      if (index < full_count) {
        cache_full_page(kv, group, index);
      } else {
        cache_.attach_page(partial_node, group, table.pages[index]);
      }
    }
  }
  cache_.release_node(partial_node);
}

// Equal tokens give equal KV, so if the cache already has this page, the sequence takes that one.
void KvCacheManager::cache_full_page(SequenceKv& kv, int group, int index) {
  int32_t& page = kv.tables[group].pages[index];
  const int32_t cached_page = cache_.attach_page(kv.nodes[index], group, page);
  if (cached_page == page) return;
  pool_.retain_page(cached_page);
  release_page(std::exchange(page, cached_page));
}

}  // namespace tiercel
