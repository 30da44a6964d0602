// Random load on the scheduler, against a fake model whose KV and recurrent state are hashes of the
// tokens so far.
#include "scheduler/scheduler.h"

#include <algorithm>
#include <map>
#include <optional>
#include <random>
#include <string>

#include "check.h"
#include "fake_state_model.h"

namespace tiercel {
namespace {

constexpr int kTestPageSize = 4, kMaxPromptLength = 24, kMaxOutputLength = 24;
constexpr int kVocabSize = 3;  // so that prefixes often match

int32_t predict_token(uint64_t hash) { return int32_t((hash >> 40) % kVocabSize); }

// Returns the request's output when it runs alone.
std::vector<int32_t> compute_expected_tokens(const Request& request) {
  std::vector<int32_t> tokens;
  uint64_t hash = request.tenant;
  for (const int32_t token : request.prompt) hash = extend_hash(hash, token);
  if (request.prompt_logprobs) tokens.assign(request.prompt.begin() + 1, request.prompt.end());
  for (int count = 0; count < request.max_tokens; ++count) {
    hash = extend_hash(hash, tokens.emplace_back(predict_token(hash)));
    if (std::ranges::count(request.stop_token_ids, tokens.back())) break;
  }
  return tokens;
}

class Simulation {
 public:
  explicit Simulation(unsigned seed)
      : random_(seed),
        config_(sample_config()),
        scheduler_(config_),
        kv_(config_.page_count * kTestPageSize),
        page_head_sizes_(config_.page_count),
        state_model_(config_.state.slot_count) {}

  void run() {
    for (uint64_t id = 0; id < 60 || !scheduler_.is_idle() || in_flight_;) {
      while (id < 60 && sample_integer(0, 3) == 0) submit_request(id++);
      if (!expected_.empty() && sample_integer(0, 40) == 0) {
        const auto victim =
            std::next(expected_.begin(), sample_integer(0, int(expected_.size()) - 1));
        scheduler_.cancel_request(victim->first);
        expected_.erase(victim);
      }
      run_step();
      check_conservation();
    }
    CHECK(expected_.empty());
    CHECK(scheduler_.kv_cache().page_pool().available_count() == config_.page_count);
  }

  bool has_state() const { return config_.state.slot_count > 0; }
  const FakeStateModel& state_model() const { return state_model_; }
  uint64_t preemptions() const { return scheduler_.preemption_count(); }
  int num_cached_tokens = 0, num_overlapped_steps = 0, discarded_row_count = 0,
      late_bitmask_count = 0;

 private:
  int sample_integer(int low, int high) { return low + int(random_() % (high - low + 1)); }

  // The smallest pool can just run the longest sequence. Groups differ in window and head shape.
  SchedulerConfig sample_config() {
    SchedulerConfig config{0, kTestPageSize, sample_integer(1, 30), sample_integer(1, 8), false,
                           {}};
    for (int count = sample_integer(1, 3); count > 0; --count) {
      const int window = sample_integer(0, 1) * sample_integer(1, 12);
      config.kv_groups.push_back({{{1, 1, sample_integer(1, 2)}, window}});
    }
    const int min_page_count =
        count_required_pages(config.kv_groups, kTestPageSize, config.max_num_batched_tokens,
                             kMaxPromptLength + kMaxOutputLength);
    config.page_count = std::max(min_page_count, sample_integer(0, 4 * min_page_count));
    config.state = {sample_integer(0, 1) * sample_integer(1, 24), sample_integer(0, 3)};
    config.has_bidirectional_images = config.state.slot_count == 0 && sample_integer(0, 1);
    return config;
  }

  // The fake model reads the tokens, so they are an image's digest.
  PromptImages sample_images(std::span<const int32_t> prompt) {
    const int length = int(prompt.size()), start = sample_integer(0, length - 1);
    const int count = sample_integer(1, std::min(length - start, config_.max_num_batched_tokens));
    const auto tokens = prompt.subspan(start, count);
    return {{{start, 1, count, {tokens.begin(), tokens.end()}, nullptr, 0}}, length};
  }

