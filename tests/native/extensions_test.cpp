// Compares each instruction set extension with its base, bit for bit, on the processor and in
// x86_emulator/. Buffers have their exact sizes, so AddressSanitizer sees a load past the last row.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/extensions/extension.h"
#include "backends/cpu/linear.h"
#include "backends/cpu/packing.h"
#include "backends/cpu/paged_attention.h"
#include "check.h"
#include "x86_emulator/instructions.h"
#include "x86_emulator/tables.h"

namespace tiercel::cpu {
namespace {

using Floats = std::vector<float>;

std::mt19937 generator;

Floats make_normal_values(size_t count) {
  std::normal_distribution<float> distribution;
  Floats values(count);
  for (float& value : values) value = distribution(generator);
  return values;
}

bool have_equal_bits(std::span<const float> a, std::span<const float> b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size_bytes()) == 0;
}

// A q8 tile and its input rows. get_value() returns each of their elements.
struct Q8Operands {
  Q8Operands(const Kernels& kernels, int width, int row_count, auto get_value)
      : weights(width * kWeightTileRows),
        x(row_count * width),
        tile{weights.data(), scales.data(), bias.data(), width} {
    for (uint8_t& weight : weights) weight = uint8_t(get_value() + 128);
    for (int8_t& value : x) value = int8_t(get_value());
    for (int row = 0; row < row_count; ++row) {
      const int sum = std::accumulate(&x[row * width], &x[row * width] + width, 0);
      row_scales.push_back({1e-5f * float(row + 1), -kernels.zero_point * sum});
    }
  }

  // The output has two columns of padding, which must keep their values.
  Floats multiply(const Kernels& kernels, const float* addend, Epilogue epilogue) const {
    constexpr int kStride = kWeightTileRows + 2;
    Floats out(row_scales.size() * kStride, 0.5f);
    kernels.matmul(tile, {x.data(), row_scales.data(), size_t(tile.width), int(row_scales.size())},
                   addend, epilogue, out.data(), kStride, {weights.data(), weights.size()});
    return out;
  }

