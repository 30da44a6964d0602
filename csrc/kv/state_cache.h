// The cache group of recurrent state: allocates slots to sequences, and keeps snapshots in the
// others. It works with slot numbers and never touches their contents.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "kv/prefix_cache.h"
#include "kv/recurrent_state.h"

namespace tiercel {

struct StateCacheConfig {
  int slot_count = 0;  // 0 if the model has no recurrent layer
  // A snapshot is taken only if it saves more than this many tokens over the one before it.
  int min_snapshot_distance = 16;
};

// A position after which another request is likely to resume.
struct SnapshotPoint {
  int position;
  bool is_branch = false;  // If so, two requests were seen to diverge there.

  auto operator<=>(const SnapshotPoint&) const = default;
};

// The slots that one sequence holds. The cache sets all but the first member.
struct SequenceState {
  struct PendingSnapshot {
    SnapshotPoint point;
    int32_t slot;
  };

  uint32_t tenant = 0;
  int32_t slot = kNoSlot;          // its own, while it is running
  int32_t source_slot = kNoSlot;   // that its next task loads; at first a snapshot, or none
  int source_position = 0;         // of the state in `source_slot`
  int last_snapshot_position = 0;  // of the latest that it resumed from or planned
  std::vector<PendingSnapshot> pending_snapshots;  // that an uncommitted step writes
};

// A sequence's first tokens, and the prefix tree's nodes for at least their full pages.
struct TokenPath {
  uint64_t cache_namespace;
  std::span<PrefixCache::Node* const> nodes;
  std::span<const int32_t> tokens;
};

// A snapshot can be at any token. It is keyed by the prefix tree's node for its full pages and by
// its remaining tokens, so it is shared only within a cache namespace.
//
// A snapshot is evicted only when no slot is free. The first to go are those that a later snapshot
// of the same conversation superseded. Otherwise the victim has the largest product of its age and
// its tenant's snapshot count, so that a tenant with many requests mostly evicts its own snapshots,
// and an idle tenant's still expire.
class StateCache {
 public:
  struct Hit {
    int32_t slot = kNoSlot;
    int token_count = 0;
  };

  StateCache(const StateCacheConfig&, PrefixCache&, int page_size);

  int available_count() const { return available_count_; }  // free or evictable slots
  int get_ref_count(int32_t slot) const { return slots_[slot].ref_count; }

  // A quarter of the slots is reserved for snapshots, so that a full batch still has prefix hits.
  int get_max_sequence_count() const { return config_.slot_count - config_.slot_count / 4; }

  // Returns the snapshot of the longest prefix of the path, or an empty hit.
  Hit find_snapshot(TokenPath) const;

  // Gives the sequence a slot, and resumes it from the snapshot of exactly `path`, unless that is
  // empty. The snapshots that serve `hints` count as used. available_count() must not be 0.
  void start_sequence(SequenceState&, const TokenPath&, std::span<const int> hints);

  // Returns the task for positions [begin, end). The first `commit_position` tokens must never be
  // rolled back. It takes a snapshot at the `points` that are worth one, while slots are available.
  StateTask plan_task(SequenceState&, int begin, int end, int commit_position,
                      std::vector<SnapshotPoint> points);

  // Call it for each task once the whole step is planned, which may not evict a task's source.
  void release_source(SequenceState&);

  // Offers the pending snapshots within the computed tokens to other sequences.
  void commit_snapshots(SequenceState&, const TokenPath& computed);

  // Releases the sequence's slots. Its own becomes a snapshot of the computed tokens, without a
  // copy, unless its state is already past them.
  void free_slots(SequenceState&, const TokenPath& computed);

 private:
  struct Key {
    uint64_t cache_namespace;
    PrefixCache::Node* parent;    // the last full page, or null
    std::vector<int32_t> tokens;  // fewer than a page
    auto operator<=>(const Key&) const = default;
  };
  using SnapshotMap = std::map<Key, int32_t>;

  struct Slot {
    int ref_count = 0;
    std::optional<SnapshotMap::iterator> entry;  // if it is a snapshot, which the rest describes
    int state_position = 0;                      // The log has the tokens from here on.
    uint32_t tenant = 0;
    uint64_t last_use = 0;  // a value of use_counter_
    bool is_branch = false, is_superseded = false;
  };

  Key make_key(const TokenPath&) const;
  void update_eviction_order(TokenPath, std::span<const int> hints);
  void mark_used(int32_t slot);
  void add_snapshot(const SequenceState&, const TokenPath&, int32_t slot, int state_position,
                    bool is_branch);
  void remove_snapshot(int32_t slot);
  int32_t find_eviction_victim() const;
  int32_t allocate_slot();
  void retain_slot(int32_t slot);
  void release_slot(int32_t slot);

  const StateCacheConfig config_;
  PrefixCache& prefix_cache_;
  const int page_size_;
  std::vector<Slot> slots_;
  std::vector<int32_t> free_slots_;  // a stack, so that committed memory is used first
  SnapshotMap snapshots_;
  std::map<uint32_t, int> snapshot_counts_;  // by tenant
  int available_count_;
  uint64_t use_counter_ = 0;
};

}  // namespace tiercel
