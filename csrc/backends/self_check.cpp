#include "backends/self_check.h"

#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/packing.h"

namespace tiercel {
namespace {

using Floats = std::vector<float>;

// The CPU rounds up to four operands to int8, each with a relative error of about 1%. Other
// operations round only to float32 or bf16.
constexpr double kInt8Tolerance = 0.04, kBf16Tolerance = 0.004;

constexpr int kRows = 128, kColumns = 192, kMaxTokens = 144;

// Runs the operations on one backend. The random seed is fixed, so every run has the same inputs.
class OperationRunner {
 public:
  struct Result {
    std::string name;
    double tolerance;
    Floats values;
  };

  OperationRunner(cpu::Processor& cpu, MakeBackend make_backend)
      : cpu_(cpu), make_backend_(std::move(make_backend)) {}

  std::deque<Result> run(int kv_bits) && {
    for (const WeightFormat format :
         {WeightFormat::kBf16, WeightFormat::kQ8, WeightFormat::kQ4, WeightFormat::kFp4}) {
      run_matmuls(format);
      run_experts(format);
    }
    run_wide_matmul(4096, false);
    run_wide_matmul(14336, true);
    run_recurrent_layers();
    for (const bool use_16bit_keys : {false, true}) {
      if (kv_bits > 8 && !use_16bit_keys) continue;           // It would select the same kernels.
      run_attention(40, 8 * kPageSize + 10, use_16bit_keys);  // long enough to have two segments
      for (const int size : {128, 192, 512}) run_attention(size, kPageSize + 10, use_16bit_keys);
    }
    run_row_operations();
    run_sampling();
    return std::move(results_);
  }

 private:
  // The returned values outlive the backends.
  float* make_random_values(size_t count, float deviation = 1) {
    std::normal_distribution<float> distribution(0, deviation);
    Floats& values = inputs_.emplace_back(count);
    for (float& value : values) value = distribution(random_);
    return values.data();
  }

  TensorView make_random_rows(Backend& backend, int count, int width) {
    const TensorView rows = backend.allocate(count, width);
    for (int row = 0; row < count; ++row)
      backend.write_row(rows, row, {make_random_values(width), size_t(width)});
    return rows;
  }

  Norm make_random_norm(Backend& backend, int width, bool has_bias) {
    Norm norm{make_random_values(pad_width(width)), 0.1f,
              has_bias ? make_random_values(pad_width(width)) : nullptr};
    backend.upload_weights(norm, width);
    return norm;
  }

  Floats& add_result(std::string name, double tolerance, size_t size) {
    return results_.emplace_back(std::move(name), tolerance, Floats(size)).values;
  }

  // Downloads `rows` as a result and completes the step.
  void read_result(Backend& backend, std::string name, double tolerance, TensorView rows,
                   int width) {
    Floats& values = add_result(std::move(name), tolerance, size_t(rows.row_count) * width);
    for (int row = 0; row < rows.row_count; ++row) {
      backend.read_row(rows, row, std::span(values).subspan(row * width, width));
    }
    backend.synchronize();
  }

  static std::string get_format_name(WeightFormat format) {
    return format == WeightFormat::kBf16 ? "bf16"
           : format == WeightFormat::kQ8 ? "q8"
           : format == WeightFormat::kQ4 ? "q4"
                                         : "fp4";
  }

  // Locks the CPU, so no CPU backend may be locked.
  Linear make_random_layer(WeightFormat format, int rows = kRows, int columns = kColumns) {
    auto* packed =
        reinterpret_cast<uint8_t*>(make_random_values(get_packed_size(format, rows, columns) / 4));
    const std::span weights(make_random_values(rows * columns, 0.07f), rows * columns);
    if (format == WeightFormat::kFp4) {
      for (float& weight : weights)
        weight = float(kBiasedFp4Levels[random_() % 16] - kFp4LevelBias) / 64;
    }
    const std::lock_guard lock(cpu_);
    cpu::pack_rows(cpu_, format, weights.data(), rows, columns, Floats(columns, 1).data(), 0,
                   packed);
    return {packed, make_random_values(pad_width(rows)), rows, columns, format};
  }

  const float* make_random_vector(Backend& backend, int size) {
    FloatVector vector{make_random_values(pad_width(size)), size};
    backend.upload_weights(vector);
    return vector.values;
  }