  std::vector<uint8_t> weights;
  std::vector<int8_t> x;
  std::vector<RowScale> row_scales;
  const Floats scales = make_normal_values(kWeightTileRows);
  const Floats bias = make_normal_values(kWeightTileRows);
  const WeightTile tile;
};

int get_random_int8() { return int(generator() % 255) - 127; }

void test_q8_matmul_matches_base(const Kernels& extension, const Kernels& base) {
  constexpr int kEpilogueCount = int(Epilogue::kClampedSwiGlu) + 1;
  // The first two widths are those of LoRA tiles.
  constexpr int kWidths[] = {12, 16, 64, 128, 576};
  for (int row_count = 1; row_count <= 100; ++row_count) {
    for (const int width : {64, kWidths[row_count % std::size(kWidths)]}) {
      const Q8Operands operands(base, width, row_count, get_random_int8);
      const Floats addend = make_normal_values(row_count * kWeightTileRows);
      const float* optional_addend = generator() % 2 ? addend.data() : nullptr;
      const auto epilogue = Epilogue(generator() % kEpilogueCount);
      CHECK(have_equal_bits(operands.multiply(extension, optional_addend, epilogue),
                            operands.multiply(base, optional_addend, epilogue)));
    }
  }
}

// The sum of the biased products exceeds 2^31, although the result does not.
void test_q8_matmul_of_largest_sum(const Kernels& extension, const Kernels& base) {
  const Q8Operands operands(base, kMaxColumns, 5, [] { return 127; });
  const Floats out = operands.multiply(extension, nullptr, Epilogue::kStore);
  const double expected = 127.0 * 127 * kMaxColumns * 1e-5 * operands.scales[0] + operands.bias[0];
  CHECK(std::abs(out[0] - expected) < 1e-6 * std::abs(expected));
}

void test_bf16_matmul_is_batch_invariant(const Kernels& kernels) {
  constexpr int kWidth = 128, kRowCount = 50, kNanRow = 7;
  constexpr size_t kRowBytes = kWidth * sizeof(float);
  std::vector<uint16_t> weights;
  for (const float weight : make_normal_values(kWidth * kWeightTileRows))
    weights.push_back(to_bfloat16(weight));
  Floats x = make_normal_values(kRowCount * kWidth);
  x[kNanRow * kWidth] = std::bit_cast<float>(0x7fffffff);  // Rounding must not carry out of it.
  std::vector<int8_t> rows(kRowCount * kRowBytes);
  for (int row = 0; row < kRowCount; ++row)
    kernels.convert_bf16_input(&x[row * kWidth], kWidth, &rows[row * kRowBytes]);
  const Floats scales(kWeightTileRows, 1);
  const std::vector<RowScale> row_scales(kRowCount);
  const auto* bytes = reinterpret_cast<const uint8_t*>(weights.data());
  const auto multiply_last_rows = [&](int count) {
    Floats out(count * kWeightTileRows);
    kernels.matmul({bytes, scales.data(), nullptr, kWidth, WeightFormat::kBf16},
                   {&rows[(kRowCount - count) * kRowBytes], row_scales.data(), kRowBytes, count},
                   nullptr, Epilogue::kStore, out.data(), kWeightTileRows, {bytes, 0});
    return out;
  };
  const Floats expected = multiply_last_rows(kRowCount);
  for (size_t i = 0; i < expected.size(); ++i)
    CHECK(std::isnan(expected[i]) == (i / kWeightTileRows == kNanRow));
  for (const int count : {1, 2, 5, 7, 16, 17, 32, 33}) {
    CHECK(have_equal_bits(multiply_last_rows(count),
                          std::span(expected).last(count * kWeightTileRows)));
  }
}

MatrixView make_view(Floats& values, int row_count) {
  const int width = int(values.size()) / row_count;
  return MatrixView({values.data(), DType::kFloat32, row_count, width, size_t(width)});
}

// The width is two whole panels and a partial one.
void test_q4_linear_matches_base(const Kernels& extension, const Kernels& base) {
  constexpr int kColumns = 1100;
  constexpr auto kFormat = WeightFormat::kQ4;
  Processor extension_cpu(1, extension), base_cpu(1, base);
  const Floats weights = make_normal_values(kWeightTileRows * kColumns), balance(kColumns, 1);
  std::vector<uint8_t> packed(get_packed_size(kFormat, kWeightTileRows, kColumns));
  pack_rows(base_cpu, kFormat, weights.data(), kWeightTileRows, kColumns, balance.data(), 0,
            packed.data());
  const Linear layer{packed.data(), nullptr, kWeightTileRows, kColumns, kFormat};
  for (const int row_count : {9, 21, 45}) {
    Floats x = make_normal_values(row_count * kColumns);
    const auto multiply = [&](Processor& cpu) {
      Floats out(row_count * kWeightTileRows);
      linear(cpu, make_view(x, row_count), nullptr, layer, Epilogue::kStore,
             make_view(out, row_count));
      return out;
    };
    CHECK(have_equal_bits(multiply(extension_cpu), multiply(base_cpu)));
  }
}

// Five query heads share a KV head, so a task's queries do not fill whole registers.
void test_attention_matches_base(const Kernels& extension, const Kernels& base, int head_size,
                                 bool use_16bit_keys, int window) {
  constexpr int kTokenCount = 83, kHeadCount = 5;
  Floats queries = make_normal_values(kTokenCount * kHeadCount * head_size);
  Floats keys = make_normal_values(kTokenCount * head_size);
  Floats values = make_normal_values(keys.size());
  const int32_t page_table[] = {1, 0};
  std::vector<TokenSlot> slots;
  for (int position = 0; position < kTokenCount; ++position)
    slots.push_back({page_table, position, position + 1});
  const auto compute_attention = [&](const Kernels& kernels) {
    Processor cpu(1, kernels);
    const HeadShape shape{kHeadCount, 1, head_size, use_16bit_keys};
    KvPages pages(cpu, 2, PagedAttention::get_layer_bytes(shape));
    RopeCache rope_cache(cpu, {});
    PagedAttention attention(cpu, pages, rope_cache, {shape, window});
    attention.set_token_slots(slots);
    attention.write_kv({}, make_view(keys, kTokenCount), make_view(values, kTokenCount));
    Floats out(queries.size());
    attention.attend({.window = window}, make_view(queries, kTokenCount),
                     make_view(out, kTokenCount));
    return out;
  };
  CHECK(have_equal_bits(compute_attention(extension), compute_attention(base)));
}

void test_extension(const Kernels& extension, const Kernels& base) {
  std::printf("%s\n", extension.isa);
  test_q8_matmul_of_largest_sum(extension, base);
  test_q8_matmul_matches_base(extension, base);
  test_q4_linear_matches_base(extension, base);
  test_bf16_matmul_is_batch_invariant(extension);
  if (extension.attend == base.attend) return;
  test_attention_matches_base(extension, base, 24, false, 0);
  test_attention_matches_base(extension, base, 64, false, 0);
  test_attention_matches_base(extension, base, 64, true, 10);
  test_attention_matches_base(extension, base, 128, true, 0);
}

void test_self_check_rejects_wrong_result() {
  static const Kernels& base = select_kernels("portable");
  Extension extension(
      "faulty",
      [] {
        Kernels kernels = base;
        kernels.matmul = [](const WeightTile& tile, const QuantizedRows& x, const float* addend,
                            Epilogue epilogue, float* out, size_t stride, PrefetchRange range) {
          base.matmul(tile, x, addend, epilogue, out, stride, range);
          if (x.row_count > 16) out[16 * stride] = std::nextafter(out[16 * stride], INFINITY);
        };
        return kernels;
      },
      base);
  CHECK(extension.load_kernels() == nullptr);
  CHECK(extension.get_error() ==
        "cannot use the instruction set faulty: in the self-check, its q8 matmul of 25 rows "
        "differs from that of portable");
}

void test_refused_permission_is_reported() {
  Extension extension(
      "refused", []() -> Kernels { throw std::runtime_error("no permission"); },
      select_kernels("portable"));
  CHECK(extension.load_kernels() == nullptr);
  CHECK(extension.get_error() == "cannot use the instruction set refused: no permission");
}

void test_processor_extensions() {
  // A kernel may refuse AMX, but no self-check may fail.
  for (const std::string& warning : get_isa_warnings()) {
    std::printf("%s\n", warning.c_str());
    CHECK(warning.find("self-check") == std::string::npos);
  }
  for (const Kernels* kernels : get_supported_kernels()) {
    const std::string_view isa = kernels->isa;
    if (isa == "amx" || isa == "avx512_bf16")
      test_extension(*kernels, select_kernels("avx512_vnni"));
    if (isa == "neon_i8mm") test_extension(*kernels, select_kernels("neon"));
  }
}

void test_emulated_extensions() {
#if defined(__x86_64__)
  if (!can_run_emulated_kernels()) return;
  const Kernels& base = kernels_emulated_avx512_vnni;
  Extension amx("amx", make_kernels_emulated_amx, base);
  Extension bf16("avx512_bf16", make_kernels_emulated_avx512_bf16, base, 8);
  for (Extension* extension : {&amx, &bf16}) {
    CHECK(extension->load_kernels());
    test_extension(*extension->load_kernels(), base);
  }
  // Another library may release the tile configuration between two calls.
  const Q8Operands operands(base, 64, 20, get_random_int8);
  const Floats expected = operands.multiply(*amx.load_kernels(), nullptr, Epilogue::kStore);
  x86_emulator::run_tilerelease();
  CHECK(
      have_equal_bits(operands.multiply(*amx.load_kernels(), nullptr, Epilogue::kStore), expected));
#endif
}

}  // namespace
}  // namespace tiercel::cpu

int main() {
  tiercel::cpu::test_self_check_rejects_wrong_result();
  tiercel::cpu::test_refused_permission_is_reported();
  tiercel::cpu::test_processor_extensions();
  tiercel::cpu::test_emulated_extensions();
}
