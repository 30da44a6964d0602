#include "engine/model_runner.h"

#include <algorithm>
#include <utility>

namespace tiercel {
namespace {

// How long sampling waits for a bitmask after the forward pass has ended.
constexpr std::chrono::microseconds kBitmaskTimeout{500}, kBitmaskPollInterval{50};

// Prefill is limited so that a step takes about this long while any sequence is streaming.
constexpr std::chrono::milliseconds kTargetInterTokenLatency{150};

// The fraction of a decode step's time that the next step may wait for draft tokens.
constexpr float kDraftTimeoutFraction = 1.0f / 16;

Transformer load_transformer(Backend& backend, ModelWeights weights, const EngineConfig& config) {
  const std::lock_guard lock(backend);
  // An encoder's input is never split, so a step may be as long as max_model_len.
  int max_tokens =
      std::max(config.max_num_batched_tokens, weights.config.is_encoder ? config.max_model_len : 0);
  // A bidirectional image may take a whole step's budget, in addition to the decodes.
  if (weights.config.images.is_bidirectional())
    max_tokens += std::min(config.max_num_seqs, config.max_num_batched_tokens);
  return {backend, std::move(weights), max_tokens};
}

}  // namespace

ModelRunner::ModelRunner(std::unique_ptr<Backend> backend, ModelWeights model_weights,
                         const EngineConfig& config, std::optional<DraftModelSpec> draft,
                         Scheduler& scheduler, BitmaskThreadPool& bitmask_pool)
    : backend_(std::move(backend)),
      transformer_(load_transformer(*backend_, std::move(model_weights), config)),
      batch_builder_(weights()),
      cost_model_(weights()),
      scheduler_(scheduler),
      bitmask_pool_(bitmask_pool) {
  if (config.speculation) {
    speculator_.emplace(
        make_model_proposer(config, std::move(draft)), bitmask_pool,
        backend_->is_asynchronous ? backend_->max_logit_rows : config.max_num_batched_tokens);
  }
}

// Returns null if there is no model to draft with.
std::unique_ptr<ModelProposer> ModelRunner::make_model_proposer(
    const EngineConfig& config, std::optional<DraftModelSpec> draft) {
  const int max_row_count = config.max_num_batched_tokens;
  std::unique_ptr<DraftModel> model;
  if (draft) {
    model = std::make_unique<StandaloneDraftModel>(std::move(*draft), weights().config.vocab_size,
                                                   max_row_count);
  } else if (weights().config.has_mtp_head) {
    model.reset(mtp_model_ = new MtpDraftModel(*backend_, transformer_));
  } else {
    return nullptr;
  }
  return std::make_unique<ModelProposer>(std::move(model), max_row_count, config.draft_token_count);
}

bool ModelRunner::execute_step(std::vector<EngineOutput>& outputs) {
  SchedulerOutput step = schedule_step();
  if (step.chunks.empty()) {
    if (!in_flight_) return false;
    complete_step(outputs);
    return true;
  }
  // A step with prefill is already compute-bound.
  if (speculator_ && step.is_decode_only()) add_drafts(step);
  launch_step(std::move(step), outputs);
  return true;
}

void ModelRunner::complete_step(std::vector<EngineOutput>& outputs) {
  if (!in_flight_) return;
  const std::lock_guard lock(*backend_);
  process_outputs(outputs, nullptr);
}

// The step is empty if nothing can run, or if it is better to wait for the step in flight.
SchedulerOutput ModelRunner::schedule_step() {
  const int latency_token_budget = cost_model_.estimate_prefill_tokens(kTargetInterTokenLatency);
  if (!in_flight_) return scheduler_.schedule_step(latency_token_budget);
  // A pending token can refer only to a row of the latest sample() call.
  if (int(in_flight_->logit_rows.size()) > backend_->max_logit_rows) return {};
  const SchedulerOutput& current = in_flight_->step;
  if (speculator_ && speculator_->should_wait_for_tokens(current, make_draft_context(current)))
    return {};
  return scheduler_.schedule_next_step(current, latency_token_budget);
}

void ModelRunner::add_drafts(SchedulerOutput& step) {
  const auto start_time = Clock::now();
  speculator_->add_drafts(step, scheduler_, make_draft_context(step));
  // While a step is in flight, drafting delays nothing.
  cost_model_.record_drafting(in_flight_ ? Seconds(0) : Clock::now() - start_time);
  stats_.num_draft_model_rows = speculator_->count_model_rows();
}

DraftContext ModelRunner::make_draft_context(const SchedulerOutput& step) const {
  const auto timeout = cost_model_.decode_step_time() * kDraftTimeoutFraction;
  return {cost_model_.get_acceptance_threshold(),
          int(step.chunks.size()),
          Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout),
          cost_model_.decode_step_time(),
          cost_model_.get_generated_token_time(),
          in_flight_.has_value()};
}

