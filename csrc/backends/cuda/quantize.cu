// Prepares the input of a q8 or q4 matmul with one fused kernel: norm, rotation and quantization.
#include "backends/cuda/grouped.cuh"
#include "backends/cuda/quantize.cuh"
#include "backends/cuda/rotation.cuh"

namespace tiercel::cuda {
namespace {

constexpr int kChunk = kRotationChunk;

// Multiplies the row by the norm weight and the prescale, transforms each chunk, and stores it in
// `rotator`. The loads of kBatch chunks are issued before any is used. If kGeneral is false, the
// row has no padding, the layer has no common component, and any norm is an RMS norm whose division
// is left to the caller.
template <bool kGeneral, bool kBf16, bool kNorm>
DEVICE RowSummary load_row(const PrepareInputArgs& args, float* row, const RowRotator& rotator,
                           RowStatistics statistics) {
  constexpr int kBatch = kBf16 ? 2 : 1;
  const int width = pad_width(args.columns), stride = kChunk * blockDim.x;
  const Norm& norm = args.norm;

  RowSummary summary;
#pragma unroll 1
  for (int first = kChunk * threadIdx.x; first < width; first += kBatch * stride) {
    float values[kBatch][kChunk], norm_weights[kBatch][kChunk], prescales[kBatch][kChunk];
    uint4 bf16_values[kBatch];
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const int column = min(first + n * stride, width - kChunk);
      if constexpr (kBf16) bf16_values[n] = access_as<const uint4>(row + column / 2);
      if constexpr (!kBf16) load_floats(row + column, values[n]);
      if constexpr (kNorm) load_floats(norm.weight + column, norm_weights[n]);
      load_floats(args.rotation.prescale + column, prescales[n]);
    }
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const int column = first + n * stride;
      if (column >= width) break;
      if constexpr (kBf16) unpack_bf16_chunk(bf16_values[n], values[n]);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        float& x = values[n][i];
        summary.square_sum =
            fmaf(x, kGeneral && column + i >= args.columns ? 0 : x, summary.square_sum);
        if constexpr (kNorm && kGeneral) x = (x - statistics.mean) * statistics.inverse_stddev;
        if constexpr (kNorm) x *= norm_weights[n][i];
        if constexpr (kGeneral) {
          if (kNorm && norm.bias) x += norm.bias[column + i];
          if (column + i >= args.columns) x = 0;
          if (args.common) summary.shift = fmaf(x, args.common[column + i], summary.shift);
        }
      }
      if (kGeneral && kNorm && norm.in_place) store_floats(row + column, values[n]);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[n][i] *= prescales[n][i];
      apply_hadamard(values[n]);
      store_floats(&rotator[column], values[n]);
    }
  }
  return summary;
}

// for_each_output(store) must call store(rows, row) for each row that gets the result.
template <bool kGeneral, class ForEachOutput>
DEVICE void rotate_row(const PrepareInputArgs& args, int input_row, ForEachOutput for_each_output) {
  release_next_kernel();
  float* const in = args.in[input_row];
  const int width = pad_width(args.columns);
  const Norm& norm = args.norm;
  const RowRotator rotator(width, args.rotation);
  if (blockIdx.x == 0 && get_warp_id() == 0) {  // Weight loads have evicted these from L2.
    for (const float* vector : {args.rotation.prescale, norm.weight, args.common}) {
      if (vector) prefetch_to_l2(reinterpret_cast<const uint8_t*>(vector), width * sizeof(float));
    }
  }
  wait_for_previous_kernel();

  RowSummary summary;
  if (args.in.is_bf16()) {
    summary = load_row<kGeneral, true, false>(args, in, rotator, {});
  } else if (norm.weight) {
    summary = load_row<kGeneral, false, true>(
        args, in, rotator,
        kGeneral ? compute_row_statistics(in, args.columns, norm) : RowStatistics{});
  } else {
    summary = load_row<kGeneral, false, false>(args, in, rotator, {});
  }
  summary.max_abs = rotator.complete_transform();
  summary = reduce_summary<kGeneral>(summary);
  if (kGeneral && args.common && threadIdx.x == 0) args.shifts[input_row] = summary.shift;
  const RowQuantizer quantizer(summary, rotator.get_factor());
#pragma unroll 2
  for (int column = kChunk * threadIdx.x; column < width; column += kChunk * blockDim.x) {
    float x[kChunk];
    load_floats(&rotator[column], x);
    for_each_output([&](const QuantizedRows& rows, int row) {
      quantizer.store_values(rows.get_address(row, column, 0), x);
    });
  }
  if (threadIdx.x != 0) return;
  const float scale = quantizer.compute_scale(width, norm, norm.weight && !kGeneral);
  for_each_output([&](const QuantizedRows& rows, int row) { rows.scales[row] = scale; });
}

template <bool kGeneral>
KERNEL(kRowThreads, kGeneral ? 1 : 2)
rotate_rows(ARGUMENTS(PrepareInputArgs) args) {
  rotate_row<kGeneral>(args, blockIdx.x, [&](auto store) { store(args.quantized, blockIdx.x); });
}

template <bool kGeneral>
KERNEL(kRowThreads, 1)
rotate_assignments(ARGUMENTS(Grouped<PrepareInputArgs>) grouped) {
  prepare_assignment(grouped, [](const PrepareInputArgs& args, int input_row, int row) {
    rotate_row<kGeneral>(args, input_row, [&](auto store) { store(args.quantized, row); });
  });
}

// The experts share one prescale, so a token is rotated once and stored for each assignment.
template <bool kGeneral>
KERNEL(kRowThreads, 1)
rotate_routed_tokens(ARGUMENTS(Grouped<PrepareInputArgs>) grouped) {
  synchronize_with_previous_kernel();
  const Routing& routing = grouped.groups.routing;
  if (blockIdx.x >= routing.tokens->count) return;
  const Assignment* const selected = routing.assignments + blockIdx.x * routing.experts_per_token;
  if (int(threadIdx.x) < routing.experts_per_token) prefetch_to_l1(selected + threadIdx.x);
  rotate_row<kGeneral>(grouped.args, blockIdx.x, [&](auto store) {
#pragma unroll 1
    for (int rank = 0; rank < routing.experts_per_token; ++rank) {
      const int row = selected[rank].row, chunk_first_row = selected[rank].chunk_first_row;
      store(slice_rows(grouped.args.quantized, chunk_first_row, 0), row - chunk_first_row);
    }
  });
}

}  // namespace

Kernel<PrepareInputArgs> get_rotate_kernel(const PrepareInputArgs& args) {
  return needs_general_rotation(args) ? make_kernel(rotate_rows<true>)
                                      : make_kernel(rotate_rows<false>);
}

Kernel<Grouped<PrepareInputArgs>> get_grouped_rotate_kernel(const PrepareInputArgs& args) {
  return needs_general_rotation(args) ? make_kernel(rotate_assignments<true>)
                                      : make_kernel(rotate_assignments<false>);
}

Kernel<Grouped<PrepareInputArgs>> get_routed_token_rotate_kernel(const PrepareInputArgs& args) {
  return needs_general_rotation(args) ? make_kernel(rotate_routed_tokens<true>)
                                      : make_kernel(rotate_routed_tokens<false>);
}

}  // namespace tiercel::cuda
