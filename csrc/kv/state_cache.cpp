#include "kv/state_cache.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tiercel {
namespace {

TokenPath truncate_path(TokenPath path, int token_count) {
  path.tokens = path.tokens.first(token_count);
  return path;
}

}  // namespace

StateCache::StateCache(const StateCacheConfig& config, PrefixCache& prefix_cache, int page_size)
    : config_(config),
      prefix_cache_(prefix_cache),
      page_size_(page_size),
      slots_(config.slot_count),
      free_slots_(config.slot_count),
      available_count_(config.slot_count) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

StateCache::Key StateCache::make_key(const TokenPath& path) const {
  const size_t page_count = path.tokens.size() / page_size_;
  return {path.cache_namespace,
          page_count > 0 ? path.nodes[page_count - 1] : nullptr,
          {path.tokens.begin() + page_count * page_size_, path.tokens.end()}};
}

StateCache::Hit StateCache::find_snapshot(TokenPath path) const {
  for (int token_count = int(path.tokens.size()); token_count > 0;) {
    const Key key = make_key(truncate_path(path, token_count));
    const int page_start = token_count - int(key.tokens.size());
    token_count = page_start - 1;
    // In sorted order, no prefix of the key is longer than what it shares with its predecessor.
    auto entry = snapshots_.upper_bound(key);
    if (entry == snapshots_.begin()) continue;
    const auto& [other, slot] = *--entry;
    if (other.cache_namespace != key.cache_namespace || other.parent != key.parent) continue;
    const int common_count = count_common_prefix(key.tokens, other.tokens);
    token_count = page_start + common_count;
    if (common_count == int(other.tokens.size())) return {slot, token_count};
  }
  return {};
}

void StateCache::start_sequence(SequenceState& state, const TokenPath& path,
                                std::span<const int> hints) {
  update_eviction_order(path, hints);
  const Hit hit = find_snapshot(path);
  state.source_slot = hit.slot;
  state.source_position = hit.slot == kNoSlot ? 0 : slots_[hit.slot].state_position;
  state.last_snapshot_position = hit.token_count;
  if (hit.slot != kNoSlot) retain_slot(hit.slot);
  if (available_count_ > 0) {
    state.slot = allocate_slot();
  } else {  // The snapshot was the only available slot, so the sequence continues in it.
    remove_snapshot(state.slot = hit.slot);
  }
}

// A conversation that resumes from a snapshot supersedes its earlier ones, except those that its
// hints still need and those at which other requests branched.
void StateCache::update_eviction_order(TokenPath path, std::span<const int> hints) {
  int later_position = INT32_MAX;  // of the next snapshot on the path
  for (Hit hit; (hit = find_snapshot(path)).slot != kNoSlot;) {
    const auto is_served = [&](int hint) {
      return hit.token_count <= hint && hint < later_position;
    };
    if (later_position == INT32_MAX || std::ranges::any_of(hints, is_served)) {
      mark_used(hit.slot);
    } else {
      slots_[hit.slot].is_superseded = !slots_[hit.slot].is_branch;
    }
    later_position = hit.token_count;
    path = truncate_path(path, hit.token_count - 1);
  }
}

void StateCache::mark_used(int32_t slot) {
  slots_[slot].last_use = ++use_counter_;
  slots_[slot].is_superseded = false;
}

StateTask StateCache::plan_task(SequenceState& state, int begin, int end, int commit_position,
                                std::vector<SnapshotPoint> points) {
  std::ranges::sort(points);
  std::vector<SnapshotPoint> selected;
  for (int previous = state.last_snapshot_position; const SnapshotPoint& point : points) {
    if (point.position <= std::max(begin, previous + config_.min_snapshot_distance) ||
        point.position > commit_position)
      continue;
    // The last point is kept in any case, since the conversation's next turn resumes there.
    if (int(selected.size()) == StateTask::kMaxStoreCount - 1) selected.pop_back();
    previous = selected.emplace_back(point).position;
  }

  StateTask task{.begin = begin,
                 .end = end,
                 .source_slot = state.source_slot,
                 .source_position = std::exchange(state.source_position, commit_position)};
  for (const SnapshotPoint& point : selected) {
    if (available_count_ == 0) break;
    const int32_t slot = allocate_slot();
    task.stores[task.store_count++] = {point.position, slot};
    state.pending_snapshots.push_back({point, slot});
    state.last_snapshot_position = point.position;
  }
  task.stores[task.store_count++] = {commit_position, state.slot};
  return task;
}