// Submits the step and completes the one before it. A synchronous backend completes this one too.
void ModelRunner::launch_step(SchedulerOutput step, std::vector<EngineOutput>& outputs) {
  scheduler_.plan_state_tasks(step);
  ModelInput input = batch_builder_.build_input(step);
  InFlightStep launched{std::move(step), std::move(input.logit_rows), {}, {}};
  stats_.num_batched_tokens += input.batch.token_ids.size();
  stats_.num_overlapped_steps += in_flight_.has_value();
  // A bitmask depends on the previous token, and a second sample() call cannot resolve a pending
  // token. In both cases the previous step is completed while the device runs this forward pass.
  const bool needs_previous_tokens =
      int(launched.logit_rows.size()) > backend_->max_logit_rows ||
      std::ranges::any_of(launched.logit_rows, [&](const LogitRow& row) {
        return launched.step.chunks[row.chunk_index].sequence->request.grammar_state != nullptr;
      });

  std::unique_lock lock(*backend_);
  launched.start_time = Clock::now();
  backend_->apply_page_copies(scheduler_.drain_page_copies());
  transformer_.forward(input.batch);
  if (in_flight_ && needs_previous_tokens) {
    backend_->flush_and_poll();
    process_outputs(outputs, &launched.step);
  }
  sample_tokens(launched);
  if (!input.pool_tasks.empty()) transformer_.pool_outputs(input.pool_tasks);
  if (mtp_model_) mtp_model_->write_step_kv(launched.step, list_sampled_tokens(launched));
  backend_->submit_step();
  if (in_flight_) process_outputs(outputs, &launched.step);
  in_flight_ = std::move(launched);
  // A step with offloaded experts occupies this thread, so the next one cannot overlap it.
  if (backend_->host_backend) return process_outputs(outputs, nullptr);
  lock.unlock();
  if (!backend_->is_asynchronous) process_outputs(outputs, nullptr);
}

void ModelRunner::sample_tokens(InFlightStep& launched) {
  const ScopedDraftTokens drafts(launched.step);
  std::vector<SampleTask> tasks = drafts.build_sample_tasks(launched.logit_rows);
  const int row_count = int(tasks.size());
  launched.samples.resize(row_count);
  for (int first = 0; first < row_count; first += backend_->max_logit_rows) {
    const int count = std::min(row_count - first, backend_->max_logit_rows);
    const TensorView logits = transformer_.compute_logits(first, count);
    const auto block_tasks = std::span(tasks).subspan(first, count);
    attach_bitmasks(launched, first, block_tasks);
    backend_->sample(logits, block_tasks, std::span(launched.samples).subspan(first, count));
    for (int row = 0; row < count; ++row) {
      std::vector<float>& returned_logits = launched.logit_rows[first + row].logits;
      if (!returned_logits.empty()) backend_->read_row(logits, row, returned_logits);
    }
  }
}

// Returns a token to embed for each logit row. It is 0 where the sample failed, or where a pending
// token cannot refer to it because it is not in the latest sample() call.
std::vector<int32_t> ModelRunner::list_sampled_tokens(const InFlightStep& launched) const {
  const int row_count = int(launched.samples.size());
  const int last_block = (row_count - 1) / backend_->max_logit_rows * backend_->max_logit_rows;
  std::vector<int32_t> tokens(row_count);
  for (int row = 0; row < row_count; ++row) {
    if (!backend_->is_asynchronous) {
      tokens[row] = std::max(0, launched.samples[row].token);
    } else if (row >= last_block) {
      tokens[row] = make_pending_token(row - last_block);
    }
  }
  return tokens;
}

// A sequence whose bitmask is late is sampled without one, and that token is discarded.
void ModelRunner::attach_bitmasks(InFlightStep& launched, int first_row,
                                  std::span<SampleTask> tasks) {
  auto deadline = Clock::now() + kBitmaskTimeout;
  for (size_t index = 0; index < tasks.size(); ++index) {
    const LogitRow& row = launched.logit_rows[first_row + index];
    const ScheduledChunk& chunk = launched.step.chunks[row.chunk_index];
    if (!chunk.sequence || !chunk.sequence->request.grammar_state || row.scores_prompt) continue;
    const GrammarState& grammar = *chunk.sequence->request.grammar_state;
    while (!grammar.is_ready && backend_->flush_and_poll()) {
      bitmask_pool_.wait_until_ready(grammar, Clock::now() + kBitmaskPollInterval);
      deadline = Clock::now() + kBitmaskTimeout;
    }
    chunk.sequence->is_waiting_for_bitmask = !bitmask_pool_.wait_until_ready(grammar, deadline);
    if (chunk.sequence->is_waiting_for_bitmask) continue;
    const int draft_count = row.position - (chunk.end - 1 - int(chunk.draft_tokens.size()));
    tasks[index].token_bitmask = grammar.matcher->get_bitmask(draft_count);
  }
}

