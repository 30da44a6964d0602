#include "speculation/speculator.h"

#include <algorithm>

namespace tiercel {

DraftProposer& Speculator::select_free_proposer(const Sequence& sequence) {
  if (sequence.request.grammar_state) return grammar_proposer_;
  return ngram_proposer_;
}

void Speculator::add_drafts(SchedulerOutput& step, Scheduler& scheduler, DraftContext context) {
  int token_count = step.count_tokens();
  if (model_proposer_) {
    std::vector<const Sequence*> sequences;
    for (const ScheduledChunk& chunk : step.chunks) {
      if (should_use_model(chunk, context)) sequences.push_back(chunk.sequence);
    }
    model_proposer_->release_stopped_sequences(scheduler.running());
    context.deadline +=
        model_proposer_->prepare_drafts(sequences, max_token_count_ - token_count, context);
  }
  for (ScheduledChunk& chunk : step.chunks) {
    std::vector<int32_t> drafts = propose_drafts(chunk, context);
    drafts.resize(std::clamp(max_token_count_ - token_count, 0, int(drafts.size())));
    token_count += scheduler.add_draft_tokens(chunk, drafts, token_count);
  }
}

bool Speculator::should_use_model(const ScheduledChunk& chunk, const DraftContext& context) {
  if (context.has_step_in_flight) return false;  // A model needs the latest tokens on the host.
  if (chunk.sequence->request.grammar_state)
    return grammar_proposer_.can_apply_hint(chunk, context);
  return ngram_proposer_.estimate_acceptance(chunk, context) <=
         std::max(model_proposer_->estimate_acceptance(chunk, context),
                  context.acceptance_threshold);
}

std::vector<int32_t> Speculator::propose_drafts(const ScheduledChunk& chunk,
                                                const DraftContext& context) {
  std::vector<int32_t> drafts;
  if (model_proposer_) drafts = model_proposer_->propose_drafts(chunk, context);
  if (drafts.empty()) return select_free_proposer(*chunk.sequence).propose_drafts(chunk, context);
  if (!chunk.sequence->request.grammar_state) return drafts;
  return grammar_proposer_.apply_hint(chunk, std::move(drafts), context);
}

bool Speculator::should_wait_for_tokens(const SchedulerOutput& in_flight,
                                        const DraftContext& context) {
  // A compute-bound batch always overlaps its steps, and drafts after its pending tokens.
  if (context.sequence_count >= kMinComputeBoundTokens || !in_flight.is_decode_only()) return false;
  float gain = 0;
  for (const ScheduledChunk& chunk : in_flight.chunks) {
    if (!chunk.sequence) continue;
    float acceptance = select_free_proposer(*chunk.sequence).estimate_acceptance(chunk, context);
    const bool can_use_model =
        !chunk.sequence->request.grammar_state || GrammarProposer::is_small_batch(context);
    if (model_proposer_ && can_use_model) {
      acceptance = std::max(acceptance, model_proposer_->estimate_acceptance(chunk, context));
    }
    gain += std::max(0.0f, acceptance - context.acceptance_threshold);
  }
  return gain > kOverlapGain * float(context.sequence_count);
}

}  // namespace tiercel