void StateCache::release_source(SequenceState& state) {
  const int32_t source = std::exchange(state.source_slot, state.slot);
  if (source != kNoSlot && source != state.slot) release_slot(source);
}

void StateCache::commit_snapshots(SequenceState& state, const TokenPath& computed) {
  std::erase_if(state.pending_snapshots, [&](const SequenceState::PendingSnapshot& snapshot) {
    const auto [position, is_branch] = snapshot.point;
    if (position > int(computed.tokens.size())) return false;
    add_snapshot(state, truncate_path(computed, position), snapshot.slot, position, is_branch);
    release_slot(snapshot.slot);
    return true;
  });
}

void StateCache::free_slots(SequenceState& state, const TokenPath& computed) {
  const int token_count = int(computed.tokens.size());
  if (state.source_position <= token_count &&
      token_count > state.last_snapshot_position + config_.min_snapshot_distance) {
    add_snapshot(state, computed, state.slot, state.source_position, /*is_branch=*/false);
  }
  for (const auto& snapshot : std::exchange(state.pending_snapshots, {}))
    release_slot(snapshot.slot);
  release_slot(std::exchange(state.slot, kNoSlot));
}

// Equal tokens give equal state, so if the cache already has this snapshot, it keeps that one.
void StateCache::add_snapshot(const SequenceState& state, const TokenPath& path, int32_t slot,
                              int state_position, bool is_branch) {
  const auto [entry, is_new] = snapshots_.try_emplace(make_key(path), slot);
  if (is_new) {
    slots_[slot] = {slots_[slot].ref_count, entry, state_position, state.tenant};
    ++snapshot_counts_[state.tenant];
    if (entry->first.parent) prefix_cache_.retain_node(entry->first.parent);
  }
  slots_[entry->second].is_branch |= is_branch;
  mark_used(entry->second);
}

void StateCache::remove_snapshot(int32_t slot) {
  const SnapshotMap::iterator entry = *std::exchange(slots_[slot].entry, std::nullopt);
  prefix_cache_.release_node(snapshots_.extract(entry).key().parent);
  if (--snapshot_counts_[slots_[slot].tenant] == 0) snapshot_counts_.erase(slots_[slot].tenant);
}

// No slot may be free. A linear search is negligible beside writing the slot that it finds.
int32_t StateCache::find_eviction_victim() const {
  int32_t victim = kNoSlot;
  std::pair<bool, uint64_t> victim_rank;
  for (int32_t index = 0; index < config_.slot_count; ++index) {
    const Slot& slot = slots_[index];
    if (slot.ref_count > 0) continue;
    const uint64_t age = use_counter_ + 1 - slot.last_use;
    const std::pair rank(slot.is_superseded, age * snapshot_counts_.at(slot.tenant));
    if (rank <= victim_rank) continue;
    victim = index;
    victim_rank = rank;
  }
  return victim;
}

int32_t StateCache::allocate_slot() {
  if (free_slots_.empty()) remove_snapshot(free_slots_.emplace_back(find_eviction_victim()));
  const int32_t slot = free_slots_.back();
  free_slots_.pop_back();
  retain_slot(slot);
  return slot;
}

void StateCache::retain_slot(int32_t slot) { available_count_ -= slots_[slot].ref_count++ == 0; }

void StateCache::release_slot(int32_t slot) {
  if (--slots_[slot].ref_count > 0) return;
  ++available_count_;
  if (!slots_[slot].entry) free_slots_.push_back(slot);
}

}  // namespace tiercel