// Completes the step in flight. If the backend is asynchronous, the caller must hold its lock.
void ModelRunner::process_outputs(std::vector<EngineOutput>& outputs, SchedulerOutput* next_step) {
  const SchedulerOutput& step = in_flight_->step;
  if (backend_->is_asynchronous) backend_->wait_for_step();
  const auto now = Clock::now();
  const auto start_time =
      std::max(in_flight_->start_time, std::exchange(last_completion_time_, now));
  cost_model_.record_step(step, accept_samples(*in_flight_, outputs), now - start_time);
  ++stats_.num_steps;

  const DraftContext draft_context = make_draft_context(step);
  for (const ScheduledChunk& chunk : step.chunks) {
    if (!chunk.sequence || chunk.sequence->is_finished()) continue;
    const Request& request = chunk.sequence->request;
    if (request.pooling != Pooling::kNone) accept_pooled_output(chunk, outputs);
    if (request.grammar_state) advance_grammar(*chunk.sequence, draft_context);
  }
  scheduler_.commit_step(step, next_step);
  in_flight_.reset();
}

// Returns the number of tokens that were generated.
int ModelRunner::accept_samples(InFlightStep& completed, std::vector<EngineOutput>& outputs) {
  int generated_count = 0;
  for (size_t index = 0; index < completed.logit_rows.size(); ++index) {
    LogitRow& row = completed.logit_rows[index];
    const ScheduledChunk& chunk = completed.step.chunks[row.chunk_index];
    Sequence* sequence = chunk.sequence;
    const bool is_draft =
        row.input_token >= 0 && row.position >= chunk.end - int(chunk.draft_tokens.size());
    stats_.num_draft_tokens += is_draft;
    if (!sequence || sequence->is_finished()) continue;
    if (sequence->is_waiting_for_bitmask && !row.scores_prompt) continue;
    // The row of a rejected draft is discarded, and so are the sequence's later rows.
    if (row.position != sequence->next_output_position) continue;
    if (is_draft && sequence->tokens[row.position] != row.input_token) continue;
    stats_.num_accepted_tokens += is_draft;
    generated_count += !row.scores_prompt;

    Sample& sample = completed.samples[index];
    const GrammarState* grammar = sequence->request.grammar_state.get();
    if (grammar && !grammar->error.empty()) sample = {};
    if (!scheduler_.accept_token(*sequence, sample.token)) sample = {};
    const bool is_midstream = !sequence->is_finished() && row.position >= sequence->prompt_length();
    outputs.push_back({sequence->request.id, std::move(sample), row.scores_prompt,
                       sequence->finish_reason, sequence->num_cached_tokens, std::move(row.logits),
                       is_midstream ? FlushPolicy::kCoalesced : FlushPolicy::kImmediate});
  }
  return generated_count;
}

void ModelRunner::accept_pooled_output(const ScheduledChunk& chunk,
                                       std::vector<EngineOutput>& outputs) {
  scheduler_.accept_pooled_chunk(chunk);
  Sequence& sequence = *chunk.sequence;
  if (!sequence.is_finished()) return;
  if (sequence.request.pooling == Pooling::kMean) {
    for (float& value : sequence.pooled_sum) value /= float(sequence.length());
  }
  const FlushPolicy policy =
      sequence.request.defer_output ? FlushPolicy::kWithNextFlush : FlushPolicy::kImmediate;
  outputs.push_back({sequence.request.id, Sample(), false, sequence.finish_reason,
                     sequence.num_cached_tokens, std::move(sequence.pooled_sum), policy});
}

// Starts computing the bitmasks that follow the sequence's new tokens.
void ModelRunner::advance_grammar(Sequence& sequence, const DraftContext& context) {
  const auto new_tokens =
      std::span(sequence.tokens).subspan(sequence.prompt_length() + sequence.num_grammar_tokens);
  if (new_tokens.empty()) return;
  sequence.num_grammar_tokens += int(new_tokens.size());
  DraftHint hint;
  if (speculator_) hint = speculator_->grammar_proposer().make_hint(sequence, new_tokens, context);
  bitmask_pool_.submit_tokens(sequence.request.grammar_state, new_tokens, std::move(hint));
}

}  // namespace tiercel
