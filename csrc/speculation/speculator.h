// Selects each sequence's DraftProposer, and adds its draft tokens to a step.
#pragma once

#include <memory>

#include "scheduler/scheduler.h"
#include "speculation/grammar_proposer.h"
#include "speculation/model_proposer.h"
#include "speculation/ngram_proposer.h"

namespace tiercel {

// A sequence drafts from its grammar if it has one, and otherwise from n-grams. Both are free, so a
// draft model is used only where they have no drafts, or less likely ones.
class Speculator {
 public:
  // `model_proposer` may be null. Drafts extend a step to at most `max_token_count` tokens.
  Speculator(std::unique_ptr<ModelProposer> model_proposer, BitmaskThreadPool& bitmask_pool,
             int max_token_count)
      : model_proposer_(std::move(model_proposer)),
        grammar_proposer_(bitmask_pool),
        max_token_count_(max_token_count) {}

  // The step must have only decodes. The caller must hold no backend's lock.
  void add_drafts(SchedulerOutput&, Scheduler&, DraftContext);

  // Returns whether waiting for this step's tokens, to draft from them, should save more time than
  // overlapping the next step with it.
  bool should_wait_for_tokens(const SchedulerOutput& in_flight, const DraftContext&);

  GrammarProposer& grammar_proposer() { return grammar_proposer_; }
  uint64_t count_model_rows() const {
    return model_proposer_ ? model_proposer_->computed_row_count() : 0;
  }

 private:
  DraftProposer& select_free_proposer(const Sequence&);
  bool should_use_model(const ScheduledChunk&, const DraftContext&);
  std::vector<int32_t> propose_drafts(const ScheduledChunk&, const DraftContext&);

  const std::unique_ptr<ModelProposer> model_proposer_;
  NgramProposer ngram_proposer_;
  GrammarProposer grammar_proposer_;
  const int max_token_count_;
};

}  // namespace tiercel