  void submit_request(uint64_t id) {
    Request request;
    request.id = id;
    const int common = sample_integer(0, 20);
    for (int i = sample_integer(1, kMaxPromptLength); i > 0; --i) {
      request.prompt.push_back(int(request.prompt.size()) < common ? 1 : sample_integer(0, 2));
    }
    request.max_tokens = sample_integer(0, kMaxOutputLength);
    request.tenant = sample_integer(0, 2) + (sample_integer(0, 2) ? 0 : kFirstBackgroundTenant);
    request.prompt_logprobs = sample_integer(0, 5) == 0;
    if (sample_integer(0, 3) == 0) request.stop_token_ids = {0};
    if (sample_integer(0, 3) == 0) request.grammar_state = std::make_shared<GrammarState>();
    for (int count = sample_integer(0, 1) * sample_integer(0, 8); count > 0; --count)
      request.snapshot_hints.push_back(sample_integer(-1, kMaxPromptLength + 4));
    if (sample_integer(0, 2) == 0) request.images = sample_images(request.prompt);
    expected_[id] = compute_expected_tokens(request);
    scheduler_.add_request(request);
  }

  // Checks that the token at `position` can read its window in `group`, and writes its KV there.
  void execute_token(const Sequence& sequence, int group, std::span<const uint64_t> hashes,
                     int position) {
    const KvGroupSpec& spec = config_.kv_groups[group];
    const auto get_page = [&](int at) {
      return sequence.kv.tables[group].pages.at(at / kTestPageSize);
    };
    const auto get_slot = [&](int at) -> uint64_t& {
      return kv_.at(get_page(at) * kTestPageSize + at % kTestPageSize);
    };
    for (int at = spec.window ? std::max(0, position + 1 - spec.window) : 0; at < position; ++at) {
      CHECK(get_slot(at) == hashes[at] + group);
    }
    CHECK(scheduler_.kv_cache().page_pool().get_ref_count(get_page(position)) == 1);
    const int previous_size =
        std::exchange(page_head_sizes_[get_page(position)], spec.heads.head_size);
    CHECK(previous_size == 0 || previous_size == spec.heads.head_size);
    get_slot(position) = hashes[position] + group;
  }

  void apply_page_copy(PageCopy copy) {
    const bool is_clear = copy.source == kNoPage;
    page_head_sizes_[copy.destination] = is_clear ? 0 : page_head_sizes_[copy.source];
    for (int slot = 0; slot < kTestPageSize; ++slot) {
      kv_[copy.destination * kTestPageSize + slot] =
          is_clear ? 0 : kv_[copy.source * kTestPageSize + slot];
    }
  }

  // A step that the fake device has executed, and whose results the scheduler has not seen.
  struct InFlightStep {
    struct Row {
      int chunk_index, position;
      int32_t input, output;
    };
    SchedulerOutput step;
    std::vector<Row> rows;
  };

  // The drafts are the expected tokens, with errors at a random rate.
  std::vector<int32_t> sample_drafts(const ScheduledChunk& chunk) {
    const std::vector<int32_t>& expected = expected_.at(chunk.sequence->request.id);
    std::vector<int32_t> drafts(sample_integer(0, 1) * sample_integer(0, kMaxOutputLength));
    const int error_interval = sample_integer(0, 30);
    for (size_t index = chunk.draft_tokens.size(); int32_t& token : drafts) {
      const bool is_correct = index < expected.size() && sample_integer(0, error_interval) > 0;
      token = is_correct ? expected[index] : sample_integer(0, kVocabSize - 1);
      ++index;
    }
    return drafts;
  }

  // Runs after the previous step is committed, as sampling with a grammar does.
  void delay_bitmasks(const SchedulerOutput& step) {
    for (const ScheduledChunk& chunk : step.chunks) {
      Sequence* sequence = chunk.sequence;
      if (!sequence || !sequence->request.grammar_state || chunk.end < sequence->length()) continue;
      sequence->is_waiting_for_bitmask = sample_integer(0, 2) == 0;
      late_bitmask_count += sequence->is_waiting_for_bitmask;
    }
  }

  // At random, a step is scheduled before or after the previous one is committed.
  void run_step() {
    if (in_flight_ && sample_integer(0, 4) == 0) complete_step(nullptr);
    const int latency_token_budget = sample_integer(0, 100);
    SchedulerOutput step =
        in_flight_ ? scheduler_.schedule_next_step(in_flight_->step, latency_token_budget)
                   : scheduler_.schedule_step(latency_token_budget);
    if (step.chunks.empty()) {
      CHECK(in_flight_ || scheduler_.is_idle());
      if (in_flight_) complete_step(nullptr);
      return;
    }
    for (ScheduledChunk& chunk : step.chunks) {
      if (chunk.is_decode())
        scheduler_.add_draft_tokens(chunk, sample_drafts(chunk), step.count_tokens());
    }
    scheduler_.plan_state_tasks(step);
    state_model_.begin_step();
    const int extra_count = config_.has_bidirectional_images *
                            std::min(config_.max_num_seqs, config_.max_num_batched_tokens);
    CHECK(step.count_tokens() <= config_.max_num_batched_tokens + extra_count);
    CHECK(int(step.chunks.size()) <= config_.max_num_seqs);
    for (const PageCopy copy : scheduler_.drain_page_copies()) apply_page_copy(copy);
    InFlightStep next{std::move(step), {}};
    for (int index = 0; index < int(next.step.chunks.size()); ++index) execute_chunk(next, index);
    if (in_flight_) {
      ++num_overlapped_steps;
      complete_step(&next.step);
    }
    delay_bitmasks(next.step);
    in_flight_ = std::move(next);
    CHECK(int(scheduler_.running().size()) <= config_.max_num_seqs);
  }

