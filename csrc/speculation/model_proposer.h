// Drafts with a DraftModel, for as long as its passes should save more time than they cost.
#pragma once

#include <array>
#include <list>
#include <unordered_map>

#include "speculation/acceptance_rate.h"
#include "speculation/draft_model.h"
#include "speculation/draft_proposer.h"

namespace tiercel {

inline constexpr int kMaxModelDrafts = 7;  // for one sequence in one step

// Each pass samples one draft token for every sequence that is still drafting. It uses the
// request's own parameters and random bits, so a similar distribution tends to give the same token.
//
// A model computes a sequence's earlier tokens only once drafting for it would repay that. If no
// drafting would, a pass still runs now and then, to keep the acceptance rates and times current.
class ModelProposer final : public DraftProposer {
 public:
  // A pass has at most `max_row_count` rows. If `fixed_draft_count` is not 0, every sequence drafts
  // that many tokens, whatever they cost.
  ModelProposer(std::unique_ptr<DraftModel>, int max_row_count, int fixed_draft_count);

  // Frees what the model holds for the sequences that have finished or were preempted.
  void release_stopped_sequences(const std::list<Sequence>& running);

  // Runs the passes of one decode step, for up to `max_draft_count` tokens in all, and returns how
  // long that took. `sequences` must be empty if a step is in flight.
  std::chrono::steady_clock::duration prepare_drafts(std::span<const Sequence* const> sequences,
                                                     int max_draft_count, const DraftContext&);

  // Returns the tokens that the latest prepare_drafts() sampled.
  std::vector<int32_t> propose_drafts(const ScheduledChunk&, const DraftContext&) override;

  // The estimate is reduced by the sequence's share of the cost of a pass.
  float estimate_acceptance(const ScheduledChunk&, const DraftContext&) override;

  uint64_t computed_row_count() const { return computed_row_count_; }

 private:
  struct DraftToken {
    int32_t token;
    float probability;  // in the draft model's own distribution
  };

  // Each is conditional on the acceptance of the preceding drafts.
  struct AcceptanceRates {
    AcceptanceRate overall{0.6f};
    std::array<AcceptanceRate, 5> by_probability{AcceptanceRate(0.25f), AcceptanceRate(0.45f),
                                                 AcceptanceRate(0.6f), AcceptanceRate(0.75f),
                                                 AcceptanceRate(0.9f)};

    AcceptanceRate& select_rate(const DraftToken&);
    void record_outcome(const DraftToken&, bool is_accepted);
  };

  struct State : DraftSequence {
    SamplingParams sampling = {};
    AcceptanceRates rates = {};
    // The drafts of the latest step. All are scored, but only the leading ones were proposed.
    std::vector<DraftToken> drafts = {};
    int proposed_count = 0;
    float acceptance = 1;      // the probability that all of `drafts` are accepted
    bool is_deferred = false;  // If so, its pending rows are too costly, or cannot be computed.
  };

  State& update_state(const Sequence&);
  bool can_draft(const State&) const;
  float select_profitable(std::vector<State*>&, const DraftContext&) const;
  std::vector<DraftChunk> schedule_pass(std::span<State* const>, std::optional<Seconds> step_gain);
  std::vector<State*> run_pass(std::span<DraftChunk>, const DraftContext&);
  SampleTask make_sample_task(const State&) const;
  Seconds estimate_pass_time(int row_count) const;

  // The probability of acceptance below which a draft token is not proposed.
  float get_threshold(const DraftContext& context) const {
    return fixed_draft_count_ ? 0 : context.acceptance_threshold;
  }

  const std::unique_ptr<DraftModel> model_;
  const int max_row_count_, fixed_draft_count_;
  std::unordered_map<uint64_t, State> states_;    // by Sequence::arrival_index
  std::array<AcceptanceRates, 2> initial_rates_;  // of a new sequence, by whether it is greedy

  // By the bit width of a pass's row count.
  struct PassCost {
    AverageDuration time;
    float row_count = 0;  // a moving average
  };
  std::array<PassCost, 32> pass_costs_;
  Seconds probe_debt_{0};  // An unprofitable pass may run when this has been paid off.
  uint64_t computed_row_count_ = 0;
};

}  // namespace tiercel