  void run_matmuls(WeightFormat format) {
    const std::string name = get_format_name(format);
    EmbeddingTable table{nullptr, DType::kFloat32, kRows, kColumns, 2, make_random_layer(format)};
    const auto backend = make_backend_({});
    const std::lock_guard lock(*backend);
    backend->upload_weights(table);
    const Linear& layer = table.packed;
    const auto lora = backend->pack_lora(
        layer, {make_random_values(8 * kColumns, 0.07f), make_random_values(kRows * 8, 0.3f), 8});
    const TensorView in = make_random_rows(*backend, kMaxTokens, kColumns),
                     out = make_random_rows(*backend, kMaxTokens, kRows);
    const Norm norms[] = {make_random_norm(*backend, kColumns, false),
                          make_random_norm(*backend, kColumns, true)};

    // Each token count selects a different kernel. Repeating a case exercises graph capture and
    // replay.
    using enum Epilogue;
    const std::pair<int, Epilogue> cases[] = {
        {1, kAccumulate}, {1, kAccumulate}, {1, kAccumulate}, {3, kSwiGlu},
        {13, kGelu},      {30, kGeluTanh},  {48, kGeGlu},     {kMaxTokens, kStore}};
    for (const auto& [tokens, epilogue] : cases) {
      const LoraRows lora_rows{lora.get(), 1, tokens - 1};
      backend->linear(in.slice_rows(0, tokens), &norms[tokens == 13], layer, epilogue,
                      out.slice_rows(0, tokens), {&lora_rows, size_t(is_gated(epilogue))});
      read_result(*backend, name + " matmul of " + std::to_string(tokens) + " tokens",
                  kInt8Tolerance, out.slice_rows(0, tokens),
                  is_gated(epilogue) ? kRows / 2 : kRows);
    }

    // Without a norm or an activation, a q8 or q4 matmul is bit-identical to the CPU's.
    for (const int tokens : {2, 20, kMaxTokens}) {
      if (!is_rotated(format)) break;
      backend->linear(in.slice_rows(0, tokens), nullptr, layer, kStore, out.slice_rows(0, tokens),
                      {});
      read_result(*backend, "exact " + name + " matmul of " + std::to_string(tokens) + " tokens", 0,
                  out.slice_rows(0, tokens), kRows);
    }

    EmbeddingTable positions{make_random_values(3 * kColumns, 0.1f), DType::kFloat32, 3, kColumns};
    backend->upload_weights(positions);
    const int32_t tokens[] = {5, 127, 40}, position_indices[] = {2, 0, 1};
    backend->embed(
        std::array{EmbeddingLookup{&table, tokens}, EmbeddingLookup{&positions, position_indices}},
        in.slice_rows(0, 3));
    read_result(*backend, name + " embedding", kBf16Tolerance, in.slice_rows(0, 3), kColumns);
  }

  // The widths of common models have their own rotation kernels. If `is_operand`, the input has the
  // type in which the backend passes activations to a matmul.
  void run_wide_matmul(int columns, bool is_operand) {
    constexpr int kTokens = 2, kOutputs = 8;
    Linear layer = make_random_layer(WeightFormat::kQ8, kOutputs, columns);
    const auto backend = make_backend_({});
    const std::lock_guard lock(*backend);
    backend->upload_weights(layer);
    const TensorView in = is_operand ? backend->allocate_operand(kTokens, columns)
                                     : backend->allocate(kTokens, columns),
                     out = backend->allocate(kTokens, kOutputs);
    for (int row = 0; row < kTokens; ++row) {
      std::span values(make_random_values(columns), columns);
      std::vector<uint16_t> rounded;
      for (float& value : values) {
        rounded.push_back(to_bfloat16(value));
        value = from_bfloat16(rounded.back());
      }
      if (in.dtype == DType::kBFloat16) {  // write_row() copies bytes.
        values = values.first(columns / 2);
        std::memcpy(values.data(), rounded.data(), values.size_bytes());
      }
      backend->write_row(in, row, values);
    }
    backend->linear(in, nullptr, layer, Epilogue::kStore, out, {});
    read_result(*backend, "exact q8 matmul of " + std::to_string(columns) + " columns", 0, out,
                kOutputs);
  }