  void execute_chunk(InFlightStep& launched, int index) {
    ScheduledChunk& chunk = launched.step.chunks[index];
    const Sequence& sequence = *chunk.sequence;
    std::vector<int32_t> inputs = sequence.tokens;
    for (const int32_t token : chunk.draft_tokens) {
      inputs.push_back(token >= 0 ? token : in_flight_->rows.at(get_pending_row(token)).output);
    }
    CHECK(chunk.begin < chunk.end && chunk.end <= int(inputs.size()));
    CHECK(!config_.has_bidirectional_images || !sequence.request.images.find_split_span(chunk.end));
    std::vector<uint64_t> hashes;  // by position
    for (uint64_t hash = sequence.request.tenant; const int32_t token : inputs)
      hashes.push_back(hash = extend_hash(hash, token));
    CHECK(chunk.state_task.has_value() == has_state());
    if (chunk.state_task) {
      CHECK(std::ranges::equal(
          state_model_.execute_task(*chunk.state_task, inputs, sequence.request.tenant),
          std::span(hashes).subspan(chunk.begin, chunk.token_count())));
    }
    for (int position = chunk.begin; position < chunk.end; ++position) {
      for (int group = 0; group < int(config_.kv_groups.size()); ++group)
        execute_token(sequence, group, hashes, position);
      const bool is_scored = position + 1 < sequence.length();
      chunk.last_logit_row = int(launched.rows.size());
      launched.rows.push_back({index, position, inputs[position],
                               is_scored ? inputs[position + 1] : predict_token(hashes[position])});
    }
  }

  void complete_step(SchedulerOutput* next) {
    for (const auto& row : in_flight_->rows) {
      Sequence* sequence = in_flight_->step.chunks[row.chunk_index].sequence;
      discarded_row_count += !sequence;
      if (!sequence || sequence->finish_reason != FinishReason::kNone ||
          row.position != sequence->next_output_position ||
          sequence->tokens[row.position] != row.input) {
        continue;
      }
      if (sequence->is_waiting_for_bitmask && row.position + 1 >= sequence->length()) continue;
      std::vector<int32_t>& expected = expected_.at(sequence->request.id);
      if (scheduler_.accept_token(*sequence, row.output)) {
        CHECK(!expected.empty() && expected.front() == row.output);
        expected.erase(expected.begin());
      }
      if (sequence->finish_reason == FinishReason::kNone) continue;
      CHECK(expected.empty());
      expected_.erase(sequence->request.id);
      num_cached_tokens += sequence->num_cached_tokens;
    }
    scheduler_.commit_step(in_flight_->step, next);
    in_flight_.reset();
  }

  void check_conservation() const {
    std::vector<int> ref_counts(config_.page_count);
    for (const Sequence& sequence : scheduler_.running()) {
      for (const PageTable& table : sequence.kv.tables) {
        for (const int32_t page : table.pages) {
          if (page != kNoPage) ++ref_counts[page];
        }
      }
    }
    for (int page = 0; page < config_.page_count; ++page) {
      CHECK(scheduler_.kv_cache().page_pool().get_ref_count(page) == ref_counts[page]);
    }
    CHECK(scheduler_.kv_cache().page_pool().available_count() == std::ranges::count(ref_counts, 0));
    if (has_state()) check_slot_conservation(*scheduler_.kv_cache().state_cache());
  }

  void check_slot_conservation(const StateCache& states) const {
    std::vector<int> ref_counts(config_.state.slot_count);
    for (const Sequence& sequence : scheduler_.running()) {
      ++ref_counts.at(sequence.kv.state.slot);
      for (const auto& snapshot : sequence.kv.state.pending_snapshots)
        ++ref_counts.at(snapshot.slot);
    }
    for (int slot = 0; slot < config_.state.slot_count; ++slot)
      CHECK(ref_counts[slot] <= 1 && states.get_ref_count(slot) == ref_counts[slot]);
    CHECK(states.available_count() == std::ranges::count(ref_counts, 0));
  }

