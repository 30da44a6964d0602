// Applies the transform of cpu::Rotation to one row in shared memory. The operations and their
// order match the CPU backend, so the result is bit-identical.
#pragma once

#include "backends/cuda/block.cuh"

namespace tiercel::cuda {

template <int kCount>
DEVICE void apply_hadamard(float (&x)[kCount]) {
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const float low = x[i], high = x[i | distance];
      x[i] = low + high, x[i | distance] = low - high;
    }
  }
}

// Needs get_rotation_shared_bytes() of dynamic shared memory. Every thread of the block must make
// each call.
class RowRotator {
 public:
  // Reads only constant data, so it may run before wait_for_previous_kernel().
  DEVICE RowRotator(int width, const Rotation& rotation)
      : row_(get_dynamic_shared<float>()),
        twiddles_(row_ + get_skewed_index(width)),
        width_(width),
        slice_size_(width & -width),
        slice_count_(width / slice_size_) {
    for (int i = threadIdx.x; i < 2 * slice_count_; i += blockDim.x) {
      twiddles_[i] = rotation.twiddles[i];
    }
  }

  // Each aligned group of eight elements is contiguous.
  DEVICE float& operator[](int index) const { return row_[get_skewed_index(index)]; }

  // Returns the factor that the caller must apply to each element after complete_transform().
  DEVICE float get_factor() const { return slice_count_ == 1 ? twiddles_[0] : 1; }

  // Applies a Hadamard transform to each set of kRadix elements that are `distance` apart. A set
  // must lie within one block of 128 elements, or `distance` must be a multiple of 128. Returns the
  // largest magnitude that this thread wrote.
  template <int kRadix>
  DEVICE float transform_across(int distance) const {
    __syncthreads();
    const int stride = get_skewed_index(distance);
    float max_abs = 0;
#pragma unroll 1
    for (int item = threadIdx.x; item < width_ / kRadix; item += blockDim.x) {
      float* const first = &(*this)[(item & -distance) * kRadix + (item & (distance - 1))];
      float x[kRadix];
#pragma unroll
      for (int i = 0; i < kRadix; ++i) x[i] = first[i * stride];
      apply_hadamard(x);
#pragma unroll
      for (int i = 0; i < kRadix; ++i)
        first[i * stride] = x[i], max_abs = fmaxf(max_abs, fabsf(x[i]));
    }
    return max_abs;
  }

  // Completes the rotation of a row whose 8-element chunks are already transformed. Returns the
  // largest magnitude that this thread wrote. The block must synchronize before it reads the row.
  DEVICE float complete_transform() const {
    float max_abs = 0;
#pragma unroll 1
    for (int distance = 8; distance < slice_size_;) {
      const int remaining = slice_size_ / distance;
      const int radix = distance == 128 && remaining == 32 ? 32
                        : remaining == 64 && distance > 8  ? 8
                                                           : min(remaining, 16);
      max_abs = radix == 16   ? transform_across<16>(distance)
                : radix == 32 ? transform_across<32>(128)
                : radix == 8  ? transform_across<8>(distance)
                : radix == 4  ? transform_across<4>(distance)
                              : transform_across<2>(distance);
      distance *= radix;
    }
    return slice_count_ == 1 ? max_abs : mix_slices();
  }

 private:
  // The Hartley transform across the slices, in place. A thread has two columns of kFrequencies
  // frequencies k, and of their mirrors slice_count - k.
  DEVICE float mix_slices() const {
    constexpr int kFrequencies = 4;
    const int half = slice_count_ / 2, threads_per_pair = half / kFrequencies + 1;
    const int pairs_per_round = int(blockDim.x) / threads_per_pair;
    const int first_frequency = int(threadIdx.x) / pairs_per_round * kFrequencies;
    float max_abs = 0;
    __syncthreads();
#pragma unroll 1
    for (int base = 0; base < slice_size_; base += 2 * pairs_per_round) {
      const int column = base + 2 * (int(threadIdx.x) % pairs_per_round);
      const bool active = column < slice_size_ && first_frequency <= half;
      const auto get_pair = [&](int slice) -> float2& {
        return access_as<float2>(&(*this)[slice * slice_size_ + column]);
      };
      float2 even[kFrequencies] = {}, odd[kFrequencies] = {};
      if (active) {
        int phases[kFrequencies] = {};
        const float2 first = get_pair(0);
#pragma unroll
        for (float2& sum : even) sum = {first.x * twiddles_[0], first.y * twiddles_[0]};
#pragma unroll 1
        for (int slice = 1; slice <= half; ++slice) {
          const float2 a = get_pair(slice), b = get_pair(slice_count_ - slice);
#pragma unroll
          for (int k = 0; k < kFrequencies; ++k) {
            phases[k] += min(first_frequency + k, half);
            if (phases[k] >= slice_count_) phases[k] -= slice_count_;
            const float2 twiddle = access_as<const float2>(twiddles_ + 2 * phases[k]);
            even[k].x += (a.x + b.x) * twiddle.x, even[k].y += (a.y + b.y) * twiddle.x;
            odd[k].x += (a.x - b.x) * twiddle.y, odd[k].y += (a.y - b.y) * twiddle.y;
          }
        }
      }
      if (threads_per_pair > 1) __syncthreads();
      const auto store_pair = [&](int slice, float2 pair) {
        get_pair(slice) = pair;
        max_abs = fmaxf(max_abs, fmaxf(fabsf(pair.x), fabsf(pair.y)));
      };
#pragma unroll
      for (int k = 0; k < kFrequencies; ++k) {
        const int frequency = first_frequency + k;
        if (!active || frequency > half) break;
        store_pair(frequency, {even[k].x + odd[k].x, even[k].y + odd[k].y});
        if (frequency == 0) continue;
        store_pair(slice_count_ - frequency, {even[k].x - odd[k].x, even[k].y - odd[k].y});
      }
    }
    return max_abs;
  }

  float* const row_;
  float* const twiddles_;
  const int width_, slice_size_, slice_count_;
};

}  // namespace tiercel::cuda
