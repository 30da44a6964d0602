// A recurrent model whose state is a hash of the tokens so far. It checks the contract of
// StateTask.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "check.h"
#include "kv/recurrent_state.h"

namespace tiercel {

inline uint64_t extend_hash(uint64_t hash, int32_t token) {
  return (hash ^ (token + 1)) * 0x9e3779b97f4a7c15;
}

class FakeStateModel {
 public:
  explicit FakeStateModel(int slot_count) : slots_(slot_count) {}

  void begin_step() { accesses_.clear(); }

  // `tokens` is indexed by position, and `initial_state` stands for zeros. Returns the state after
  // each of the task's rows.
  std::vector<uint64_t> execute_task(const StateTask& task, std::span<const int32_t> tokens,
                                     uint64_t initial_state) {
    check_task(task);
    const Slot source =
        task.source_slot == kNoSlot ? Slot{initial_state} : slots_.at(task.source_slot);
    std::vector<uint64_t> outputs;
    uint64_t state = source.state;
    for (int position = task.source_position;; ++position) {
      for (const StateStore& store : task.get_stores()) {
        if (store.position == position) slots_.at(store.slot).state = state;
      }
      if (position == task.end) break;
      const bool is_replayed = position < task.begin;
      state = extend_hash(state,
                          is_replayed ? source.log[position % kReplayLogRows] : tokens[position]);
      if (!is_replayed) outputs.push_back(state);
    }
    for (int position = std::max(task.begin, task.commit().position); position < task.end;
         ++position)
      slots_[task.commit().slot].log[position % kReplayLogRows] = tokens[position];
    replayed_row_count += task.begin - task.source_position;
    snapshot_count += task.store_count - 1;
    return outputs;
  }

  int replayed_row_count = 0, snapshot_count = 0;

 private:
  struct Slot {
    uint64_t state = UINT64_MAX;
    std::array<int32_t, kReplayLogRows> log = {};
  };

  void check_task(const StateTask& task) {
    const StateStore& commit = task.commit();
    CHECK(task.begin - kReplayLogRows <= task.source_position &&
          task.source_position <= task.begin);
    CHECK(task.source_slot != kNoSlot || task.begin == 0);
    CHECK(std::ranges::is_sorted(task.get_stores(), {}, &StateStore::position));
    CHECK(task.end - kReplayLogRows <= commit.position && commit.position <= task.end);
    CHECK(commit.position >= (commit.slot == task.source_slot ? task.source_position : task.begin));
    for (const StateStore& store : task.get_stores()) {
      CHECK(accesses_.emplace(store.slot, /*is_write=*/true).second);
      CHECK(&store == &commit || store.position > task.begin);
    }
    if (task.source_slot != kNoSlot && task.source_slot != commit.slot)
      CHECK(!accesses_.emplace(task.source_slot, /*is_write=*/false).first->second);
  }

  std::vector<Slot> slots_;
  std::map<int32_t, bool> accesses_;  // whether this step writes each slot that it uses
};

}  // namespace tiercel
