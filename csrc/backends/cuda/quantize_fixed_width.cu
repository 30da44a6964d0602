// quantize.cu's kernel, specialized for the widths of common models. It gives the same bits.
//
// A thread keeps its prescales and norm weights in registers, and loads them before it waits for
// the previous kernel. A block takes every gridDim.x-th row, and loads the next while it rotates
// one. A row makes three round trips through shared memory, and is quantized from registers.
#include <bit>

#include "backends/cuda/quantize.cuh"
#include "backends/cuda/rotation.cuh"

namespace tiercel::cuda {
namespace {

// Returns the shared memory index of a row's element. With this padding, no pass has a bank
// conflict. The indices of two offsets with disjoint bits add up to the index of their sum.
constexpr int get_padded_index(int index) { return index + (index >> 5 << 2) + (index >> 12 << 3); }

template <int kWidth, bool kBf16>
class FixedWidthRotator {
 public:
  static constexpr int kThreads = count_rotation_threads(kWidth);
  static constexpr int kChunkStride = kRotationChunk * kThreads;
  static constexpr int kChunkCount = ceil_div(kWidth, kChunkStride);  // of a thread
  // A wider row's norm weights would not fit in registers.
  static constexpr bool kSupportsNorm = !kBf16 && kChunkCount <= 2;
  // Two full blocks fit if a thread's constants and next row take at most 24 of its 64 registers.
  // Smaller blocks leave each thread at least 72.
  static constexpr int kResidentBlocks = kThreads < kRowThreads           ? 896 / kThreads
                                         : kChunkCount <= (kBf16 ? 2 : 1) ? 2
                                                                          : 1;

  // Reads only constant data, so it may run before wait_for_previous_kernel().
  DEVICE FixedWidthRotator(const PrepareInputArgs& args, float2* twiddles)
      : args_(args), twiddles_(twiddles) {
#pragma unroll
    for (int n = 0; n < kChunkCount; ++n) {
#pragma unroll
      for (float& weight : norm_weights_[n]) weight = 1;
      if (!has_chunk(n)) continue;
      load_floats(args.rotation.prescale + get_chunk_column(n), prescales_[n]);
      if (has_norm()) load_floats(args.norm.weight + get_chunk_column(n), norm_weights_[n]);
    }
    if (threadIdx.x < kSliceCount)
      twiddles[threadIdx.x] = access_as<const float2>(args.rotation.twiddles + 2 * threadIdx.x);
  }

  DEVICE void load_input(int row) {
#pragma unroll
    for (int n = 0; n < kChunkCount; ++n) {
      if (!has_chunk(n)) continue;
      if constexpr (kBf16) {
        input_[n] = access_as<const uint4>(args_.in[row] + get_chunk_column(n) / 2);
      } else {
        load_floats(args_.in[row] + get_chunk_column(n), input_[n]);
      }
    }
  }

  // Scales and transforms each loaded chunk, and stores it in shared memory. Returns this thread's
  // sum of squares.
  DEVICE float transform_chunks() const {
    float square_sum = 0;
#pragma unroll
    for (int n = 0; n < kChunkCount; ++n) {
      if (!has_chunk(n)) continue;
      float x[kRotationChunk];
      if constexpr (kBf16) unpack_bf16_chunk(input_[n], x);
#pragma unroll
      for (int i = 0; i < kRotationChunk; ++i) {
        if constexpr (!kBf16) x[i] = input_[n][i];
        square_sum = fmaf(x[i], x[i], square_sum);
        if constexpr (kSupportsNorm) x[i] *= norm_weights_[n][i];
        x[i] *= prescales_[n][i];
      }
      apply_hadamard(x);
      store_floats(get_element(get_chunk_column(0)) + get_padded_index(n * kChunkStride), x);
    }
    return square_sum;
  }

