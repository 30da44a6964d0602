// Warp and block collectives, and vector accesses. Every thread must take part in a collective.
#pragma once

#include "backends/cuda/ptx.cuh"

namespace tiercel::cuda {

constexpr unsigned kFullWarpMask = 0xffffffff;

struct SumOp {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct MaxOp {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

DEVICE int get_lane_id() { return int(threadIdx.x) % kWarpSize; }
DEVICE int get_warp_id() { return int(threadIdx.x) / kWarpSize; }

// For a kernel that has nothing to prefetch before it reads its inputs.
DEVICE void synchronize_with_previous_kernel() {
  release_next_kernel();
  wait_for_previous_kernel();
}

// Returns get_warp_id() in a form that the compiler knows to be warp-uniform. Every lane must call
// it.
DEVICE int get_uniform_warp() { return __shfl_sync(kFullWarpMask, get_warp_id(), 0); }

// Reduces each group of kLanes consecutive lanes.
template <int kLanes = kWarpSize, class T, class Combine>
DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kFullWarpMask, value, distance));
  }
  return value;
}

// Reduces over the block and returns the same bits to every thread. Also acts as a barrier.
template <class T, class Combine>
DEVICE T reduce_block(T value, Combine combine) {
  __shared__ T warp_results[kWarpSize];
  value = reduce_lanes(value, combine);
  if (get_lane_id() == 0) warp_results[get_warp_id()] = value;
  __syncthreads();
  value = warp_results[0];
  for (int warp = 1; warp < int(blockDim.x) / kWarpSize; ++warp)
    value = combine(value, warp_results[warp]);
  __syncthreads();
  return value;
}

template <class Vector, class T>
DEVICE Vector& access_as(T* address) {
  return *(Vector*)address;
}

DEVICE float unpack_low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float unpack_high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }

// Consecutive values of a row, which one instruction loads or stores.
template <int kCount>
struct alignas(4 * kCount) FloatVector {
  float values[kCount];

  DEVICE float& operator[](int index) { return values[index]; }
  DEVICE float operator[](int index) const { return values[index]; }
};

// Stores 1, 2 or 4 values in the type of `out`. `column` is a multiple of their number.
template <int kCount>
DEVICE void store_values(const MatrixView& out, int row, int column, FloatVector<kCount> x) {
  uint16_t* const halves = reinterpret_cast<uint16_t*>(out[row]) + column;
  if (!out.is_bf16()) {
    access_as<FloatVector<kCount>>(out[row] + column) = x;
  } else if constexpr (kCount == 4) {
    access_as<uint2>(halves) = {to_bf16_pair(x[0], x[1]), to_bf16_pair(x[2], x[3])};
  } else if constexpr (kCount == 2) {
    access_as<uint32_t>(halves) = to_bf16_pair(x[0], x[1]);
  } else {
    *halves = uint16_t(to_bf16_pair(x[0], 0));
  }
}

DEVICE float load_value(const MatrixView& in, int row, int column) {
  return in.is_bf16() ? unpack_low_bf16(reinterpret_cast<const uint16_t*>(in[row])[column])
                      : in[row][column];
}

// Rounds a value in [-127, 127] to int8, with ties to even, and returns it in the lowest byte.
// Adding 1.5 * 2^23 leaves the integer in the low bits of the mantissa.
DEVICE uint32_t round_to_byte(float x) { return __float_as_uint(x + 0x1.8p23f); }

// Rounds and packs four values.
DEVICE uint32_t round_to_bytes(const float* x) {
  const auto round = [&](int i) { return round_to_byte(x[i]); };
  return __byte_perm(__byte_perm(round(0), round(1), 0x40), __byte_perm(round(2), round(3), 0x40),
                     0x5410);
}

// A position in a ring of shared memory stages, with the parity of its barriers' phase.
struct StageCursor {
  int stage = 0, parity = 0;

  DEVICE void advance(int stage_count) {
    if (++stage == stage_count) stage = 0, parity ^= 1;
  }
};

// Returns `token`, or the previous step's sampled token if `token` is pending. If sampling failed,
// returns 0; the host discards that row's output.
DEVICE int32_t resolve_token(int32_t token, const int32_t* sampled_tokens) {
  return token >= 0 ? token : max(0, sampled_tokens[get_pending_row(token)]);
}

}  // namespace tiercel::cuda
