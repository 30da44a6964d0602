#include "speculation/model_proposer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <mutex>
#include <unordered_set>

namespace tiercel {
namespace {

using Clock = std::chrono::steady_clock;

// Passes that are expected to be unprofitable take at most this fraction of the decoding time.
constexpr float kProbeTimeFraction = 1.0f / 128;

// A sequence is expected to generate this many more tokens, plus as many as it has generated.
constexpr int kExpectedOutputTokens = 128;

}  // namespace

AcceptanceRate& ModelProposer::AcceptanceRates::select_rate(const DraftToken& draft) {
  const size_t index = size_t(draft.probability * float(by_probability.size()));
  return by_probability[std::min(index, by_probability.size() - 1)];
}

void ModelProposer::AcceptanceRates::record_outcome(const DraftToken& draft, bool is_accepted) {
  overall.record_outcome(is_accepted);
  select_rate(draft).record_outcome(is_accepted);
}

ModelProposer::ModelProposer(std::unique_ptr<DraftModel> model, int max_row_count,
                             int fixed_draft_count)
    : model_(std::move(model)),
      max_row_count_(max_row_count),
      fixed_draft_count_(fixed_draft_count) {}

void ModelProposer::release_stopped_sequences(const std::list<Sequence>& running) {
  if (states_.empty()) return;
  std::unordered_set<uint64_t> keys;
  for (const Sequence& sequence : running) keys.insert(sequence.arrival_index);
  std::erase_if(states_, [&](const auto& entry) { return !keys.contains(entry.first); });
}

Clock::duration ModelProposer::prepare_drafts(std::span<const Sequence* const> sequences,
                                              int max_draft_count, const DraftContext& context) {
  const auto start_time = Clock::now();
  probe_debt_ = std::max(Seconds(0), probe_debt_ - context.step_time * kProbeTimeFraction);
  for (auto& [key, state] : states_) state.proposed_count = 0;
  std::vector<State*> active;
  for (const Sequence* sequence : sequences) active.push_back(&update_state(*sequence));

  const bool may_probe = probe_debt_.count() == 0 && !context.has_step_in_flight;
  if (may_probe) probe_debt_ = context.step_time * kOverlapGain;
  const int max_depth = fixed_draft_count_ ? fixed_draft_count_ : kMaxModelDrafts;
  for (int depth = 0; depth < max_depth; ++depth) {
    std::erase_if(active, [&](const State* state) { return !can_draft(*state); });
    const int max_count = std::min(max_draft_count, model_->backend().max_logit_rows);
    active.resize(std::clamp(max_count, 0, int(active.size())));
    if (active.empty()) break;

    std::vector<DraftChunk> chunks;
    std::vector<State*> profitable = active;
    if (fixed_draft_count_) {
      chunks = schedule_pass(active, std::nullopt);
    } else if (const float gain = select_profitable(profitable, context); gain > 0) {
      chunks = schedule_pass(profitable, context.generated_token_time * gain);
    }
    const bool is_probe = chunks.empty() && depth == 0 && may_probe;
    if (is_probe) chunks = schedule_pass(active, std::nullopt);
    if (chunks.empty()) break;
    active = run_pass(chunks, context);
    max_draft_count -= int(active.size());
    if (is_probe) probe_debt_ += Clock::now() - start_time;
  }
  return Clock::now() - start_time;
}

// Scores the previous drafts against the tokens that were generated, and copies those tokens.
ModelProposer::State& ModelProposer::update_state(const Sequence& sequence) {
  const auto [entry, is_new] = states_.try_emplace(sequence.arrival_index, State{{&sequence}});
  State& state = entry->second;
  const int vocab_size = model_->vocab_size();
  if (is_new) {
    state.sampling = sequence.request.sampling;
    state.sampling.top_logprobs = 0;
    std::erase_if(state.sampling.logit_bias, [&](auto bias) { return bias.first >= vocab_size; });
    state.rates = initial_rates_[state.sampling.is_greedy()];
  }
  state.tokens.resize(state.tokens.size() - state.drafts.size());
  const auto new_tokens = std::span(sequence.tokens).subspan(state.tokens.size());
  for (size_t index = 0; index < std::min(new_tokens.size(), state.drafts.size()); ++index) {
    const DraftToken& draft = state.drafts[index];
    const bool is_accepted = draft.token == new_tokens[index];
    state.rates.record_outcome(draft, is_accepted);
    initial_rates_[state.sampling.is_greedy()].record_outcome(draft, is_accepted);
    if (!is_accepted) break;
  }
  for (const int32_t token : new_tokens) state.tokens.push_back(token < vocab_size ? token : 0);
  state.drafts.clear();
  state.acceptance = 1;
  return state;
}

bool ModelProposer::can_draft(const State& state) const {
  const std::vector<int32_t>& stop_tokens = state.target->request.stop_token_ids;
  return int(state.drafts.size()) + 1 < state.target->count_remaining_tokens() &&
         (state.drafts.empty() || std::ranges::count(stop_tokens, state.drafts.back().token) == 0);
}

// Keeps the sequences whose next draft would repay its row in the target's step. Returns what a
// pass is expected to save for each of them, in generated tokens, after its own cost.
float ModelProposer::select_profitable(std::vector<State*>& states,
                                       const DraftContext& context) const {
  const auto estimate_gain = [&](const State* state) {
    return state->acceptance * state->rates.overall.value() - context.acceptance_threshold;
  };
  std::erase_if(states, [&](const State* state) { return estimate_gain(state) <= 0; });
  if (states.empty() || context.generated_token_time.count() == 0) return 0;
  float gain = -(estimate_pass_time(int(states.size())) / context.generated_token_time);
  for (const State* state : states) gain += estimate_gain(state);
  return gain / float(states.size());
}

// Sequences with fewer pending rows go first. If `step_gain` is set, a sequence is left out unless
// saving that much in each of its remaining steps repays its pending rows.
std::vector<DraftChunk> ModelProposer::schedule_pass(std::span<State* const> states,
                                                     std::optional<Seconds> step_gain) {
  std::vector<std::pair<int, State*>> candidates;
  for (State* state : states) {
    const int pending_count = model_->count_pending_rows(*state);
    const Sequence& target = *state->target;
    const int step_count =
        std::min(target.count_remaining_tokens(),
                 kExpectedOutputTokens + target.length() - target.prompt_length());
    const Seconds extra_time = estimate_pass_time(pending_count) - estimate_pass_time(1);
    const bool is_deferred =
        pending_count == 0 || (step_gain && extra_time > *step_gain * step_count);
    if (state->drafts.empty()) state->is_deferred = is_deferred;
    if (!is_deferred) candidates.emplace_back(pending_count, state);
  }
  std::ranges::stable_sort(candidates, {}, &std::pair<int, State*>::first);

  std::vector<DraftChunk> chunks;
  int row_budget = max_row_count_;
  for (const auto& candidate : candidates) {
    if (row_budget == 0) break;
    // An earlier reservation may have evicted some of the sequence's cached prefix.
    const int pending_count = model_->count_pending_rows(*candidate.second);
    const int row_count = std::min(pending_count, row_budget);
    if (!model_->reserve_rows(*candidate.second)) continue;
    chunks.push_back({candidate.second, row_count, row_count == pending_count});
    row_budget -= row_count;
  }
  return chunks;
}

// Returns the sequences for which the pass has proposed a token.
std::vector<ModelProposer::State*> ModelProposer::run_pass(std::span<DraftChunk> chunks,
                                                           const DraftContext& context) {
  Backend& backend = model_->backend();
  const std::lock_guard lock(backend);
  const auto start_time = Clock::now();
  const TensorView logits = model_->run_pass(chunks).slice_columns(0, model_->vocab_size());
  std::vector<State*> sampled;
  std::vector<SampleTask> tasks;
  int row_count = 0;
  for (const DraftChunk& chunk : chunks) {
    row_count += chunk.row_count;
    if (!chunk.needs_logits) continue;
    const State& state = *sampled.emplace_back(static_cast<State*>(chunk.sequence));
    if (DraftTrace* trace = state.target->request.draft_trace.get()) {
      DraftTrace::Entry& entry = trace->entries.emplace_back(state.tokens, state.drafts.size());
      entry.logits.resize(logits.column_count);
      backend.read_row(logits, int(tasks.size()), entry.logits);
    }
    tasks.push_back(make_sample_task(state));
  }
  std::vector<Sample> samples(tasks.size());
  if (!tasks.empty()) backend.sample(logits, tasks, samples);
  backend.synchronize();

  const Seconds duration = Clock::now() - start_time;
  PassCost& cost = pass_costs_[std::bit_width(unsigned(row_count))];
  // The first pass of a size may fault in memory. Probes would take long to average that out.
  if (duration < cost.time.value() / 2) cost = {};
  cost.row_count += (float(row_count) - cost.row_count) / (cost.time.is_measured() ? 8 : 1);
  cost.time.record_sample(duration);
  computed_row_count_ += row_count;

  std::vector<State*> proposing;
  for (size_t index = 0; State* state : sampled) {
    const Sample& sample = samples[index++];
    if (sample.token == kNoToken) continue;
    const DraftToken& draft = state->drafts.emplace_back(sample.token, std::exp(sample.logprob));
    state->tokens.push_back(draft.token);
    state->acceptance *= state->rates.select_rate(draft).value();
    if (state->acceptance < get_threshold(context)) continue;
    ++state->proposed_count;
    proposing.push_back(state);
  }
  return proposing;
}

SampleTask ModelProposer::make_sample_task(const State& state) const {
  SampleTask task{&state.sampling, state.tokens, state.target->prompt_length()};
  // Only the first draft's bitmask exists yet. The matcher checks the later drafts.
  const GrammarState* grammar = state.target->request.grammar_state.get();
  if (grammar && state.drafts.empty()) {
    task.token_bitmask = grammar->matcher->get_bitmask(0).first(ceil_div(model_->vocab_size(), 32));
  }
  return task;
}

// Extrapolates from the nearest smaller size that has been measured. The result is low if that size
// was bound by reading the weights, or if there is none, so a larger pass gets tried and measured.
Seconds ModelProposer::estimate_pass_time(int row_count) const {
  for (int index = std::bit_width(unsigned(row_count)); index > 0; --index) {
    const PassCost& cost = pass_costs_[index];
    if (!cost.time.is_measured()) continue;
    const bool is_compute_bound = cost.row_count >= kMinComputeBoundTokens;
    return cost.time.value() * (is_compute_bound ? float(row_count) / cost.row_count : 1);
  }
  return Seconds(0);
}

std::vector<int32_t> ModelProposer::propose_drafts(const ScheduledChunk& chunk,
                                                   const DraftContext&) {
  const auto entry = states_.find(chunk.sequence->arrival_index);
  if (entry == states_.end()) return {};
  const State& state = entry->second;
  const auto drafts = std::span(state.tokens).last(state.drafts.size());
  return {drafts.begin(), drafts.begin() + state.proposed_count};
}

float ModelProposer::estimate_acceptance(const ScheduledChunk& chunk, const DraftContext& context) {
  if (fixed_draft_count_ || context.generated_token_time.count() == 0) return 1;
  // On an asynchronous backend, this makes the step wait, so that a probe can run.
  if (probe_debt_.count() == 0 && context.has_step_in_flight) return 1;
  const auto entry = states_.find(chunk.sequence->arrival_index);
  if (entry != states_.end() && entry->second.is_deferred) return 0;
  const AcceptanceRates& rates = entry != states_.end()
                                     ? entry->second.rates
                                     : initial_rates_[chunk.sequence->request.sampling.is_greedy()];
  const Seconds pass_share = estimate_pass_time(context.sequence_count) / context.sequence_count;
  return rates.overall.value() - pass_share / context.generated_token_time;
}

}  // namespace tiercel
