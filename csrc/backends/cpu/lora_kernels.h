// Kernels::expand_lora.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/vec.h"

namespace tiercel::cpu {
namespace {

// Unlike in a matmul, the input is the biased operand. One row then prepares it once for many
// features, and the weights are used as they are stored.
[[gnu::flatten]] void expand_lora(const LoraTile& tile, const QuantizedRows& x, float* out) {
  constexpr int kVectorCount = kLoraBlockRows / kLanes;
  const auto* scales = reinterpret_cast<const float*>(tile.bytes);
  const uint8_t* values = tile.bytes + kWeightTileRows * sizeof(float);
  const int rank = tile.rank;
  for (int offset = 0; offset < tile.size; offset += kCacheLineBytes)
    __builtin_prefetch(tile.bytes + tile.size + offset, 0, 2);
  for (int block = 0; block < kWeightTileRows / kLoraBlockRows; ++block) {
    const uint8_t* weights = values + block * kLoraBlockRows * rank;
    const auto add_products = [&](Ints* sums, int k, int32_t biased_x) {
      const auto operand = prepare_operand(splat(biased_x));
      unroll<kVectorCount>([&](int v) {
        sums[v] = dot_biased(sums[v], operand,
                             load<Ints>(weights + k * kLoraBlockRows + v * sizeof(Ints)));
      });
    };
    Ints zero_point_sums[kVectorCount] = {};  // the result for an input of zeros
    for (int k = 0; kZeroPoint && k < rank; k += 4)
      add_products(zero_point_sums, k, int32_t(0x80808080u));
    for (int row = 0; row < x.row_count; ++row) {
      const int8_t* input = x.values + row * x.stride + tile.first_columns[block];
      Ints sums[kVectorCount];
      unroll<kVectorCount>([&](int v) { sums[v] = -zero_point_sums[v]; });
      for (int k = 0; k < rank; k += 4) add_products(sums, k, load<int32_t>(input + k));
      const float row_scale = x.scales[row].scale;
      unroll<kVectorCount>([&](int v) {
        const int feature = block * kLoraBlockRows + v * kLanes;
        store(out + row * kWeightTileRows + feature,
              to_floats(sums[v]) * load<Floats>(scales + feature) * row_scale);
      });
    }
  }
}

}  // namespace
}  // namespace tiercel::cpu