  void run_experts(WeightFormat format) {
    constexpr int kExpertCount = 3, kExpertsPerToken = 2, kTokens = 50;
    std::vector<Linear> experts;
    for (int i = 0; i < kExpertCount; ++i) experts.push_back(make_random_layer(format));
    const auto backend = make_backend_({});
    const std::lock_guard lock(*backend);
    for (Linear& expert : experts) backend->upload_weights(expert);
    const TensorView logits = make_random_rows(*backend, kTokens, kExpertCount),
                     in = make_random_rows(*backend, kTokens, kColumns),
                     assignments = backend->allocate(kTokens * kExpertsPerToken, kRows / 2),
                     sum = backend->allocate(kTokens, kRows / 2);
    ExpertOps& ops = backend->get_expert_ops();
    for (const int tokens : {3, 12, kTokens}) {  // Each selects a different kernel.
      const TensorView outputs = assignments.slice_rows(0, tokens * kExpertsPerToken),
                       result = sum.slice_rows(0, tokens);
      ops.route_tokens(logits.slice_rows(0, tokens), {kExpertCount, kExpertsPerToken}, {}, {});
      ops.grouped_linear(in.slice_rows(0, tokens), RowKind::kToken, nullptr, experts,
                         Epilogue::kClampedSwiGlu, outputs);
      backend->transform_rows({RowTransform::Kind::kClear}, result);
      ops.add_assignments(outputs, result);
      read_result(*backend,
                  get_format_name(format) + " experts with " + std::to_string(tokens) + " tokens",
                  kInt8Tolerance, result, kRows / 2);
    }
  }

  void run_recurrent_layers() {
    constexpr DeltaNetShape kShape{1, 2, 128, 32, 4};
    constexpr int kTokens = 12, kWidth = kShape.value_size();
    StateLayout layout;
    layout.add_layer(kShape.value_heads * kShape.head_state_size(),
                     kShape.qkv_size() + 2 * kShape.value_heads);
    layout.add_layer((kShape.kernel_size - 1) * kWidth, 2 * kWidth);
    KvCacheConfig config;
    config.state_slot_size = layout.slot_size, config.state_slot_count = 2;
    const auto backend = make_backend_(config);
    const std::lock_guard lock(*backend);
    const float* weights = make_random_vector(*backend, kShape.kernel_size * kShape.qkv_size());
    const float* head_weights = make_random_vector(*backend, kWidth);
    const DeltaNetParams params{
        kShape,       layout.layers[0], weights,
        head_weights, head_weights,     make_random_norm(*backend, kShape.value_head_size, false)};
    const TensorView in = make_random_rows(*backend, kTokens, kShape.qkv_size()),
                     out = backend->allocate(kTokens, kWidth);
    const auto get_columns = [&](int index) { return in.slice_columns(index * kWidth, kWidth); };

    // The second task replays two logged rows, and the third starts from the first's snapshot.
    RecurrentOps& ops = backend->get_recurrent_ops();
    for (const StateTask& task : {StateTask{0, 0, kTokens, kNoSlot, 0, 2, {{{5, 1}, {9, 0}}}},
                                  StateTask{0, 11, 11 + kTokens, 0, 9, 1, {{{11, 0}}}},
                                  StateTask{0, 5, 5 + kTokens, 1, 5, 1, {{{5 + kTokens, 0}}}}}) {
      ops.set_state_tasks({&task, 1});
      ops.run_delta_net(params, in, in.slice_columns(0, 2 * kShape.value_heads), get_columns(1),
                        out);
      read_result(*backend, "Gated DeltaNet", kBf16Tolerance, out, kWidth);
      ops.run_short_conv({kShape.kernel_size, layout.layers[1], weights, head_weights},
                         get_columns(0), get_columns(1), get_columns(2), out);
      read_result(*backend, "short convolution", kBf16Tolerance, out, kWidth);
    }
  }

