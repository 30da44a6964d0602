#include "speculation/ngram_proposer.h"

#include <algorithm>

#include "speculation/ngram_index.h"

namespace tiercel {
namespace {

constexpr int kMaxNgramDrafts = 23;

// While steps overlap, a rejected draft also discards its sequence's chunk in the next step.
constexpr float kMinOverlappedAcceptance = 0.75f;

}  // namespace

struct NgramProposer::State : DraftState {
  NgramIndex index;
};

std::vector<int32_t> NgramProposer::propose_drafts(const ScheduledChunk& chunk,
                                                   const DraftContext& context) {
  const std::vector<int32_t>& tokens = chunk.sequence->tokens;
  NgramIndex& index = get_state<State>(*chunk.sequence).index;
  index.update(tokens);
  const int in_flight_count = int(chunk.draft_tokens.size());
  if (in_flight_count == 0)
    return index.predict_tokens(tokens, context.acceptance_threshold, kMaxNgramDrafts);
  std::vector<int32_t> drafts =
      index.predict_tokens(tokens, std::max(context.acceptance_threshold, kMinOverlappedAcceptance),
                           in_flight_count + kMaxNgramDrafts, in_flight_count - 1);
  drafts.erase(drafts.begin(), drafts.begin() + std::min(in_flight_count, int(drafts.size())));
  return drafts;
}

float NgramProposer::estimate_acceptance(const ScheduledChunk& chunk, const DraftContext&) {
  NgramIndex& index = get_state<State>(*chunk.sequence).index;
  index.update(chunk.sequence->tokens);
  return index.estimate_acceptance();
}

}  // namespace tiercel
