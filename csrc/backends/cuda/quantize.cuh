// The steps that the rotation kernels share: vector accesses, the row's reduction, and its output.
#pragma once

#include "backends/cuda/norm.cuh"

namespace tiercel::cuda {

// Copies kCount floats with accesses of up to 16 bytes.
template <int kCount>
DEVICE void load_floats(const float* from, float (&x)[kCount]) {
  constexpr int kPart = std::min(kCount, 4);
#pragma unroll
  for (int first = 0; first < kCount; first += kPart) {
    const FloatVector<kPart> part = access_as<const FloatVector<kPart>>(from + first);
#pragma unroll
    for (int i = 0; i < kPart; ++i) x[first + i] = part[i];
  }
}

template <int kCount>
DEVICE void store_floats(float* to, const float (&x)[kCount]) {
  constexpr int kPart = std::min(kCount, 4);
#pragma unroll
  for (int first = 0; first < kCount; first += kPart) {
    FloatVector<kPart> part;
#pragma unroll
    for (int i = 0; i < kPart; ++i) part[i] = x[first + i];
    access_as<FloatVector<kPart>>(to + first) = part;
  }
}

DEVICE void unpack_bf16_chunk(uint4 chunk, float (&x)[kRotationChunk]) {
  const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    x[2 * i] = unpack_low_bf16(pairs[i]), x[2 * i + 1] = unpack_high_bf16(pairs[i]);
  }
}

struct RowSummary {
  float square_sum = 0, shift = 0;
  float max_abs = 0;  // never NaN
};

// Reduces over the block and returns the same bits to every thread. Also acts as a barrier. The
// block must pass another barrier between two calls.
template <bool kHasShift>
DEVICE RowSummary reduce_summary(RowSummary thread_summary) {
  constexpr int kWarps = kRowThreads / kWarpSize;
  __shared__ float4 warp_summaries[kWarps];
  // Floats that are not negative have the order of their bits.
  const auto reduce_max = [](float x) {
    return __uint_as_float(__reduce_max_sync(kFullWarpMask, __float_as_uint(x)));
  };
  const float4 warp_summary = {reduce_lanes(thread_summary.square_sum, SumOp()),
                               reduce_max(thread_summary.max_abs),
                               kHasShift ? reduce_lanes(thread_summary.shift, SumOp()) : 0, 0};
  if (get_lane_id() == 0) warp_summaries[get_warp_id()] = warp_summary;
  __syncthreads();
  const int warp = get_lane_id() % kWarps;
  const float4 part = warp < int(blockDim.x) / kWarpSize ? warp_summaries[warp] : float4{};
  return {reduce_lanes<kWarps>(part.x, SumOp()),
          kHasShift ? reduce_lanes<kWarps>(part.z, SumOp()) : 0, reduce_max(part.y)};
}

// Quantizes a rotated row.
class RowQuantizer {
 public:
  // `factor` completes the rotation.
  DEVICE RowQuantizer(const RowSummary& summary, float factor)
      : square_sum_(summary.square_sum),
        factor_(factor),
        max_abs_(fmaxf(summary.max_abs * factor, 0x1p-40f)),
        multiplier_(127.0f / max_abs_) {}

  // Stores 1, 2, 4 or 8 values. `to` is aligned to their number.
  template <int kCount>
  DEVICE void store_values(uint8_t* to, const float (&values)[kCount]) const {
    float x[8] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = values[i] * factor_ * multiplier_;
    if constexpr (kCount == 8) access_as<uint2>(to) = {round_to_bytes(x), round_to_bytes(x + 4)};
    if constexpr (kCount == 4) access_as<uint32_t>(to) = round_to_bytes(x);
    if constexpr (kCount == 2) access_as<uint16_t>(to) = uint16_t(round_to_bytes(x));
    if constexpr (kCount == 1) *to = uint8_t(round_to_byte(x[0]));
  }

  // If `divides_by_rms`, the scale includes the division of the row's RMS norm.
  DEVICE float compute_scale(int width, const Norm& norm, bool divides_by_rms) const {
    // fmaxf ignores NaN, so the sum of squares propagates it to the scale.
    float row_factor = square_sum_ == square_sum_ ? 1 : NAN;
    if (divides_by_rms) row_factor = get_inverse_stddev(square_sum_, width, norm);
    return max_abs_ / 127.0f * row_factor;
  }

 private:
  const float square_sum_, factor_, max_abs_, multiplier_;
};

}  // namespace tiercel::cuda
