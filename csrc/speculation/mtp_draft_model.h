// Drafts with the target model's own multi-token prediction (MTP) head.
#pragma once

#include <unordered_map>

#include "model/transformer.h"
#include "scheduler/scheduler_output.h"
#include "speculation/draft_model.h"

namespace tiercel {

// The head's row at position p combines the target's hidden state at p with the token at p + 1, and
// predicts the token at p + 2. Its output then stands in for the hidden state at p + 1.
//
// Its attention layer stores KV in the target's pages, so prefix caching and preemption cover it.
// The last row of a prefix hit keeps the next token of the request that computed it. That can cost
// a draft token, but the target never reads this layer.
class MtpDraftModel final : public DraftModel {
 public:
  MtpDraftModel(Backend& backend, Transformer& target) : backend_(backend), target_(target) {}

  // Writes the head's KV for the rows of the target's latest forward pass, which ran `step`.
  // `sampled_tokens` has the token of each logit row, which may be pending. The caller must hold
  // the backend's lock, and have no further use for that pass's outputs.
  void write_step_kv(const SchedulerOutput& step, std::span<const int32_t> sampled_tokens);

  Backend& backend() const override { return backend_; }
  int vocab_size() const override { return target_.weights().config.vocab_size; }
  int count_pending_rows(DraftSequence&) override;
  bool reserve_rows(DraftSequence&) override { return true; }
  TensorView run_pass(std::span<DraftChunk>) override;

 private:
  // The positions [begin, end) of a sequence, whose hidden states the head holds from `first_row`.
  struct HiddenRange {
    int begin, end, first_row;
    std::vector<int32_t> pages;  // of the head's cache group when the step ran, from `first_page`
    int first_page;
  };

  const std::vector<int32_t>& get_pages(const Sequence&) const;
  int get_hidden_row(const DraftSequence&) const;

  Backend& backend_;
  Transformer& target_;
  std::unordered_map<uint64_t, HiddenRange> ranges_;  // by Sequence::arrival_index
};

}  // namespace tiercel
