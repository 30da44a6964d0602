// The softmax of attention, which is computed page by page and merged segment by segment.
#pragma once

#include <numbers>

#include "backends/cuda/warpgroup.cuh"

namespace tiercel::cuda {

constexpr float kInitialMaxScore = -1e30f;  // Finite, because inf - inf is NaN.

// Merges a segment's softmax into the result of the earlier segments. Merging an empty segment
// leaves the result bit-identical.
class SegmentMerge {
 public:
  DEVICE SegmentMerge(float& max_score, float segment_max_score) {
    const float merged_max_score = fmaxf(max_score, segment_max_score);
    accumulated_factor_ = approximate_exp2(max_score - merged_max_score);
    segment_factor_ = approximate_exp2(segment_max_score - merged_max_score);
    max_score = merged_max_score;
  }

  DEVICE void add(float& sum, float segment_sum) const {
    sum = fmaf(segment_sum, segment_factor_, sum * accumulated_factor_);
  }

 private:
  float accumulated_factor_, segment_factor_;
};

// Returns a softmax's denominator with the head's sink, which is a score without a value.
DEVICE float add_sink(float denominator, float max_score, const float* sinks, int head) {
  if (!sinks) return denominator;
  return denominator +
         approximate_exp2(fmaf(sinks[head], std::numbers::log2e_v<float>, -max_score));
}

// A warp's online softmax over 16 queries and kTiles * 64 output columns. Each lane holds queries
// lane / 4 and lane / 4 + 8.
template <int kTiles>
struct OnlineSoftmax {
  float numerators[kTiles][8][4] = {};
  float max_scores[2] = {kInitialMaxScore, kInitialMaxScore};
  float denominators[2] = {};  // per-lane partial sums until end_segment()

  template <class Body>
  DEVICE void for_each_numerator(int query, Body body) {
#pragma unroll
    for (int n = 0; n < 16 * kTiles; ++n) body(n / 16, n / 2 % 8, 2 * query + n % 2);
  }

  // Converts a page's scores to unnormalized probabilities, as fp16 mma fragments.
  DEVICE void add_scores(float (&scores)[8][4], const float (&softmax_scales)[2],
                         uint4 (&probabilities)[4]) {
    float factors[2];
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float softmax_scale = softmax_scales[query];
      float maxima[2] = {scores[0][2 * query], scores[0][2 * query + 1]}, sums[2] = {};
#pragma unroll
      for (int n = 2; n < 16; ++n)
        maxima[n % 2] = fmaxf(maxima[n % 2], scores[n / 2][2 * query + n % 2]);
      const float page_max_score = reduce_lanes<4>(fmaxf(maxima[0], maxima[1]),
                                                   [](float a, float b) { return fmaxf(a, b); });
      const float max_score = fmaxf(max_scores[query], page_max_score * softmax_scale);
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        float& score = scores[n / 2][2 * query + n % 2];
        score = approximate_exp2(fmaf(score, softmax_scale, -max_score));
        sums[n % 2] = n < 2 ? score : sums[n % 2] + score;
      }
      factors[query] = approximate_exp2(max_scores[query] - max_score);
      max_scores[query] = max_score;
      denominators[query] = fmaf(denominators[query], factors[query], sums[0] + sums[1]);
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float *low = scores[2 * n], *high = scores[2 * n + 1];
      probabilities[n] = {to_fp16_pair(low[0], low[1]), to_fp16_pair(low[2], low[3]),
                          to_fp16_pair(high[0], high[1]), to_fp16_pair(high[2], high[3])};
    }
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      for_each_numerator(query,
                         [&](int t, int n, int i) { numerators[t][n][i] *= factors[query]; });
    }
  }

  DEVICE void pin_numerators() {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) pin_registers(numerators[tile]);
  }

  DEVICE void end_segment() {
#pragma unroll
    for (float& denominator : denominators) denominator = reduce_lanes<4>(denominator, SumOp());
  }

  DEVICE void merge(const OnlineSoftmax& segment) {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const SegmentMerge merge(max_scores[query], segment.max_scores[query]);
      merge.add(denominators[query], segment.denominators[query]);
      for_each_numerator(query, [&](int t, int n, int i) {
        merge.add(numerators[t][n][i], segment.numerators[t][n][i]);
      });
    }
  }
};

}  // namespace tiercel::cuda
