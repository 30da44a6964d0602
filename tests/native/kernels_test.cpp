// Compares each CPU kernel with a float64 reference, on every instruction set that the processor
// supports or x86_emulator/ emulates. It needs no Python, so it also runs cross-compiled under an
// emulator.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/linear.h"
#include "backends/cpu/paged_attention.h"
#include "check.h"
#include "x86_emulator/tables.h"

namespace tiercel::cpu {
namespace {

using Floats = std::vector<float>;

constexpr double kFloat32Roundoff = 0x1p-24;
// The relative errors of the polynomials in vec.h.
constexpr double kCubicExp2Error = 9e-5, kQuinticExp2Error = 9e-8;

// The tolerance of one output of a matmul, in standard deviations of its error.
constexpr double kMaxDeviations = 6;

// Rounding to multiples of `step` adds an error that is uniform over one step.
double get_rounding_rms(double step) { return step / std::sqrt(12); }

// Returns the int8 step of `width` normal values, in standard deviations. The largest magnitude
// maps to 127, and its expected value is at most sqrt(2 ln(2 width)).
double get_int8_step(int width) { return std::sqrt(2 * std::log(2 * width)) / 127; }

// Returns a bound on the relative RMS error of normal weights, of which `columns` are not padding.
double get_weight_error(WeightFormat format, int columns) {
  const int width = pad_width(columns);
  // A rotation spreads the error over the padding too, where it is discarded.
  const double retained = is_rotated(format) ? std::sqrt(double(columns) / width) : 1;
  switch (format) {
    case WeightFormat::kQ8:
      return retained * get_rounding_rms(get_int8_step(width));
    case WeightFormat::kQ4:
    case WeightFormat::kQ4Unrotated:
      // The range of 32 normal values has an RMS of 4.2 standard deviations, which a min-max grid
      // divides into 15 steps. Without a rotation, fitting a step and a center removes 2 of the 32
      // degrees of freedom. A grid's squared error has a relative standard deviation of sqrt(0.8 /
      // 32), and the best of the candidate grids is more than one of those below the mean.
      return retained * get_rounding_rms(4.2 / 15) *
             std::sqrt((is_rotated(format) ? 1 : 30.0 / 32) * (1 - std::sqrt(0.8 / 32)));
    case WeightFormat::kBf16:
      return get_rounding_rms(0x1p-7);  // the largest relative step of 8 significant bits
    case WeightFormat::kFp4:
      return 4 * kFloat32Roundoff;  // make_weights() gives it weights that it can represent.
  }
  std::abort();
}

std::mt19937 normal_generator;

Floats make_normal_values(size_t count, float deviation = 1) {
  std::normal_distribution<float> distribution(0, deviation);
  Floats values(count);
  for (float& value : values) value = distribution(normal_generator);
  return values;
}

// For fp4, returns NVFP4 values: E2M1 values times an E4M3 value for each group and a tensor scale.
Floats make_weights(WeightFormat format, int rows, int columns) {
  Floats weights = make_normal_values(rows * columns, 0.1f);
  if (format != WeightFormat::kFp4) return weights;
  constexpr float kMagnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  std::mt19937 generator;
  float scale = 0;
  for (int i = 0; i < rows * columns; ++i) {
    if (i % columns % kFp4GroupSize == 0) scale = float(1 + generator() % 16) * 0.0037f;
    weights[i] = std::copysign(kMagnitudes[generator() % 8] * scale, weights[i]);
  }
  return weights;
}

MatrixView make_view(Floats& values, int row_count) {
  const int width = int(values.size()) / row_count;
  return MatrixView({values.data(), DType::kFloat32, row_count, width, size_t(width)});
}

double compute_dot(const float* a, const float* b, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += double(a[i]) * b[i];
  return sum;
}

double compute_l2_norm(const float* values, int count) {
  return std::sqrt(compute_dot(values, values, count));
}

double compute_relative_error(const Floats& actual, const Floats& expected) {
  double squared_error = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    squared_error += std::pow(actual[i] - expected[i], 2);
  }
  return std::sqrt(squared_error) / compute_l2_norm(expected.data(), int(expected.size()));
}

// A packed layer with random weights. `dequantized` is what its packed bytes represent.
struct RandomLayer {
  static constexpr int kRows = 128, kColumns = 150;