  // Completes the rotation of the row in shared memory, and writes it as output row `row`.
  DEVICE void complete_row(int row, float square_sum) const {
    __syncwarp();
    transform_within_warp();
    __syncthreads();
    transform_across_warps();
    __syncthreads();

    // The last pass mixes kLastRadix equal parts of the row, and its results stay in registers.
    constexpr int kDistance = kWidth / kLastRadix, kColumns = count_pass_columns(kLastRadix);
    const int column = kColumns * threadIdx.x;
    const bool is_active = kColumns * kThreads == kDistance || column < kDistance;
    float x[kLastRadix][kColumns];
    RowSummary summary{square_sum};
    if (is_active) {
      load_set<kDistance>(column, x);
      if constexpr (kSliceCount == 1) {
        transform_columns(x, [](auto& values) { apply_hadamard(values); });
      } else {
        transform_columns(x, [&](auto& values) { apply_hartley(values); });
      }
#pragma unroll
      for (int n = 0; n < kLastRadix * kColumns; ++n)
        summary.max_abs = fmaxf(summary.max_abs, fabsf(x[n / kColumns][n % kColumns]));
    }
    const RowQuantizer quantizer(reduce_summary<false>(summary),
                                 kSliceCount == 1 ? twiddles_[0].x : 1);
    if (!is_active) return;
#pragma unroll
    for (int i = 0; i < kLastRadix; ++i)
      quantizer.store_values(args_.quantized.get_address(row, column, i * kDistance), x[i]);
    if (threadIdx.x == 0)
      args_.quantized.scales[row] = quantizer.compute_scale(kWidth, args_.norm, has_norm());
  }

 private:
  static constexpr int kSliceCount = count_rotation_slices(kWidth);
  static constexpr int kWarpColumns = kRotationChunk * kWarpSize;
  static constexpr int kWarpRadix = kRotationChunk * int(std::bit_ceil(unsigned(kChunkCount)));
  static constexpr int kLastRadix = kSliceCount == 1 ? 8 : kSliceCount;

  // Returns the adjacent columns that a thread takes in a pass, so that the block covers the row.
  static constexpr int count_pass_columns(int radix) {
    return int(std::bit_ceil(unsigned(ceil_div(kWidth / radix, kThreads))));
  }

  static DEVICE int get_chunk_column(int n) {
    return n * kChunkStride + kRotationChunk * int(threadIdx.x);
  }
  static DEVICE bool has_chunk(int n) {
    return (n + 1) * kChunkStride <= kWidth || get_chunk_column(n) < kWidth;
  }
  static DEVICE float* get_element(int index) {
    return get_dynamic_shared<float>() + get_padded_index(index);
  }
  DEVICE bool has_norm() const { return kSupportsNorm && args_.norm.weight; }

  // A set is the kRadix groups of kColumns adjacent elements at `first` + i * kDistance.
  template <int kDistance, int kRadix, int kColumns>
  static DEVICE void load_set(int first, float (&x)[kRadix][kColumns]) {
#pragma unroll
    for (int i = 0; i < kRadix; ++i)
      load_floats(get_element(first) + get_padded_index(i * kDistance), x[i]);
  }

  template <int kRadix, int kColumns, class Transform>
  static DEVICE void transform_columns(float (&x)[kRadix][kColumns], Transform transform) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      float values[kRadix];
#pragma unroll
      for (int i = 0; i < kRadix; ++i) values[i] = x[i][column];
      transform(values);
#pragma unroll
      for (int i = 0; i < kRadix; ++i) x[i][column] = values[i];
    }
  }

  // Applies a Hadamard transform to a set, in shared memory.
  template <int kDistance, int kRadix, int kColumns>
  static DEVICE void transform_set(int first) {
    float x[kRadix][kColumns];
    load_set<kDistance>(first, x);
    transform_columns(x, [](auto& values) { apply_hadamard(values); });
#pragma unroll
    for (int i = 0; i < kRadix; ++i)
      store_floats(get_element(first) + get_padded_index(i * kDistance), x[i]);
  }

  // Each lane takes one set from the chunks that its own warp stored.
  static DEVICE void transform_within_warp() {
    constexpr int kChunkLanes = kWarpColumns / kWarpRadix;
    const unsigned item = threadIdx.x % kChunkLanes, chunk = threadIdx.x % kWarpSize / kChunkLanes;
    const int first = chunk * kChunkStride + threadIdx.x / kWarpSize * kWarpColumns +
                      item / kRotationChunk * kRotationChunk * kWarpRadix + item % kRotationChunk;
    if (kWarpRadix * kThreads == kWidth || first < kWidth)
      transform_set<kRotationChunk, kWarpRadix, 1>(first);
  }