  std::mt19937 random_;
  const SchedulerConfig config_;
  Scheduler scheduler_;
  std::vector<uint64_t> kv_;          // [page][slot]
  std::vector<int> page_head_sizes_;  // of what was last written to each page, or 0
  FakeStateModel state_model_;
  std::optional<InFlightStep> in_flight_;
  std::map<uint64_t, std::vector<int32_t>> expected_;  // the tokens still to come, by request
};

// Runs whole steps, and records when each request gets its first token.
class LoadDriver {
 public:
  explicit LoadDriver(const SchedulerConfig& config) : scheduler(config) {}

  // Prompts share no prefix, unless they have the same `content`.
  uint64_t submit_request(uint32_t tenant, int prompt_length, int max_tokens = 1,
                          int32_t content = -1) {
    Request request;
    request.id = next_id_;
    request.prompt.assign(prompt_length, content >= 0 ? content : 100 + int32_t(next_id_));
    request.max_tokens = max_tokens;
    request.tenant = tenant;
    scheduler.add_request(request);
    return next_id_++;
  }

  void run_step() {
    const SchedulerOutput step = scheduler.schedule_step();
    CHECK(step.chunks.empty() == scheduler.is_idle());
    for (const ScheduledChunk& chunk : step.chunks) {
      Sequence& sequence = *chunk.sequence;
      tokens_by_tenant[sequence.request.tenant] += chunk.end - chunk.begin;
      if (chunk.end < sequence.length()) continue;
      first_token_step.try_emplace(sequence.request.id, step_count);
      scheduler.accept_token(sequence, 0);
    }
    scheduler.commit_step(step);
    ++step_count;
  }

  // Returns the number of steps that it took, or max_steps + 1.
  int run_until_first_token(uint64_t id, int max_steps) {
    int steps = 0;
    for (; !first_token_step.contains(id) && steps <= max_steps; ++steps) run_step();
    return steps;
  }

  Scheduler scheduler;
  int step_count = 0;
  std::map<uint64_t, int> first_token_step;
  std::map<uint32_t, int> tokens_by_tenant;

