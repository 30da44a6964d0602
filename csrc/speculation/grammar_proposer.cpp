#include "speculation/grammar_proposer.h"

#include <algorithm>
#include <utility>

#include "speculation/ngram_index.h"

namespace tiercel {
namespace {

// These are low because each draft token costs a bitmask.
constexpr int kMaxGrammarDrafts = 7, kMaxGrammarDraftSequences = 4;
constexpr float kMinHintAcceptance = 0.5f;

}  // namespace

struct GrammarProposer::State : DraftState {
  NgramIndex index;
  AcceptanceRate rate{0.8f};
  bool has_external_hint = false;  // If so, the matcher's drafts do not count towards `rate`.
};

bool GrammarProposer::is_small_batch(const DraftContext& context) {
  return context.sequence_count <= kMaxGrammarDraftSequences;
}

bool GrammarProposer::wait_for_drafts(const ScheduledChunk& chunk, const DraftContext& context) {
  // A matcher has no drafts or bitmasks for the positions after a pending token.
  return chunk.draft_tokens.empty() && is_small_batch(context) &&
         bitmask_pool_.wait_until_ready(*chunk.sequence->request.grammar_state, context.deadline);
}

bool GrammarProposer::can_apply_hint(const ScheduledChunk& chunk, const DraftContext& context) {
  const GrammarState& grammar = *chunk.sequence->request.grammar_state;
  return wait_for_drafts(chunk, context) && grammar.error.empty() &&
         grammar.matcher->supports_drafts() && grammar.matcher->get_draft_tokens().empty();
}

std::vector<int32_t> GrammarProposer::apply_hint(const ScheduledChunk& chunk,
                                                 std::vector<int32_t> likely_tokens,
                                                 const DraftContext& context) {
  const std::shared_ptr<GrammarState>& grammar = chunk.sequence->request.grammar_state;
  get_state<State>(*chunk.sequence).has_external_hint = true;
  bitmask_pool_.submit_tokens(grammar, {}, {std::move(likely_tokens), kMaxGrammarDrafts});
  if (!wait_for_drafts(chunk, context)) return {};
  const std::span<const int32_t> drafts = grammar->matcher->get_draft_tokens();
  return {drafts.begin(), drafts.end()};
}

std::vector<int32_t> GrammarProposer::propose_drafts(const ScheduledChunk& chunk,
                                                     const DraftContext& context) {
  const GrammarState& grammar = *chunk.sequence->request.grammar_state;
  if (!wait_for_drafts(chunk, context)) return {};
  const float rate = get_state<State>(*chunk.sequence).rate.value();
  std::vector<int32_t> drafts;
  for (float acceptance = 1; const int32_t token : grammar.matcher->get_draft_tokens()) {
    acceptance *= rate;
    if (acceptance >= context.acceptance_threshold) drafts.push_back(token);
  }
  return drafts;
}

float GrammarProposer::estimate_acceptance(const ScheduledChunk& chunk, const DraftContext&) {
  const GrammarState& grammar = *chunk.sequence->request.grammar_state;
  const bool has_later_draft = grammar.is_ready && grammar.matcher->get_draft_tokens().size() >
                                                       chunk.draft_tokens.size() + 1;
  return has_later_draft ? get_state<State>(*chunk.sequence).rate.value() : 0;
}

DraftHint GrammarProposer::make_hint(Sequence& sequence, std::span<const int32_t> new_tokens,
                                     const DraftContext& context) {
  State& state = get_state<State>(sequence);
  const auto drafts = sequence.request.grammar_state->matcher->get_draft_tokens();
  const size_t accepted_count = count_common_prefix(new_tokens, drafts);
  if (!std::exchange(state.has_external_hint, false)) {
    for (size_t i = 0; i < std::min(new_tokens.size(), drafts.size()); ++i) {
      state.rate.record_outcome(i < accepted_count);
    }
  }
  if (!is_small_batch(context)) return {};
  state.index.update(sequence.tokens);
  const float min_acceptance = std::max(kMinHintAcceptance, context.acceptance_threshold);
  return {state.index.predict_tokens(sequence.tokens, min_acceptance, kMaxGrammarDrafts),
          kMaxGrammarDrafts};
}

}  // namespace tiercel
