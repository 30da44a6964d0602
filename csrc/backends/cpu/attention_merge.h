// The kernels that combine the segments of Kernels::attend.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/vec.h"

namespace tiercel::cpu {
namespace {

[[gnu::flatten]] void merge_attention(PartialAttention next, int query_count, int width,
                                      PartialAttention sum) {
  for (int query = 0; query < query_count; ++query) {
    const SoftmaxTotal next_total = next.totals[query];
    SoftmaxTotal& total = sum.totals[query];
    const float* next_row = next.numerators + size_t(query) * width;
    float* row = sum.numerators + size_t(query) * width;
    // Which empty segments a query meets depends on the other queries, so they change no bit.
    if (next_total.denominator == 0) continue;
    if (total.denominator == 0) {
      total = next_total;
      __builtin_memcpy(row, next_row, width * sizeof(float));
      continue;
    }
    const bool is_new_maximum = next_total.maximum > total.maximum;
    const Floats ratio = exp2(-abs(splat(next_total.maximum - total.maximum)));
    const Floats factor = is_new_maximum ? ratio : splat(1.0f);
    const Floats next_factor = is_new_maximum ? splat(1.0f) : ratio;
    const auto combine = [&](Floats x, Floats next_x) {
      return fma(x, factor, next_x * next_factor);
    };
    for (int i = 0; i < width; i += kLanes)
      store(row + i, combine(load<Floats>(row + i), load<Floats>(next_row + i)));
    total = {is_new_maximum ? next_total.maximum : total.maximum,
             combine(splat(total.denominator), splat(next_total.denominator))[0]};
  }
}

[[gnu::flatten]] void normalize_attention(const Query* queries, int query_count, int width,
                                          PartialAttention sum) {
  for (int query = 0; query < query_count; ++query) {
    auto [maximum, denominator] = sum.totals[query];
    if (const float* sink = queries[query].sink) {  // The maximum's weight is kMaxUnsignedOperand.
      constexpr float kLog2E = 1.44269504f;
      denominator += float(kMaxUnsignedOperand) * __builtin_exp2f(*sink * kLog2E - maximum);
    }
    const Floats inverse = splat(1.0f / denominator);
    float* row = sum.numerators + size_t(query) * width;
    for (int i = 0; i < width; i += kLanes) store(row + i, load<Floats>(row + i) * inverse);
  }
}

}  // namespace
}  // namespace tiercel::cpu