 private:
  uint64_t next_id_ = 0;
};

int sample_between(std::mt19937& random, int min, int max) {
  return std::uniform_int_distribution(min, max)(random);
}

// One tenant has every slot and a long queue, and another's request still starts at once.
void test_full_queue_does_not_starve_other_tenant() {
  LoadDriver driver({100, kTestPageSize, 64, 4});
  for (int i = 0; i < 50; ++i) driver.submit_request(1, 1, 100);
  driver.run_step();
  CHECK(driver.scheduler.running().size() == 4);
  CHECK(driver.run_until_first_token(driver.submit_request(2, 1, 100), 1) == 1);
}

// The short prompt belongs to a tenant with long prompts, or to another. An encoder's prompts are
// not split, so a step may belong to one tenant alone.
void test_short_prompt_starts_within_three_steps(std::mt19937& random, bool is_encoder) {
  const int tenant_count = sample_between(random, 1, is_encoder ? 1 : 3);
  LoadDriver driver({2000, 64, sample_between(random, 64, 256), 16, is_encoder});
  for (int tenant = 0; tenant < tenant_count; ++tenant) {
    for (int i = sample_between(random, 3, 20); i > 0; --i) driver.submit_request(tenant, 7500);
  }
  for (int i = 0; i < 10; ++i) {
    for (int steps = sample_between(random, 0, 5); steps > 0; --steps) driver.run_step();
    const uint64_t id = driver.submit_request(sample_between(random, 0, tenant_count),
                                              sample_between(random, 1, 32));
    CHECK(driver.run_until_first_token(id, 3) <= 3);
  }
}

// A conversation's next prompt is long, but the cache has nearly all of it.
void test_cached_prompt_counts_as_short() {
  LoadDriver driver({1000, 64, 64, 16});
  driver.run_until_first_token(driver.submit_request(1, 9000, 1, 7), 1000);
  driver.submit_request(1, 7500);
  driver.run_step();
  CHECK(driver.run_until_first_token(driver.submit_request(1, 9020, 1, 7), 1) == 1);
}

void test_tenants_get_equal_prefill(std::mt19937& random) {
  const int tenant_count = sample_between(random, 2, 12);
  const int max_num_batched_tokens = sample_between(random, 64, 256), step_count = 100;
  LoadDriver driver({20'000, 64, max_num_batched_tokens, 64});
  for (int tenant = 0; tenant < tenant_count; ++tenant) {
    const int max_length = sample_between(random, 20, 4000);
    for (int queued = 0; queued < max_num_batched_tokens * step_count * 2 / tenant_count;) {
      const int length = sample_between(random, max_length / 2, max_length);
      driver.submit_request(tenant, length);
      queued += length;
    }
  }
  for (int i = 0; i < step_count; ++i) driver.run_step();
  // Only the last quantum of a step is cut short, by less than its size, and the order rotates.
  const int equal_share = max_num_batched_tokens * step_count / tenant_count;
  int total = 0;
  for (int tenant = 0; tenant < tenant_count; ++tenant) {
    CHECK(driver.tokens_by_tenant[tenant] >= equal_share * 3 / 4);
    total += driver.tokens_by_tenant[tenant];
  }
  CHECK(total == max_num_batched_tokens * step_count);
}

// Short prompts arrive faster than they can be served. The pool has no pages for the long prompt
// while many of them run.
void test_long_prompt_is_not_starved(std::mt19937& random, bool is_encoder) {
  constexpr int kLength = 2000, kStepTokens = 64, kMaxTokens = 5;
  const int tenant_count = sample_between(random, 1, 2);
  LoadDriver driver({kLength / kTestPageSize + sample_between(random, 20, 500), kTestPageSize,
                     kStepTokens, 32, is_encoder});
  const auto submit_short_prompts = [&] {
    for (int i = 0; i < 8; ++i) {
      driver.submit_request(i % tenant_count, sample_between(random, 8, 30),
                            is_encoder ? 1 : sample_between(random, 1, kMaxTokens));
    }
    driver.run_step();
  };
  submit_short_prompts();
  const uint64_t id = driver.submit_request(0, kLength);
  // Decodes take at most half of a step, and the oldest prompt gets half of its tenant's share.
  const int max_steps = 2 * 2 * tenant_count * kLength / kStepTokens;
  while (!driver.first_token_step.contains(id)) {
    submit_short_prompts();
    CHECK(driver.step_count <= max_steps);
  }
}

void test_equal_prompts_finish_in_order_of_arrival() {
  LoadDriver driver({1000, 64, 100, 16});
  for (int i = 0; i < 10; ++i) driver.submit_request(1, 300);
  while (!driver.scheduler.is_idle()) driver.run_step();
  for (int id = 0; id < 10; ++id) CHECK(driver.first_token_step.at(id) == 3 * id + 2);
}

void test_choices_compute_their_prompt_once() {
  LoadDriver driver({1000, 64, 100, 16});
  for (int i = 0; i < 50; ++i) driver.submit_request(1, 1000, 1, 7);
  while (!driver.scheduler.is_idle()) driver.run_step();
  CHECK(driver.tokens_by_tenant[1] == 1000 + 49);
}

void test_random_load() {
  std::map<std::pair<std::string, bool>, uint64_t> totals;  // by event, with and without state
  for (unsigned seed = 0; seed < 1000; ++seed) {
    Simulation simulation(seed);
    simulation.run();
    const bool has_state = simulation.has_state();
    totals[{"preemptions", has_state}] += simulation.preemptions();
    totals[{"cached tokens", has_state}] += simulation.num_cached_tokens;
    totals[{"overlapped steps", has_state}] += simulation.num_overlapped_steps;
    totals[{"discarded rows", has_state}] += simulation.discarded_row_count;
    totals[{"late bitmasks", has_state}] += simulation.late_bitmask_count;
    totals[{"replayed rows", true}] += simulation.state_model().replayed_row_count;
    totals[{"snapshots", true}] += simulation.state_model().snapshot_count;
  }
  for (const auto& [event, total] : totals) CHECK(total > 100);
}

}  // namespace
}  // namespace tiercel

int main() {
  using namespace tiercel;
  test_random_load();
  test_full_queue_does_not_starve_other_tenant();
  test_cached_prompt_counts_as_short();
  test_equal_prompts_finish_in_order_of_arrival();
  test_choices_compute_their_prompt_once();
  for (unsigned seed = 0; seed < 8; ++seed) {
    std::mt19937 random(seed);
    test_tenants_get_equal_prefill(random);
    for (const bool is_encoder : {false, true}) {
      test_short_prompt_starts_within_three_steps(random, is_encoder);
      test_long_prompt_is_not_starved(random, is_encoder);
    }
  }
}
