// The interface to a model that predicts draft tokens: a smaller model, or an MTP head.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "model/batch.h"
#include "scheduler/sequence.h"

namespace tiercel {

// A running sequence, as a DraftModel sees it.
struct DraftSequence {
  const Sequence* target;
  // The target's tokens, with 0 for any that the DraftModel lacks, then the drafts of this step.
  std::vector<int32_t> tokens = {};
  std::unique_ptr<DraftState> model_state = {};  // It is destroyed before its DraftModel.
};

// The next `row_count` rows of a sequence, in one forward pass.
struct DraftChunk {
  DraftSequence* sequence;
  int row_count;
  bool needs_logits;  // If so, these are all the rows that count_pending_rows() reported.
};

class DraftModel {
 public:
  virtual ~DraftModel() = default;

  // Its lock must be held for run_pass().
  virtual Backend& backend() const = 0;

  // The number of leading token IDs that both this model and the target have.
  virtual int vocab_size() const = 0;

  // Returns how many rows must be computed to get the logits that follow the sequence's tokens, or
  // 0 if they cannot be computed in this step.
  virtual int count_pending_rows(DraftSequence&) = 0;

  // Allocates what the sequence's next chunk needs. Returns false if there is no capacity, and
  // otherwise the next pass must include the sequence.
  virtual bool reserve_rows(DraftSequence&) = 0;

  // May reorder the chunks. Returns a row of logits for each chunk that needs one, in their order.
  virtual TensorView run_pass(std::span<DraftChunk>) = 0;
};

// Appends a causal row without an adapter.
inline void append_draft_row(Batch& batch, int32_t token, int position, const SequenceKv& kv,
                             const RopeOffsets& rope_offsets = {}) {
  batch.token_ids.push_back(token);
  batch.positions.push_back(position);
  batch.token_type_ids.push_back(0);
  batch.adapters.push_back(nullptr);
  batch.slots.resize(kv.tables.size());
  for (size_t group = 0; group < kv.tables.size(); ++group) {
    batch.slots[group].push_back(
        {kv.tables[group].pages.data(), position, position + 1, rope_offsets});
  }
}

}  // namespace tiercel
