// Every request must get the output that it gets alone, in any batch and whether or not steps
// overlap. It needs no Python, so it runs under every sanitizer.
#include "engine/engine.h"

#include <poll.h>

#include <deque>
#include <random>

#include "async_backend.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/packing.h"
#include "check.h"

namespace tiercel {
namespace {

constexpr int kVocabSize = 64, kHiddenSize = 64, kHeadSize = 136, kRequestCount = 16;
using Tokens = std::vector<int32_t>;

struct RequestResult {
  Tokens tokens;
  std::vector<float> values;  // logprobs, then any returned logits or the pooled vector
  bool operator==(const RequestResult&) const = default;
};

// Allows tokens below 4, but never one twice in a row. It drafts the next higher token, except
// after token 1, where it drafts only from a hint that comes without tokens.
class NoRepeatMatcher final : public GrammarMatcher {
 public:
  explicit NoRepeatMatcher(bool is_slow) : is_slow_(is_slow) {}

  std::span<const int32_t> get_draft_tokens() const override { return draft_tokens_; }
  std::span<const uint32_t> get_bitmask(int draft_count) const override {
    return bitmasks_[draft_count];
  }
  void consume_tokens(std::span<const int32_t> tokens, const DraftHint& hint) override {
    if (!tokens.empty()) last_token_ = tokens.back();
    // This exceeds the step's timeout, so the bitmask is late.
    if (is_slow_ && last_token_ == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    const int32_t draft = tokens.empty() ? hint.likely_tokens.at(0) : (last_token_ + 1) % 4;
    draft_tokens_.assign(hint.max_draft_count > 0 && (tokens.empty() || last_token_ != 1), draft);
    bitmasks_[0][0] = last_token_ < 0 ? 15 : 15 & ~(1u << last_token_);
    bitmasks_[1][0] = 15 & ~(1u << draft);
  }

 private:
  const bool is_slow_;
  int32_t last_token_ = kNoToken;
  Tokens draft_tokens_;
  uint32_t bitmasks_[2][2] = {{15, 0}, {15, 0}};
};

class RandomModel {
 public:
  RandomModel(std::shared_ptr<cpu::Processor> cpu, bool is_hybrid, bool has_mtp_head = false)
      : cpu_(std::move(cpu)), weights_(make_config(is_hybrid, has_mtp_head)) {
    for_each_tensor(weights_, [&](const TensorInfo& info, TensorRef ref) {
      if (Linear** matrix = std::get_if<Linear*>(&ref)) {
        const WeightFormat format = !info.layer_index        ? WeightFormat::kBf16
                                    : *info.layer_index == 0 ? WeightFormat::kQ8
                                                             : WeightFormat::kQ4;
        **matrix = make_linear(format, info.rows(), info.columns);
      } else if (Norm** norm = std::get_if<Norm*>(&ref)) {
        **norm = {sample_normal(pad_width(info.columns)), 1e-5f};
      } else if (FloatVector** vector = std::get_if<FloatVector*>(&ref)) {
        const int size = info.rows() * info.columns;
        **vector = {sample_normal(pad_width(size)), size};
      } else {
        *std::get<EmbeddingTable*>(ref) = {sample_normal(kVocabSize * kHiddenSize), DType::kFloat32,
                                           kVocabSize, kHiddenSize};
      }
    });
  }

  std::unique_ptr<Engine> start_engine(EngineConfig config) const {
    config.state_slot_count = count_state_slots(config);
    return std::make_unique<Engine>(make_backend(config), weights_, config);
  }

  std::unique_ptr<Engine> start_async_engine(
      EngineConfig config, int max_logit_rows, std::function<void()> on_wait = [] {}) const {
    config.state_slot_count = count_state_slots(config);
    return std::make_unique<Engine>(
        std::make_unique<AsyncBackend>(make_backend(config), max_logit_rows, std::move(on_wait)),
        weights_, config);
  }