  static DEVICE void transform_across_warps() {
    constexpr int kDistance = kRotationChunk * kWarpRadix;
    constexpr int kRadix = kWidth / kLastRadix / kDistance, kColumns = count_pass_columns(kRadix);
    static_assert(kRadix > 1 && kWidth % kWarpColumns == 0);
    const int item = kColumns * threadIdx.x;
    if (kRadix * kColumns * kThreads == kWidth || item < kWidth / kRadix) {
      transform_set<kDistance, kRadix, kColumns>((item & -kDistance) * kRadix +
                                                 (item & (kDistance - 1)));
    }
  }

  // RowRotator::mix_slices() for one column.
  DEVICE void apply_hartley(float (&x)[kSliceCount]) const {
    constexpr int kHalf = kSliceCount / 2;
    float sums[kHalf + 1], differences[kHalf + 1];
#pragma unroll
    for (int slice = 1; slice <= kHalf; ++slice) {
      sums[slice] = x[slice] + x[kSliceCount - slice];
      differences[slice] = x[slice] - x[kSliceCount - slice];
    }
    const float first = x[0] * twiddles_[0].x;
#pragma unroll
    for (int frequency = 0; frequency <= kHalf; ++frequency) {
      float even = first, odd = 0;
#pragma unroll
      for (int slice = 1; slice <= kHalf; ++slice) {
        const float2 twiddle = twiddles_[frequency * slice % kSliceCount];
        even += sums[slice] * twiddle.x, odd += differences[slice] * twiddle.y;
      }
      x[frequency] = even + odd;
      if (frequency > 0) x[kSliceCount - frequency] = even - odd;
    }
  }

  const PrepareInputArgs& args_;
  const float2* const twiddles_;  // in shared memory
  float prescales_[kChunkCount][kRotationChunk], norm_weights_[kChunkCount][kRotationChunk];
  std::conditional_t<kBf16, uint4, float[kRotationChunk]> input_[kChunkCount];
};

template <int kWidth, bool kBf16, class Rotator = FixedWidthRotator<kWidth, kBf16>>
KERNEL(Rotator::kThreads, Rotator::kResidentBlocks)
rotate_fixed_width(ARGUMENTS(PrepareInputArgs) args) {
  __shared__ float2 twiddles[count_rotation_slices(kWidth)];
  assume_true(threadIdx.x < Rotator::kThreads);  // simplifies the indices
  release_next_kernel();
  Rotator rotator(args, twiddles);
  wait_for_previous_kernel();
  rotator.load_input(blockIdx.x);
#pragma unroll 1
  for (int row = blockIdx.x; row < args.in.count; row += gridDim.x) {
    const float square_sum = rotator.transform_chunks();
    if (row + int(gridDim.x) < args.in.count) rotator.load_input(row + gridDim.x);
    rotator.complete_row(row, square_sum);
  }
}

template <int kWidth, bool kBf16>
FixedWidthRotation describe_kernel(const PrepareInputArgs& args) {
  using Rotator = FixedWidthRotator<kWidth, kBf16>;
  if (args.norm.weight && !Rotator::kSupportsNorm) return {};
  return {make_kernel(rotate_fixed_width<kWidth, kBf16>), Rotator::kResidentBlocks,
          get_padded_index(kWidth) * sizeof(float)};
}

template <int kWidth, int... kOtherWidths>
FixedWidthRotation select_width(const PrepareInputArgs& args) {
  if (args.columns == kWidth) {
    return args.in.is_bf16() ? describe_kernel<kWidth, true>(args)
                             : describe_kernel<kWidth, false>(args);
  }
  if constexpr (sizeof...(kOtherWidths) > 0) return select_width<kOtherWidths...>(args);
  return {};
}

}  // namespace

FixedWidthRotation find_fixed_width_rotation(const PrepareInputArgs& args) {
  if (needs_general_rotation(args)) return {};
  return select_width<1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 8192, 12288, 14336>(
      args);
}

}  // namespace tiercel::cuda