  void run_attention(int size, int token_count, bool use_16bit_keys) {
    const int page_count = ceil_div(token_count, kPageSize);
    const auto backend = make_backend_(
        {{{{{2, 1, size, use_16bit_keys}}, 2}}, page_count + 1, {Rope{Floats(size / 4, 0.3f), 1}}});
    const std::lock_guard lock(*backend);
    const TensorView qkv = make_random_rows(*backend, token_count, 4 * size),
                     out = backend->allocate(token_count, 2 * size);
    const AttentionParams layer{{0, 1},
                                0,
                                kPageSize,
                                1,
                                make_random_norm(*backend, size, false),
                                make_random_norm(*backend, size, false),
                                make_random_vector(*backend, 2),
                                {0.1f, 16},
                                true};
    std::vector<int32_t> pages(page_count);
    std::iota(pages.rbegin(), pages.rend(), 0);
    std::vector<TokenSlot> slots;
    for (int position = 0; position < token_count; ++position)
      slots.push_back({pages.data(), position, position + 1});
    backend->set_token_slots(0, slots);
    backend->write_kv(layer, qkv.slice_columns(2 * size, size), qkv.slice_columns(3 * size, size));
    backend->copy_page(pages[0], page_count);
    pages[0] = page_count;
    for (const int count : {20, 1}) {
      backend->set_token_slots(0, std::span(slots).last(count));
      backend->attend(layer, qkv.slice_rows(0, count).slice_columns(0, 2 * size),
                      out.slice_rows(0, count));
      read_result(*backend, "attention with head_size " + std::to_string(size), kInt8Tolerance,
                  out.slice_rows(0, count), 2 * size);
    }
  }

  void run_row_operations() {
    constexpr int kWidth = 100;
    const auto backend = make_backend_({});
    const std::lock_guard lock(*backend);
    const TensorView in = make_random_rows(*backend, 5, kWidth),
                     sum = make_random_rows(*backend, 5, kWidth);
    const Norm norm = make_random_norm(*backend, kWidth, true);
    backend->add_normalized(in, norm, sum);
    backend->transform_rows({.kind = RowTransform::Kind::kSigmoidGate, .factors = in}, sum);
    backend->transform_rows({.kind = RowTransform::Kind::kSoftcap, .softcap = 2}, sum);
    backend->compact_rows(sum, std::array{1, 2, 4});
    backend->pool_rows(
        in, norm, std::array{PoolTask{1, 3, add_result("pooling", kBf16Tolerance, kWidth).data()}});
    read_result(*backend, "norm", kBf16Tolerance, sum.slice_rows(0, 3), kWidth);
  }

  // The backends use their random bits differently, so each case leaves one candidate token.
  void run_sampling() {
    constexpr int kVocabSize = 1000;
    const auto backend = make_backend_({});
    const std::lock_guard lock(*backend);
    std::vector<SamplingParams> params(5);
    params[0].temperature = 0, params[1].top_k = 1, params[2].top_p = 1e-4f, params[3].min_p = 1;
    params[4] = {.temperature = 0,
                 .presence_penalty = 1,
                 .frequency_penalty = 1,
                 .repetition_penalty = 2,
                 .logit_bias = {{7, 1}}};
    std::vector<int32_t> history(kVocabSize - 50);
    std::iota(history.begin(), history.end(), 0);
    const std::vector<uint32_t> mask(ceil_div(kVocabSize, 32), 0x01010101);
    std::vector<SampleTask> tasks;
    for (SamplingParams& row_params : params) {
      row_params.top_logprobs = 3;
      tasks.push_back({&row_params, history, 100});
    }
    tasks[0].token_bitmask = mask;
    std::vector<Sample> samples(tasks.size());
    backend->sample(make_random_rows(*backend, int(tasks.size()), kVocabSize), tasks, samples);
    backend->synchronize();
    for (Sample& sample : samples) {
      sample.top.emplace_back(sample.token, sample.logprob);
      for (const auto& [token, logprob] : sample.top) {
        add_result("sampling", 0, 1)[0] = float(token);
        add_result("logprobs", kBf16Tolerance, 1)[0] = logprob;
      }
    }
  }

  cpu::Processor& cpu_;
  const MakeBackend make_backend_;
  std::mt19937 random_;
  std::deque<Floats> inputs_;
  std::deque<Result> results_;
};

}  // namespace

void check_against_cpu(const std::shared_ptr<cpu::Processor>& cpu, const MakeBackend& make_backend,
                       int kv_bits) {
  const auto expected = OperationRunner(*cpu, std::bind_front(make_cpu_backend, cpu)).run(kv_bits);
  const auto actual = OperationRunner(*cpu, make_backend).run(kv_bits);
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto& [name, tolerance, values] = expected[i];
    double error = i < actual.size() ? 0 : NAN, size = 0;
    for (size_t k = 0; i < actual.size() && k < values.size(); ++k) {
      error += std::pow(actual[i].values[k] - values[k], 2), size += std::pow(values[k], 2);
    }
    if (!(error <= tolerance * tolerance * size)) {
      throw std::runtime_error("the GPU self-check failed: " + name +
                               " differs from the CPU's result");
    }
  }
}

}  // namespace tiercel