  // `draft` replaces any MTP head. If `max_logit_rows` is not 0, the backends are asynchronous.
  std::unique_ptr<Engine> start_drafting_engine(EngineConfig config, const RandomModel* draft,
                                                int max_logit_rows) const {
    config.state_slot_count = count_state_slots(config);
    const auto make = [&](const RandomModel& model) -> std::unique_ptr<Backend> {
      if (max_logit_rows == 0) return model.make_backend(config);
      return std::make_unique<AsyncBackend>(model.make_backend(config), max_logit_rows, [] {});
    };
    std::optional<DraftModelSpec> spec;
    if (draft)
      spec.emplace(make(*draft), draft->weights_, config.max_model_len, config.page_count,
                   config.state_slot_count);
    return std::make_unique<Engine>(make(*this), weights_, config, std::move(spec));
  }

 private:
  static ModelConfig make_config(bool is_hybrid, bool has_mtp_head) {
    ModelConfig config{kHiddenSize, kVocabSize, {}, {Rope{{1, 0.1f, 0.01f}}}};
    for (const int sliding_window : {0, 70}) {
      config.layers.push_back({.mixer = AttentionConfig{.heads = {4, 2, kHeadSize, true},
                                                        .sliding_window = sliding_window,
                                                        .rope_index = 0,
                                                        .has_qk_norm = true},
                               .mlp = DenseMlpConfig{128},
                               .has_output_norms = true});
    }
    config.layers.back().has_output_norms = false;
    config.layers.back().mlp = MoeConfig{.router = {.expert_count = 5, .experts_per_token = 2},
                                         .expert = {40},
                                         .shared_expert = DenseMlpConfig{64}};
    if (is_hybrid) {
      config.layers.push_back({DeltaNetConfig{1, 2, 32, 32, 4}, DenseMlpConfig{64}});
      config.layers.push_back({ShortConvConfig{3}, DenseMlpConfig{64}});
    }
    config.has_mtp_head = has_mtp_head;
    if (has_mtp_head) config.layers.push_back(config.layers.front());
    return config;
  }

  int count_state_slots(const EngineConfig& config) const {
    return weights_.kv_layout.state.slot_size > 0 ? 2 * config.max_num_seqs : 0;
  }

  std::unique_ptr<Backend> make_backend(const EngineConfig& config) const {
    return make_cpu_backend(cpu_,
                            {weights_.kv_layout.groups, config.page_count, weights_.config.ropes,
                             weights_.kv_layout.state.slot_size, config.state_slot_count});
  }
  float* sample_normal(size_t count) {
    std::normal_distribution<float> distribution(0, 0.5f);
    for (float& value : memory_.emplace_back(count)) value = distribution(random_);
    return memory_.back().data();
  }
  Linear make_linear(WeightFormat format, int rows, int columns) {
    auto* packed =
        reinterpret_cast<uint8_t*>(sample_normal(get_packed_size(format, rows, columns) / 4));
    cpu::pack_rows(*cpu_, format, sample_normal(rows * columns), rows, columns,
                   std::vector(columns, 1.0f).data(), 0, packed);
    return {packed, nullptr, rows, columns, format};
  }