  RandomLayer(Processor& cpu, WeightFormat format)
      : weights(make_weights(format, kRows, kColumns)),
        packed(get_packed_size(format, kRows, kColumns)),
        view{packed.data(), bias.data(), kRows, kColumns, format} {
    const Floats balance(kColumns, 1);
    pack_rows(cpu, format, weights.data(), kRows, kColumns, balance.data(), 0, packed.data());
    Floats scratch(3 * pad_width(kColumns));
    for (int row = 0; row < kRows; ++row) {
      add_packed_row(cpu.kernels, view, get_input_rotation(cpu, view), row, 1, scratch.data(),
                     &dequantized[row * kColumns]);
    }
  }

  const Floats weights;
  const Floats bias = make_normal_values(kRows);
  Floats dequantized = Floats(kRows * kColumns);
  std::vector<uint8_t> packed;
  const Linear view;
};

void test_packing_error(const RandomLayer& layer) {
  CHECK(compute_relative_error(layer.dequantized, layer.weights) <
        get_weight_error(layer.view.format, layer.kColumns));
}

void apply_reference_norm(const Norm& norm, int width, float* x) {
  const double mean = norm.bias ? std::accumulate(x, x + width, 0.0) / width : 0;
  for (int i = 0; i < width; ++i) x[i] = float(x[i] - mean);
  const double rms = std::sqrt(compute_dot(x, x, width) / width + norm.epsilon);
  for (int i = 0; i < width; ++i) {
    x[i] = float(x[i] * norm.weight[i] / rms + (norm.bias ? norm.bias[i] : 0));
  }
}

// Returns a bound on the error of x . w for a dequantized weight row w with an L2 norm of 1.
double get_dot_tolerance(std::string_view isa, WeightFormat format, const float* x, int columns) {
  const int width = pad_width(columns);
  const double x_norm = compute_l2_norm(x, columns);
  // Each of `width` float32 additions rounds a partial sum of at most |x| |w|.
  const double summation_error = width * kFloat32Roundoff * x_norm;
  const double max_magnitude = std::abs(
      std::ranges::max(std::span(x, columns), {}, [](float value) { return std::abs(value); }));
  // The rounding errors of x are independent, so their dot product with w is normal with the RMS of
  // one error. The formats other than bf16 round x to int8.
  double step = max_magnitude / 127;
  if (is_rotated(format)) {
    step = get_int8_step(width) * x_norm / std::sqrt(width);
  } else if (format == WeightFormat::kBf16) {  // These two keep 8 and 17 significant bits.
    step = max_magnitude * (isa.ends_with("avx512_bf16") ? 0x1p-7
                            : isa.ends_with("amx")       ? 0x1p-16
                                                         : 0);
  }
  return summation_error + kMaxDeviations * get_rounding_rms(step);
}

struct ExpectedValue {
  double value, tolerance;
};

// Returns output `column` of the epilogue. `initial` is that output's value before the matmul.
ExpectedValue apply_reference_epilogue(Epilogue epilogue, std::span<const ExpectedValue> products,
                                       int column, double initial) {
  constexpr double kMaxSlope = 1.13;  // of GELU and of SiLU
  constexpr double kGeluFitError = 5e-5;
  if (is_gated(epilogue)) {
    constexpr int kHalfTile = kWeightTileRows / 2;
    const int gate_row = column / kHalfTile * kWeightTileRows + column % kHalfTile;
    const ExpectedValue gate = products[gate_row], up = products[gate_row + kHalfTile];
    const double silu = gate.value / (1 + std::exp(-gate.value));
    const auto [value, tolerance] =
        epilogue == Epilogue::kSwiGlu
            ? ExpectedValue{silu, kMaxSlope * gate.tolerance + kCubicExp2Error * std::abs(silu)}
            : apply_reference_epilogue(Epilogue::kGelu, products, gate_row, 0);
    return {value * up.value,
            tolerance * (std::abs(up.value) + up.tolerance) + std::abs(value) * up.tolerance};
  }
  const auto [value, tolerance] = products[column];
  if (epilogue == Epilogue::kGelu) {
    const double gelu = value * std::erfc(-value / std::sqrt(2)) / 2;
    return {gelu, kMaxSlope * tolerance + kGeluFitError + kCubicExp2Error * std::abs(gelu)};
  }
  return {value + (epilogue == Epilogue::kAccumulate ? initial : 0), tolerance};
}

// The reference uses the dequantized weights, so their error cannot hide an error of the kernel.
void test_linear(Processor& cpu, const RandomLayer& layer, int token_count, Epilogue epilogue,
                 bool use_layer_norm) {
  constexpr int kRows = RandomLayer::kRows, kColumns = RandomLayer::kColumns;
  const int output_count = is_gated(epilogue) ? kRows / 2 : kRows;
  Floats x = make_normal_values(token_count * kColumns, 5);
  for (float& value : x) value += 3;
  const Floats initial = make_normal_values(token_count * output_count);
  const Floats norm_weight = make_normal_values(pad_width(kColumns));
  Floats norm_bias = make_normal_values(kColumns);
  norm_bias.resize(pad_width(kColumns));
  const Norm norm{norm_weight.data(), 2, use_layer_norm ? norm_bias.data() : nullptr};
  Floats actual = initial;
  linear(cpu, make_view(x, token_count), &norm, layer.view, epilogue,
         make_view(actual, token_count));

  double sum_of_squares = 0;
  for (int token = 0; token < token_count; ++token) {
    float* input = &x[token * kColumns];
    apply_reference_norm(norm, kColumns, input);
    const double tolerance = get_dot_tolerance(cpu.kernels.isa, layer.view.format, input, kColumns);
    std::vector<ExpectedValue> products;
    for (int row = 0; row < kRows; ++row) {
      const float* weights = &layer.dequantized[row * kColumns];
      products.push_back({compute_dot(input, weights, kColumns) + layer.bias[row],
                          tolerance * compute_l2_norm(weights, kColumns)});
    }
    for (int column = 0; column < output_count; ++column) {
      const int index = token * output_count + column;
      const ExpectedValue expected =
          apply_reference_epilogue(epilogue, products, column, initial[index]);
      const double error_ratio = (actual[index] - expected.value) / expected.tolerance;
      CHECK(std::abs(error_ratio) < 1);
      sum_of_squares += error_ratio * error_ratio;
    }
  }
  // A small systematic error shows only in the RMS. The margin is for the variation of the step
  // between tokens.
  const double rms_deviations = kMaxDeviations * std::sqrt(sum_of_squares / double(actual.size()));
  CHECK(rms_deviations < 1 + 1 / std::sqrt(token_count));
}

// Returns a bound on the relative RMS error of attention on standard normal inputs.
double get_attention_tolerance(int head_size, bool use_16bit_keys, bool is_causal) {
  // Scores have unit variance, so the relative error of the queries or of the keys is also that of
  // the softmax weights. The values add an equal term. 16-bit keys leave only that one.
  const double operand_error = get_rounding_rms(get_int8_step(head_size));
  const int operand_count = use_16bit_keys ? 1 : 3;
  // A page's largest weight maps to at least 127. The maximum of 64 normal scores is about 2.4, so
  // that weight is e^2.4, and the RMS weight is e. The maximum's variance of 0.2 multiplies the RMS
  // of that weight by e^0.2. Causal attention makes up for it, because its largest outputs are
  // those of the first rows, whose pages are nearly empty.
  const double weight_error = get_rounding_rms(std::exp((is_causal ? 2.4 : 2.6) - 1) / 127);
  return std::sqrt(operand_count * std::pow(operand_error, 2) + std::pow(weight_error, 2));
}

void test_attention(Processor& cpu, int head_size, int window, bool use_16bit_keys,
                    bool is_causal) {
  constexpr int kTokenCount = 150;
  Floats queries = make_normal_values(kTokenCount * head_size);
  Floats keys = make_normal_values(queries.size()), values = make_normal_values(queries.size());
  Floats actual(queries.size()), expected(queries.size());
  const MatrixView q = make_view(queries, kTokenCount), k = make_view(keys, kTokenCount);
  const MatrixView v = make_view(values, kTokenCount);
  const int32_t page_table[] = {2, 0, 1};
  std::vector<TokenSlot> slots;
  for (int position = 0; position < kTokenCount; ++position) {
    slots.push_back({page_table, position, is_causal ? position + 1 : kTokenCount});
  }
  const HeadShape shape{1, 1, head_size, use_16bit_keys};
  KvPages pages(cpu, 3, PagedAttention::get_layer_bytes(shape));
  RopeCache rope_cache(cpu, {});
  PagedAttention attention(cpu, pages, rope_cache, {shape, window});
  attention.set_token_slots(slots);
  attention.write_kv({}, k, v);
  attention.attend({.window = window}, q, make_view(actual, kTokenCount));

  for (int query = 0; query < kTokenCount; ++query) {
    std::vector<double> weights;
    for (int key = 0; key < slots[query].visible; ++key) {
      const double score = compute_dot(q[query], k[key], head_size) / std::sqrt(head_size);
      weights.push_back(!window || std::abs(query - key) < window ? std::exp(score) : 0);
    }
    const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (int key = 0; key < slots[query].visible; ++key) {
      for (int i = 0; i < head_size; ++i) {
        expected[query * head_size + i] += float(weights[key] / sum * v[key][i]);
      }
    }
  }
  CHECK(compute_relative_error(actual, expected) <
        get_attention_tolerance(head_size, use_16bit_keys, is_causal));
}

void test_softmax_passes(const Kernels& kernels) {
  constexpr int kBlockCount = 2;
  // The polynomial takes five multiply-adds, each of which rounds twice if it is not fused.
  constexpr double kWeightTolerance = kQuinticExp2Error + 10 * kFloat32Roundoff;
  constexpr double kSumTolerance = kWeightTolerance + kLogitBlockSize * kFloat32Roundoff;
  Floats logits = make_normal_values(kBlockCount * kLogitBlockSize, 10);
  Floats weights(logits.size()), maxima(kBlockCount), sums(kBlockCount);
  logits[5] = -INFINITY;
  const float max_logit = std::ranges::max(logits);
  kernels.compute_block_maxima(logits.data(), kBlockCount, maxima.data());
  kernels.compute_block_exp2(logits.data(), kBlockCount, max_logit, 0.5f, weights.data(),
                             sums.data());
  for (int block = 0; block < kBlockCount; ++block) {
    const int first = block * kLogitBlockSize;
    CHECK(maxima[block] == std::ranges::max(std::span(logits).subspan(first, kLogitBlockSize)));
    double expected_sum = 0;
    for (int i = first; i < first + kLogitBlockSize; ++i) {
      const double expected = std::exp2(double((logits[i] - max_logit) * 0.5f));
      CHECK(std::abs(weights[i] - expected) <= kWeightTolerance * expected);
      expected_sum += expected;
    }
    CHECK(std::abs(sums[block] - expected_sum) < kSumTolerance * expected_sum);
  }
}

void test_kernels(const Kernels& kernels) {
  std::printf("%s\n", kernels.isa);
  normal_generator.seed();  // The inputs do not depend on which instruction sets ran before.
  Processor cpu(3, kernels);
  for (const auto format : {WeightFormat::kQ8, WeightFormat::kQ4, WeightFormat::kQ4Unrotated,
                            WeightFormat::kFp4, WeightFormat::kBf16}) {
    const RandomLayer layer(cpu, format);
    test_packing_error(layer);
    for (const int token_count : {1, 2, 3, 4, 5, 6, 7, 8, 9, 100}) {
      for (const auto epilogue : {Epilogue::kStore, Epilogue::kAccumulate, Epilogue::kGelu,
                                  Epilogue::kSwiGlu, Epilogue::kExactGeGlu}) {
        test_linear(cpu, layer, token_count, epilogue, token_count % 2);
      }
    }
  }
  for (const int head_size : {24, 64, 192}) {
    for (const int window : {0, 70}) {
      for (const bool is_causal : {true, false})
        test_attention(cpu, head_size, window, head_size != 64, is_causal);
    }
  }
  test_softmax_passes(kernels);
}

}  // namespace
}  // namespace tiercel::cpu

int main() {
  for (const auto& kernels : tiercel::cpu::get_supported_and_emulated_kernels())
    tiercel::cpu::test_kernels(kernels);
}
