// The interface to a source of draft tokens.
//
// A draft token is kept only if it equals the sampled token, so no proposer can change an output.
#pragma once

#include <chrono>
#include <vector>

#include "scheduler/scheduler_output.h"
#include "speculation/average_duration.h"

namespace tiercel {

// From this many tokens on, the time of a forward pass is roughly proportional to its token count.
inline constexpr int kMinComputeBoundTokens = 24;

// The fraction of a step's time that overlapping it with the previous step saves.
inline constexpr float kOverlapGain = 0.1f;

struct DraftContext {
  float acceptance_threshold;  // the probability at which a draft token repays the cost of its row
  int sequence_count;          // in the step
  std::chrono::steady_clock::time_point deadline = {};  // for any waiting in propose_drafts()
  // The averages of a decode step, and of a token that it generates. They are 0 until measured.
  Seconds step_time{0}, generated_token_time{0};
  bool has_step_in_flight = false;
};

// Sequence::draft_state belongs to the GrammarProposer if the sequence has a grammar, and otherwise
// to the NgramProposer. Only the step thread calls a proposer.
class DraftProposer {
 public:
  virtual ~DraftProposer() = default;

  // Returns tokens to append to a decode chunk. If the previous step is still in flight, they
  // follow the chunk's draft_tokens, the last of which is pending.
  virtual std::vector<int32_t> propose_drafts(const ScheduledChunk&, const DraftContext&) = 0;

  // For a chunk in flight, returns the acceptance probability of the first draft token that could
  // be proposed once the chunk completes.
  virtual float estimate_acceptance(const ScheduledChunk&, const DraftContext&) = 0;

 protected:
  template <class State>
  static State& get_state(Sequence& sequence) {
    if (!sequence.draft_state) sequence.draft_state = std::make_unique<State>();
    return static_cast<State&>(*sequence.draft_state);
  }
};

}  // namespace tiercel