  const std::shared_ptr<cpu::Processor> cpu_;
  std::mt19937 random_;
  std::deque<std::vector<float>> memory_;
  ModelWeights weights_;
};

Request make_request(int id) {
  Request request;
  request.id = id;
  request.prompt.assign(id % 4 == 3 ? id % 8 : 55 + id % kRequestCount, id % 3);  // near a page end
  request.max_tokens = 24;
  request.sampling = {.top_p = 0.9f,
                      .top_k = id % 4,
                      .frequency_penalty = 0.1f,
                      .logit_bias = {{1, 9}},
                      .seed = uint64_t(id),
                      .top_logprobs = id % 3 - 1};
  request.tenant = id % 2;
  request.prompt_logprobs = id % 7 == 3;
  request.return_logits = id % 11 == 2;
  if (id % 3 == 0) request.stop_token_ids = {2};
  if (id % 5 == 0) {
    request.grammar_state = std::make_shared<GrammarState>();
    request.grammar_state->matcher = std::make_unique<NoRepeatMatcher>(id % 10 == 0);
  } else if (id % 8 == 6) {
    request.pooling = id % 16 == 6 ? Pooling::kMean : Pooling::kLast;
    request.max_tokens = 0;
  }
  return request;
}

// Reads outputs until `count` of the requests with an ID below kRequestCount have finished.
void collect_results(Engine& engine, int count, std::vector<RequestResult>& results) {
  for (pollfd ready{engine.get_file_descriptor(), POLLIN, 0}; count > 0;) {
    CHECK(poll(&ready, 1, 120'000) == 1);
    for (const EngineOutput& output : engine.drain_outputs()) {
      CHECK(output.finish_reason != FinishReason::kFailed &&
            output.finish_reason != FinishReason::kCancelled);
      if (output.request_id >= kRequestCount) continue;
      auto& [tokens, values] = results[output.request_id];
      tokens.push_back(output.sample.token);
      values.push_back(output.sample.logprob);
      values.insert(values.end(), output.values.begin(), output.values.end());
      count -= output.finish_reason != FinishReason::kNone;
    }
  }
}

std::vector<RequestResult> run_requests_alone(const RandomModel& model) {
  std::vector<RequestResult> results(kRequestCount);
  const auto engine = model.start_engine({256, 128, 256, 1, false});
  for (int id = 0; id < kRequestCount; ++id) {
    engine->submit_request(make_request(id));
    collect_results(*engine, 1, results);
  }
  return results;
}

// Several threads submit to and cancel from engines on one processor.
void test_concurrent_requests_match_solo_runs(const RandomModel& model,
                                              const std::vector<RequestResult>& expected) {
  const std::unique_ptr<Engine> engines[] = {
      model.start_engine({128, 8, 50, 8}), model.start_engine({256, 128, 256, 3}),
      model.start_async_engine({256, 128, 256, 3}, 64),
      model.start_async_engine({256, 128, 30, 8}, 6)};  // A step may need several sample() calls.
  {
    std::vector<std::jthread> threads;
    for (const auto& engine : engines) {
      threads.emplace_back([&] {
        for (int id = 0; id < kRequestCount; ++id) {
          engine->submit_request(make_request(id));
          engine->submit_request(make_request(kRequestCount + id));
          std::this_thread::sleep_for(std::chrono::microseconds(100 * id));
          engine->cancel_request(kRequestCount + id);
          CHECK(engine->get_stats().num_running <= 8);
        }
      });
      threads.emplace_back([&] {
        std::vector<RequestResult> results(kRequestCount);
        collect_results(*engine, kRequestCount, results);
        CHECK(results == expected);
      });
    }
  }
  CHECK(engines[1]->get_stats().num_accepted_tokens > 0 &&
        engines[1]->get_stats().num_overlapped_steps == 0);
  CHECK(engines[2]->get_stats().num_accepted_tokens > 0 &&
        engines[2]->get_stats().num_overlapped_steps > 0);
}

void test_steps_overlap_between_preemptions(const RandomModel& model,
                                            const std::vector<RequestResult>& expected) {
  std::once_flag submitted;
  std::unique_ptr<Engine> engine;
  // Requests 1 and 4 start with one page in each of the two groups, and both need a second.
  engine = model.start_async_engine({128, 6, 50, 8, false}, 64, [&] {
    std::call_once(submitted, [&] { engine->submit_request(make_request(4)); });
  });
  engine->submit_request(make_request(1));
  std::vector<RequestResult> results(kRequestCount);
  collect_results(*engine, 2, results);
  for (int id = 0; id < kRequestCount; ++id) {
    if (id != 1 && id != 4) engine->submit_request(make_request(id));
  }
  collect_results(*engine, kRequestCount - 2, results);
  CHECK(results == expected);
  const EngineStats stats = engine->get_stats();
  CHECK(stats.num_preemptions > 0 && stats.num_overlapped_steps > 0 && stats.num_used_pages == 0);
}

// Arrivals and cancels come from the step thread, so they fall in the same steps in every run. A
// background request runs longer than the others, so the device always has work.
void test_steps_overlap_through_arrivals_and_cancels(const RandomModel& model,
                                                     const std::vector<RequestResult>& expected) {
  int next_id = 0;
  std::unique_ptr<Engine> engine;
  const auto on_wait = [&] {
    if (next_id == kRequestCount + 3) return;
    if (next_id >= 3) engine->cancel_request(kRequestCount + next_id - 3);
    if (next_id < kRequestCount) {
      engine->submit_request(make_request(next_id));
      engine->submit_request(make_request(kRequestCount + next_id));
    }
    ++next_id;
  };
  constexpr int kContext = 1 << 14;
  engine = model.start_async_engine({kContext, 512, 64, 16, false}, 64, on_wait);
  Request background;
  background.id = 1 << 20;
  background.prompt = {5};
  background.max_tokens = kContext;
  background.sampling.temperature = 0;
  background.tenant = 2;
  engine->submit_request(background);
  std::vector<RequestResult> results(kRequestCount);
  collect_results(*engine, kRequestCount, results);
  CHECK(results == expected);
  // The first step did not overlap another, and the last one that did is still in flight.
  const EngineStats stats = engine->get_stats();
  CHECK(stats.num_overlapped_steps == stats.num_steps && stats.num_preemptions == 0);
}

// Unoptimized and instrumented, the engine is up to 100 times slower. A sanitizer therefore runs
// only the hybrid model, which has every kind of layer, and one configuration of drafts.
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr bool kIsSanitized = true;
#else
constexpr bool kIsSanitized = false;
#endif

// Each kind of draft model runs with and without preemption, overlap and a fixed draft count.
void test_draft_models_leave_outputs_unchanged(const RandomModel& model, const RandomModel& other) {
  const std::vector<RequestResult> expected = run_requests_alone(model);
  for (const RandomModel* draft : {&other, static_cast<const RandomModel*>(nullptr)}) {
    for (const auto& [config, max_logit_rows] :
         {std::pair(EngineConfig{128, 12, 50, 8, true, 0, 3}, 0),
          {{128, 12, 50, 8, true, 0, 3}, 64},
          {{256, 128, 30, 4, true, 0, 2}, 6},
          {{256, 128, 256, 3}, 64}}) {
      if (kIsSanitized && max_logit_rows != 6) continue;
      const auto engine = model.start_drafting_engine(config, draft, max_logit_rows);
      for (int id = 0; id < kRequestCount; ++id) engine->submit_request(make_request(id));
      std::vector<RequestResult> results(kRequestCount);
      collect_results(*engine, kRequestCount, results);
      CHECK(results == expected);
      CHECK(engine->get_stats().num_draft_model_rows > 0);
    }
  }
}

}  // namespace
}  // namespace tiercel

int main() {
  using namespace tiercel;
  for (const bool is_hybrid : {false, true}) {
    if (kIsSanitized && !is_hybrid) continue;
    const auto processor = std::make_shared<cpu::Processor>(3, "");
    const RandomModel model(processor, is_hybrid);
    const std::vector<RequestResult> expected = run_requests_alone(model);
    test_concurrent_requests_match_solo_runs(model, expected);
    test_steps_overlap_between_preemptions(model, expected);
    test_steps_overlap_through_arrivals_and_cancels(model, expected);
    test_draft_models_leave_outputs_unchanged(RandomModel(processor, is_hybrid, true), model);
  }
}
