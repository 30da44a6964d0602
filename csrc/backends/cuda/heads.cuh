// Loads query and key heads, applies their norm and RoPE.
#pragma once

#include "backends/cuda/block.cuh"

namespace tiercel::cuda {

// Returns whether each quad (four consecutive values) and its RoPE partner is an aligned vector.
DEVICE bool has_aligned_heads(const KvLayer& layer) {
  return (layer.head_size | layer.pairs) % 4 == 0;
}

// count_head_lanes() adjacent lanes hold one head. Each has one quad of every slice. The quads are
// zero past the head size.
template <int kWidth>
struct HeadQuads {
  static constexpr int kLanes = count_head_lanes(kWidth), kQuads = kWidth / (4 * kLanes);
  static_assert(4 * kLanes == get_block_columns(kWidth));

  static DEVICE int get_column(int quad) { return 4 * (quad * kLanes + get_lane_id() % kLanes); }
  DEVICE FloatVector<4>& operator[](int quad) { return quads[quad]; }

  FloatVector<4> quads[kQuads];
};

DEVICE void apply_butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high, low = sum;
}

// Returns this lane's result of a butterfly with the lane at `distance`.
DEVICE float apply_lane_butterfly(float x, int distance) {
  const float other = __shfl_xor_sync(kFullWarpMask, x, distance);
  return get_lane_id() & distance ? other - x : x + other;
}

// Applies the Hadamard transform to the quads of `lane_count` adjacent lanes. Applying it twice
// multiplies by the number of values. Every lane of the warp calls it.
DEVICE void rotate_slice(FloatVector<4>& x, int lane_count) {
  apply_butterfly(x[0], x[1]), apply_butterfly(x[2], x[3]);
  apply_butterfly(x[0], x[2]), apply_butterfly(x[1], x[3]);
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance == lane_count) break;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = apply_lane_butterfly(x[i], distance);
  }
}

template <int kWidth, bool kAligned>
class HeadLoader {
 public:
  using Head = HeadQuads<kWidth>;
  static constexpr int kLanes = Head::kLanes, kQuads = Head::kQuads;

  // The inputs for one head. The loads of several heads can be in flight before compute() is
  // called.
  struct Operands {
    FloatVector<4> values[kQuads], partner_values[kQuads], cosines[kQuads], sines[kQuads];
  };

  // Reads only constant data, so it may run before wait_for_previous_kernel().
  DEVICE HeadLoader(const KvLayer& layer, const Norm& norm) : layer_(layer), norm_(norm) {
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      norm_weights_[n] = norm.weight ? load_quad(norm.weight, n) : FloatVector<4>{{1, 1, 1, 1}};
      partner_norm_weights_[n] = norm.weight ? load_quad(norm.weight, n, true) : norm_weights_[n];
    }
  }

  DEVICE FloatVector<4> load_quad(const float* head, int quad, bool partner_values = false) const {
    const int column = Head::get_column(quad), pairs = layer_.pairs;
    const auto get_address = [&](int i) {
      return head + (!partner_values || i >= 2 * pairs ? i : i < pairs ? i + pairs : i - pairs);
    };
    FloatVector<4> x = {};
    if constexpr (kAligned) {
      if (column < layer_.head_size) x = access_as<const FloatVector<4>>(get_address(column));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (column + i < layer_.head_size) x[i] = *get_address(column + i);
      }
    }
    return x;
  }

  DEVICE Operands load(const float* head, int row) const {
    Operands x;
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      x.values[n] = load_quad(head, n), x.partner_values[n] = load_quad(head, n, true);
      x.cosines[n] = access_as<const FloatVector<4>>(layer_.cos_sin[row] + Head::get_column(n));
      x.sines[n] =
          access_as<const FloatVector<4>>(layer_.cos_sin[row] + kWidth + Head::get_column(n));
    }
    return x;
  }

  // Returns the inverse of a head's RMS. Every lane of the warp calls it.
  DEVICE float compute_inverse_rms(const FloatVector<4> (&x)[kQuads]) const {
    float sum = 0;
#pragma unroll
    for (int n = 0; n < 4 * kQuads; ++n) sum = fmaf(x[n / 4][n % 4], x[n / 4][n % 4], sum);
    return rsqrtf(reduce_lanes<kLanes>(sum, SumOp()) / float(layer_.head_size) + norm_.epsilon);
  }

  // Applies the norm, the RoPE and `factor`. Every lane of the warp calls it.
  DEVICE void compute(const Operands& x, float factor, FloatVector<4> (&out)[kQuads]) const {
    if (norm_.weight) factor *= compute_inverse_rms(x.values);
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        out[n][i] = fmaf(x.values[n][i] * norm_weights_[n][i], x.cosines[n][i],
                         x.partner_values[n][i] * partner_norm_weights_[n][i] * x.sines[n][i]) *
                    factor;
      }
    }
  }

 private:
  const KvLayer& layer_;
  const Norm& norm_;
  FloatVector<4> norm_weights_[kQuads], partner_norm_weights_[kQuads];
};

}  // namespace tiercel::cuda
