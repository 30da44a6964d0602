// Drafts for a sequence with a grammar: the n-gram prediction as far as the grammar allows it, then
// the text that the grammar forces.
//
// Each draft token needs its own bitmask, so the sequence's GrammarMatcher selects the drafts on a
// pool thread, from the hint that make_hint() gives it.
#pragma once

#include "grammar/bitmask_thread_pool.h"
#include "speculation/draft_proposer.h"

namespace tiercel {

class GrammarProposer final : public DraftProposer {
 public:
  explicit GrammarProposer(BitmaskThreadPool& bitmask_pool) : bitmask_pool_(bitmask_pool) {}

  std::vector<int32_t> propose_drafts(const ScheduledChunk&, const DraftContext&) override;
  float estimate_acceptance(const ScheduledChunk&, const DraftContext&) override;

  // Scores the matcher's current drafts against `new_tokens`, which it has not yet consumed, and
  // returns the hint for its next drafts.
  DraftHint make_hint(Sequence&, std::span<const int32_t> new_tokens, const DraftContext&);

  // Returns whether the step has few enough sequences to draft for one with a grammar.
  static bool is_small_batch(const DraftContext&);

  // Returns whether apply_hint() may be called: the matcher is ready, and has no drafts of its own.
  bool can_apply_hint(const ScheduledChunk&, const DraftContext&);

  // Has the matcher prepare bitmasks for another proposer's drafts. Returns those that the grammar
  // allows, then any that it forces, or none if their bitmasks miss the deadline.
  std::vector<int32_t> apply_hint(const ScheduledChunk&, std::vector<int32_t> likely_tokens,
                                  const DraftContext&);

 private:
  struct State;

  bool wait_for_drafts(const ScheduledChunk&, const DraftContext&);

  BitmaskThreadPool& bitmask_pool_;
};

}  // namespace tiercel
