// The memory layout of recurrent state, and what one step does with it.
//
// A recurrent layer (Gated DeltaNet, a short convolution) reduces a sequence's tokens to a state of
// fixed size, which cannot be rolled back. A slot holds that state for every recurrent layer of a
// model. A running sequence updates its own slot in place, and the other slots hold snapshots.
//
// A row that may yet be discarded, such as a draft token's, does not enter the stored state. Its
// input is written to the slot's replay log instead, and a later step replays the rows that were
// accepted.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "tensor/alignment.h"

namespace tiercel {

inline constexpr int32_t kNoSlot = -1;

// The replay log is a ring buffer: the input at `position` is in row position % kReplayLogRows.
inline constexpr int kReplayLogRows = 16;

// Where one layer's data is in every slot. Offsets and sizes count float32 values.
struct StateLayerIndex {
  size_t state_offset = 0, log_offset = 0;
  int log_row_size = 0;

  constexpr size_t get_log_offset(int position) const {
    return log_offset + size_t(position % kReplayLogRows) * log_row_size;
  }
};

// A backend allocates slot_size float32 values for each slot. Only the layers interpret them.
struct StateLayout {
  std::vector<StateLayerIndex> layers;  // one for each recurrent layer, in the model's order
  size_t slot_size = 0;                 // 0 if the model has no recurrent layer

  // Appends a layer whose state has `state_size` values, and which needs `log_row_size` values to
  // replay one token. The state and each log row start on a cache line.
  void add_layer(int state_size, int log_row_size) {
    constexpr int kAlignment = 16;
    const auto pad = [](int size) { return ceil_div(size, kAlignment) * kAlignment; };
    layers.push_back({slot_size, slot_size + pad(state_size), pad(log_row_size)});
    slot_size = layers.back().log_offset + size_t(kReplayLogRows) * pad(log_row_size);
  }
};

// The state after a sequence's first `position` tokens is written to `slot`.
struct StateStore {
  int position;
  int32_t slot;
};

// What every recurrent layer does for one sequence in one step:
//
// 1. Load the state at `source_position` from `source_slot`, or start from zeros if it is kNoSlot.
// 2. Replay the positions [source_position, begin) from the log of `source_slot`, without outputs.
// 3. Compute the positions [begin, end), which are the batch's rows from `first_row` on.
// 4. On reaching the position of each store, write the state to that store's slot.
// 5. Write the inputs of the positions [max(begin, commit().position), end) to the log of
//    commit().slot. This may overwrite the log rows of step 2, so it must follow that step.
//
// A slot that one task writes is neither read nor written by another task of the step, so tasks
// may run in parallel. A slot's earlier contents are arbitrary, and need not be finite.
struct StateTask {
  static constexpr int kMaxStoreCount = 6;

  int first_row = 0;
  int begin = 0, end = 0;
  int32_t source_slot = kNoSlot;
  int source_position = 0;  // in [begin - kReplayLogRows, begin]
  int store_count = 0;      // at least 1
  // Their positions are in [source_position, end] and do not decrease. All but the last are
  // snapshots: their positions exceed `begin`, and their slots differ from `source_slot`.
  std::array<StateStore, kMaxStoreCount> stores = {};

  // The store to the sequence's own slot, at most kReplayLogRows before `end`. That slot is
  // `source_slot`, except in a sequence's first task, where the position is at least `begin`.
  constexpr const StateStore& commit() const { return stores[store_count - 1]; }
  constexpr int row_count() const { return end - begin; }
  std::span<const StateStore> get_stores() const { return std::span(stores).first(store_count); }
};

}  // namespace tiercel
