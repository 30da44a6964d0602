// The CPU backend's argument checks, its handling of cache groups, and its LoRA term.
#include "backends/cpu/cpu_backend.h"

#include <cmath>
#include <random>
#include <stdexcept>
#include <string_view>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/packing.h"
#include "check.h"

namespace tiercel {
namespace {

template <class Function>
bool throws_invalid_argument(std::string_view expected_message, Function function) {
  try {
    function();
  } catch (const std::invalid_argument& error) {
    return std::string_view(error.what()).find(expected_message) != std::string_view::npos;
  }
  return false;
}

void test_rejects_16bit_tensor() {
  const auto backend = make_cpu_backend(std::make_shared<cpu::Processor>(1, ""), {});
  TensorView tensor = backend->allocate(1, 1);
  tensor.dtype = DType::kBFloat16;
  float value = 0;
  CHECK(throws_invalid_argument("float32", [&] { backend->read_row(tensor, 0, {&value, 1}); }));
}

void test_rejects_unknown_weight_format() {
  constexpr int kSize = 64;
  const auto cpu = std::make_shared<cpu::Processor>(1, "");
  const auto backend = make_cpu_backend(cpu, {});
  const TensorView in = backend->allocate(1, kSize), out = backend->allocate(1, kSize);
  const std::vector<float> ones(kSize * kSize, 1);
  std::vector<uint8_t> packed(get_packed_size(WeightFormat::kBf16, kSize, kSize));
  const Linear layer{packed.data(), nullptr, kSize, kSize, WeightFormat(99)};
  const EmbeddingTable table{.rows = kSize, .columns = kSize, .packed = layer};
  const int32_t token = 0;
  const EmbeddingLookup lookup{&table, {&token, 1}};

  constexpr std::string_view kMessage = "unknown weight format 99";
  CHECK(throws_invalid_argument(kMessage, [&] {
    cpu::pack_rows(*cpu, layer.format, ones.data(), kSize, kSize, ones.data(), 0, packed.data());
  }));
  CHECK(throws_invalid_argument(
      kMessage, [&] { backend->linear(in, nullptr, layer, Epilogue::kStore, out, {}); }));
  CHECK(throws_invalid_argument(kMessage, [&] { backend->embed({&lookup, 1}, out); }));
}

void test_cache_groups_share_rope_tables() {
  constexpr HeadShape kNarrow{1, 1, 32}, kWide{1, 1, 128};
  const auto cpu = std::make_shared<cpu::Processor>(1, "", /*profiled=*/true);
  // The second rope has more values than a narrow head.
  const auto backend = make_cpu_backend(cpu, {{{{kNarrow}}, {{kNarrow, 8}}, {{kWide}}, {{kWide}}},
                                              4,
                                              {{std::vector(16, 0.5f)}, {std::vector(64, 0.25f)}}});
  const TensorView in = backend->allocate(1, 128), out = backend->allocate(1, 128);
  const int32_t pages[] = {0, 1, 2, 3};
  const int group_ropes[] = {0, 0, 0, 1};
  for (int position = 0; position < 3; ++position) {
    for (int group = 0; group < 4; ++group) {
      const TokenSlot slot{&pages[group], position, position + 1};
      backend->set_token_slots(group, {&slot, 1});
    }
    for (int group = 0; group < 4; ++group) {
      const AttentionParams params{.kv = {group, 0}, .rope = group_ropes[group]};
      backend->write_kv(params, in, in);
      backend->attend(params, in, out);
    }
    // Only the first two groups have the same rope and width.
    CHECK(cpu->pool.profiler->drain_stats()["rope table"].loop_count == 3);
  }
}

// Four sequences decode after one of two shared prefixes, with a window that starts in page 2.
void test_window_skips_freed_pages_and_groups_shared_pages() {
  constexpr int kHeadSize = 32, kWindow = 2 * kPageSize, kPosition = 4 * kPageSize + 5;
  constexpr int kSequenceCount = 4;
  const auto cpu = std::make_shared<cpu::Processor>(1, "", /*profiled=*/true);
  const auto backend = make_cpu_backend(cpu, {{{{{1, 1, kHeadSize}, kWindow}}}, 12});
  const TensorView in = backend->allocate(kPosition + 1, kHeadSize);
  const TensorView out = backend->allocate(kSequenceCount, kHeadSize);
  for (int row = 0; row <= kPosition; ++row) {
    std::vector<float> values;
    for (int i = 0; i < kHeadSize; ++i) values.push_back(std::sin(float(row * row + i)));
    backend->write_row(in, row, values);
  }
  int32_t page_tables[kSequenceCount][5] = {
      {0, 1, 2, 3, 8}, {4, 5, 6, 7, 9}, {0, 1, 2, 3, 10}, {4, 5, 6, 7, 11}};
  const AttentionParams params{.window = kWindow};
  std::vector<TokenSlot> decode_slots;
  for (const int32_t* pages : page_tables) {
    std::vector<TokenSlot> slots;
    for (int position = 0; position <= kPosition; ++position) {
      slots.push_back({pages, position, position + 1});
    }
    backend->set_token_slots(0, slots);
    backend->write_kv(params, in, in);
    decode_slots.push_back(slots.back());
  }
  const auto attend = [&] {
    backend->set_token_slots(0, decode_slots);
    backend->attend(params, in.slice_rows(0, kSequenceCount), out);
    CHECK(cpu->pool.profiler->drain_stats()["attention"].task_count == 2);  // one for each prefix
    std::vector<float> values(kSequenceCount * kHeadSize);
    for (int row = 0; row < kSequenceCount; ++row) {
      backend->read_row(out, row, std::span(values).subspan(row * kHeadSize, kHeadSize));
    }
    return values;
  };

  const std::vector<float> expected = attend();
  for (int32_t* pages : page_tables) {
    pages[0] = pages[1] = kNoPage;
    CHECK(attend() == expected);
  }
}

// lora_b is block diagonal, as for a fused matrix. The parts' rows and ranks are not aligned to the
// kernel's blocks, and the adapter does not change the second part.
void test_block_diagonal_lora(const cpu::Kernels& kernels) {
  constexpr int kRows = 200, kColumns = 96, kRank = 23, kTokenCount = 5;
  constexpr struct {
    int first_row, end_row, first_column, end_column;
  } kParts[] = {{0, 70, 0, 6}, {128, 150, 6, 13}, {150, kRows, 13, kRank}};
  std::mt19937 generator;
  const auto make_values = [&](int count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(generator);
    return values;
  };
  const std::vector<float> lora_a = make_values(kRank * kColumns), ones(pad_width(kColumns), 1);
  std::vector<float> lora_b(kRows * kRank), zeros(kRows * kColumns);
  for (const auto [first_row, end_row, first_column, end_column] : kParts) {
    for (int row = first_row; row < end_row; ++row) {
      std::ranges::copy(make_values(end_column - first_column),
                        &lora_b[row * kRank + first_column]);
    }
  }
  const auto cpu = std::make_shared<cpu::Processor>(2, kernels.isa);
  const auto backend = make_cpu_backend(cpu, {});
  const cpu::Buffer<uint8_t> packed(get_packed_size(WeightFormat::kQ8, kRows, kColumns));
  const Linear layer{packed.data(), nullptr, kRows, kColumns};
  cpu::pack_rows(*cpu, layer.format, zeros.data(), kRows, kColumns, ones.data(), 0, packed.data());
  const auto lora = backend->pack_lora(layer, {lora_a.data(), lora_b.data(), kRank});
  const TensorView in = backend->allocate(kTokenCount, kColumns);
  const TensorView out = backend->allocate(kTokenCount, kRows);
  const std::vector<float> x = make_values(kTokenCount * kColumns);
  for (int token = 0; token < kTokenCount; ++token)
    backend->write_row(in, token, std::span(x).subspan(token * kColumns, kColumns));
  const LoraRows lora_rows{lora.get(), 1, kTokenCount - 1};
  backend->linear(in, nullptr, layer, Epilogue::kStore, out, {&lora_rows, 1});

  for (int token = 0; token < kTokenCount; ++token) {
    std::vector<float> actual(kRows);
    backend->read_row(out, token, actual);
    double error_squares = 0, expected_squares = 0;
    for (int row = 0; row < kRows; ++row) {
      double expected = 0;
      for (int i = 0; i < kRank * kColumns && token >= lora_rows.first; ++i) {
        expected +=
            lora_b[row * kRank + i / kColumns] * lora_a[i] * x[token * kColumns + i % kColumns];
      }
      error_squares += std::pow(actual[row] - expected, 2), expected_squares += expected * expected;
    }
    // Four operands are rounded to int8, each with a relative error of about 0.6%.
    CHECK(std::sqrt(error_squares) <= 0.025 * std::sqrt(expected_squares));
  }
}

}  // namespace
}  // namespace tiercel

int main() {
  tiercel::test_rejects_16bit_tensor();
  tiercel::test_rejects_unknown_weight_format();
  for (const auto* kernels : tiercel::cpu::get_supported_kernels())
    tiercel::test_block_diagonal_lora(*kernels);
  tiercel::test_cache_groups_share_rope_tables();
  tiercel::test_window_skips_freed_pages_and_groups_shared_pages();
}
