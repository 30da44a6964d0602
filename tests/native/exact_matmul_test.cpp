// Checks that the matmuls of q8 and of rotated q4 return exact integer sums on every instruction
// set, for inputs that are chosen to overflow 16-bit partial sums.
#include <algorithm>
#include <numeric>
#include <random>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/packing.h"
#include "check.h"
#include "x86_emulator/tables.h"

namespace tiercel::cpu {
namespace {

using Row = std::vector<int8_t>;

// A float holds any sum of this many products exactly. It is also more than one panel of q4.
constexpr int kWidth = 512;

// Every fourth row has one large weight, whose rotation has the same magnitude in every column.
std::vector<uint8_t> pack_random_tile(Processor& cpu, WeightFormat format) {
  std::mt19937 generator;
  std::normal_distribution<float> distribution;
  std::vector<float> weights(kWeightTileRows * kWidth), balance(kWidth, 1);
  for (float& weight : weights) weight = distribution(generator);
  for (int row = 0; row < kWeightTileRows; row += 4) weights[row * kWidth + row] = 1000;
  std::vector<uint8_t> packed(get_packed_size(format, kWeightTileRows, kWidth));
  pack_rows(cpu, format, weights.data(), kWeightTileRows, kWidth, balance.data(), 0, packed.data());
  return packed;
}

// Decodes one row of a tile, as kernels.h specifies it.
Row read_weights(const WeightTile& tile, int row) {
  constexpr int kLineBytes = 4 * kWeightTileRows;
  Row weights;
  for (int k = 0; k < kWidth; ++k) {
    int weight = 0;
    if (tile.format == WeightFormat::kQ8) {
      weight = tile.values[k / 4 * kLineBytes + 4 * row + k % 4] - 128;
    } else {
      const uint8_t* block = tile.values + kLineBytes + k / 64 * kQ4BlockBytes + 4 * row;
      const uint8_t* grid = block + k / kQ4GroupSize % 2 * 2;
      const int code = block[(1 + k % 64 / 8) * kLineBytes + k % 4] >> (k & 4) & 15;
      weight = grid[0] * (code - 8) + int8_t(grid[1]);
    }
    CHECK(weight >= INT8_MIN && weight <= INT8_MAX);
    weights.push_back(int8_t(weight));
  }
  return weights;
}

// A dot product is largest for a multiple of the weights, or for a multiple of their signs.
std::vector<Row> make_inputs(const std::vector<Row>& weights) {
  std::vector<Row> inputs;
  const auto add_input = [&](auto get_value) {
    Row& input = inputs.emplace_back();
    for (int k = 0; k < kWidth; ++k) input.push_back(int8_t(std::clamp(get_value(k), -127, 127)));
  };
  std::mt19937 generator;
  for (const int value : {0, 64, 65, 127, -64, -65, -127}) add_input([&](int) { return value; });
  for (int i = 0; i < kWeightTileRows; ++i) {
    const int sign = i % 3 ? 1 : -1;
    add_input([&](int k) { return sign * weights[i][k] * (60 + i) / 100; });
    add_input([&](int k) { return sign * (weights[i][k] < 0 ? -1 : 1) * (127 - i); });
    add_input([&](int) { return int(generator() % 255) - 127; });
  }
  return inputs;
}

void test_sums_are_exact(const Kernels& kernels, WeightFormat format) {
  Processor cpu(1, kernels);
  const std::vector<uint8_t> packed = pack_random_tile(cpu, format);
  const WeightTile tile =
      get_weight_tile({packed.data(), nullptr, kWeightTileRows, kWidth, format}, 0);
  std::vector<Row> weights;
  for (int row = 0; row < kWeightTileRows; ++row) weights.push_back(read_weights(tile, row));
  const std::vector<Row> inputs = make_inputs(weights);

  const size_t stride = kWidth + pad_width(int(kernels.get_input_extension_bytes(format, kWidth)));
  Row values(inputs.size() * stride);
  std::vector<RowScale> scales;
  std::vector<float> expected;
  for (int8_t* row = values.data(); const Row& input : inputs) {
    std::ranges::copy(input, row);
    kernels.extend_input(format, kWidth, row);
    row += stride;
    scales.push_back({1, -kernels.zero_point * std::accumulate(input.begin(), input.end(), 0)});
    for (int i = 0; i < kWeightTileRows; ++i) {
      const int sum = std::inner_product(input.begin(), input.end(), weights[i].begin(), 0);
      expected.push_back(float(sum) * tile.scales[i]);
    }
  }

  for (const size_t block_rows : {1, 2, 3, 4, 6, 7, 33, 96}) {
    std::vector<float> actual(expected.size());
    for (size_t first = 0; first < inputs.size(); first += block_rows) {
      const QuantizedRows x{&values[first * stride], &scales[first], stride,
                            int(std::min(block_rows, inputs.size() - first))};
      kernels.matmul(tile, x, nullptr, Epilogue::kStore, &actual[first * kWeightTileRows],
                     kWeightTileRows, {packed.data(), packed.size()});
    }
    CHECK(actual == expected);
  }
}

}  // namespace
}  // namespace tiercel::cpu

int main() {
  using tiercel::WeightFormat;
  for (const auto& kernels : tiercel::cpu::get_supported_and_emulated_kernels()) {
    std::printf("%s\n", kernels.isa);
    for (const WeightFormat format : {WeightFormat::kQ8, WeightFormat::kQ4})
      tiercel::cpu::test_sums_are_exact(kernels, format);
  }
}
