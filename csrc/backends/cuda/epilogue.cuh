// The epilogue that all matmul kernels share: scaling, bias, activation and store.
#pragma once

#include "backends/activation_coefficients.h"
#include "backends/cuda/block.cuh"

namespace tiercel::cuda {

// Returns x / (1 + 2^(-x * slope)).
DEVICE float apply_swish(float x, float slope) {
  return x * approximate_reciprocal(1.0f + approximate_exp2(-x * slope));
}

DEVICE float apply_activation(Epilogue epilogue, float x) {
  float slope = kSiluCoefficient0;
  if (epilogue != Epilogue::kSwiGlu) {
    const float square = fminf(x * x, kGeluMaxSquare);
    slope =
        epilogue == Epilogue::kGelu || epilogue == Epilogue::kExactGeGlu
            ? fmaf(fmaf(kGeluCoefficient2, square, kGeluCoefficient1), square, kGeluCoefficient0)
            : fmaf(kGeluTanhCoefficient1, square, kGeluTanhCoefficient0);
  }
  return apply_swish(x, slope);
}

DEVICE float apply_gate(Epilogue epilogue, float gate, float up) {
  if (epilogue != Epilogue::kClampedSwiGlu) return apply_activation(epilogue, gate) * up;
  constexpr float kLimit = kClampedSwiGluLimit;  // The comparisons propagate NaN.
  return apply_swish(gate > kLimit ? kLimit : gate, kClampedSwiGluCoefficient0) *
         ((up > kLimit    ? kLimit
           : up < -kLimit ? -kLimit
                          : up) +
          1);
}

// Writes one token's outputs for kCount rows starting at `row`, which is in the first half of a
// tile, and for the rows at `row` + 32. `low` and `high` are their accumulators times the row
// scales. The operations and their order match the CPU backend.
template <int kCount>
DEVICE void apply_epilogue(const EpilogueArgs& epilogue_args, int token, int row,
                           FloatVector<kCount> low, FloatVector<kCount> high, float token_scale) {
  const auto update = [&](auto compute) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      low[i] = compute(low[i], i), high[i] = compute(high[i], i + 32);
  };
  if (epilogue_args.bias) {
    update(
        [&](float x, int i) { return fmaf(x, token_scale, __ldg(epilogue_args.bias + row + i)); });
  } else {
    update([&](float x, int) { return x * token_scale; });
  }
  if (epilogue_args.shifts) update([&](float x, int) { return x + epilogue_args.shifts[token]; });
  if (epilogue_args.addend.data)
    update([&](float x, int i) { return x + epilogue_args.addend[token][row + i]; });

  if (epilogue_args.epilogue == Epilogue::kAccumulate) {
    // Each element gets one addition, so the result does not depend on timing.
    float* out = epilogue_args.out[token] + row;
    if constexpr (kCount == 4) {
      add_to_global(out, {low[0], low[1], low[2], low[3]});
      add_to_global(out + 32, {high[0], high[1], high[2], high[3]});
    } else {
      atomicAdd(out, low[0]), atomicAdd(out + 32, high[0]);
    }
  } else if (is_gated(epilogue_args.epilogue)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) low[i] = apply_gate(epilogue_args.epilogue, low[i], high[i]);
    store_values(epilogue_args.out, token, row / kWeightTileRows * 32 + row % 32, low);
  } else {
    if (epilogue_args.epilogue != Epilogue::kStore) {
      update([&](float x, int) { return apply_activation(epilogue_args.epilogue, x); });
    }
    store_values(epilogue_args.out, token, row, low);
    store_values(epilogue_args.out, token, row + 32, high);
  }
}

}  // namespace tiercel::cuda
