// Row-wise kernels, which use one block per token.
#include "backends/cuda/epilogue.cuh"
#include "backends/cuda/fragments.cuh"
#include "backends/cuda/grouped.cuh"
#include "backends/cuda/norm.cuh"
#include "backends/cuda/rotation.cuh"

namespace tiercel::cuda {
namespace {

// A normalized row, zero-padded past `columns`. It is float32 if it has a norm. The norm may be in
// place, so each column must be computed once, by one thread.
class NormalizedRow {
 public:
  DEVICE NormalizedRow(const MatrixView& rows, int row, int columns, const Norm& norm)
      : row_(rows.slice(row, 1)), columns_(columns), norm_(norm) {
    if (norm.weight) statistics_ = compute_row_statistics(rows[row], columns, norm);
  }

  DEVICE float compute_value(int i) const {
    if (i >= columns_) return 0;
    if (!norm_.weight) return load_value(row_, 0, i);
    const float x =
        (row_.data[i] - statistics_.mean) * statistics_.inverse_stddev * norm_.weight[i] +
        (norm_.bias ? norm_.bias[i] : 0);
    if (norm_.in_place) row_.data[i] = x;
    return x;
  }

 private:
  const MatrixView row_;
  const int columns_;
  const Norm norm_;
  RowStatistics statistics_;
};

DEVICE void convert_row(const PrepareInputArgs& args, int input_row, int row) {
  const int width = pad_width(args.columns);
  const NormalizedRow in(args.in, input_row, args.columns, args.norm);
  float shift = 0;
  // The compiler cannot move a load above an earlier store, so the loads are batched.
  constexpr int kBatch = 4;
  for (int first = threadIdx.x; first < width; first += kBatch * kRowThreads) {
    float values[kBatch];
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const int i = first + n * kRowThreads;
      values[n] =
          in.compute_value(args.column_order && i < args.columns ? args.column_order[i] : i);
    }
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const int i = first + n * kRowThreads;
      if (i >= width) break;
      if (args.common) shift += values[n] * args.common[i];
      args.out[size_t(row) * width + i] = uint16_t(to_bf16_pair(values[n], 0));
    }
  }
  if (args.common) shift = reduce_block(shift, SumOp());
  if (args.common && threadIdx.x == 0) args.shifts[row] = shift;
}

KERNEL(kRowThreads, 1) convert_rows(ARGUMENTS(PrepareInputArgs) args) {
  synchronize_with_previous_kernel();
  convert_row(args, blockIdx.x, blockIdx.x);
}

KERNEL(kRowThreads, 1) convert_assignments(ARGUMENTS(Grouped<PrepareInputArgs>) grouped) {
  prepare_assignment(grouped, [](const PrepareInputArgs& args, int input_row, int row) {
    convert_row(args, input_row, row);
  });
}

KERNEL(kRowThreads, 1) normalize_rows(ARGUMENTS(NormalizeArgs) args) {
  synchronize_with_previous_kernel();
  const NormalizedRow in(args.in, blockIdx.x, args.columns, args.norm);
  float* out = args.out[blockIdx.x];
  for (int i = threadIdx.x; i < args.columns; i += kRowThreads) {
    out[i] = in.compute_value(i) + (args.accumulate ? out[i] : 0);
  }
}

KERNEL(kRowThreads, 1) transform_rows(ARGUMENTS(TransformArgs) args) {
  synchronize_with_previous_kernel();
  const int row = blockIdx.x, column = blockIdx.y * kRowThreads + threadIdx.x;
  if (column >= args.columns) return;
  using enum RowTransform::Kind;
  float x = args.kind == kClear ? 0 : load_value(args.rows, row, column);
  if (args.kind == kScale) x *= *args.scalar;
  if (args.kind == kSoftcap) x = args.softcap * tanhf(x / args.softcap);
  if (args.kind == kAdd) x += args.factors[row][column];
  if (args.kind == kClamp) {  // The comparisons propagate NaN.
    const float lower = args.factors[0][column], upper = args.factors[1][column];
    x = x < lower ? lower : x > upper ? upper : x;
  }
  if (args.kind == kGeGlu) {
    constexpr int kHalfTile = kWeightTileRows / 2;
    const float* gate =
        args.factors[row] + column / kHalfTile * kWeightTileRows + column % kHalfTile;
    x = apply_gate(Epilogue::kGeGlu, gate[0], gate[kHalfTile]);
  }
  if (args.kind == kMultiply || args.kind == kSigmoidGate) {
    const float factor = args.factors[row][column * args.factor_stride];
    x = args.kind == kMultiply ? x * factor : x / (1 + expf(-factor));
  }
  store_values<1>(args.rows, row, column, {x});
}

template <WeightFormat kFormat>
DEVICE float get_weight(const WeightMatrix& matrix, int row, int column) {
  WeightFragment<kFormat> fragment;
  fragment.load(matrix, row / kWeightTileRows * 4 + row % 32 / 8, column / kStepColumns,
                row % 8 * 4 + column / 8 % 4);
  decltype(fragment.get_eight_values(0, 0, 0)) v = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {  // Constant indices keep the fragment in registers.
    if (i == row / 32 % 2 * 2 + column / 32 % 2) {
      v = fragment.get_eight_values(i / 2, i % 2, get_offset_scale<kFormat>(matrix, row));
    }
  }
  const float row_scale = get_row_scale<kFormat>(matrix, row);
  if constexpr (is_rotated(kFormat)) {
    return float(int8_t((column & 4 ? v.y : v.x) >> column % 4 * 8)) * row_scale;
  } else {
    const uint32_t pair = column & 4 ? (column & 2 ? v.w : v.z) : (column & 2 ? v.y : v.x);
    return (column & 1 ? unpack_high_bf16(pair) : unpack_low_bf16(pair)) * row_scale;
  }
}

DEVICE float get_q8_weight(const WeightMatrix& matrix, int row, int column) {
  const size_t offset =
      get_tile_offset(matrix, row / kWeightTileRows, column / kLineBytes) +
      get_swizzled_offset(get_row_line(row % kWeightTileRows), column % kLineBytes);
  return float(int8_t(matrix.values[offset])) * matrix.scales[row];
}

DEVICE float get_table_value(const EmbedArgs& args, int row, int column) {
  const EmbeddingTable& table = args.table;
  if (table.is_packed()) {
    const WeightMatrix& matrix = args.matrix;
    using enum WeightFormat;
    switch (matrix.format) {
      case kQ8:
        return get_q8_weight(matrix, row, column);
      case kQ4:
        return get_weight<kQ4>(matrix, row, column);
      case kQ4Unrotated:
        return get_weight<kQ4Unrotated>(matrix, row, column);
      case kFp4:
        return get_weight<kFp4>(matrix, row, column);
      case kBf16:
        return get_weight<kBf16>(matrix, row, column);
    }
  }
  if (column >= table.columns) return 0;
  const size_t index = size_t(row) * table.columns + column;
  if (table.type == DType::kFloat32) return static_cast<const float*>(table.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(table.data)[index];
  return table.type == DType::kFloat16 ? from_fp16(bits) : unpack_low_bf16(bits);
}

KERNEL(kRowThreads, 1) embed_tokens(ARGUMENTS(EmbedArgs) args) {
  synchronize_with_previous_kernel();
  const EmbeddingTable& table = args.table;
  const int width = pad_width(table.columns);
  const int row = blockIdx.x < args.rows->count
                      ? resolve_token(args.rows->items[blockIdx.x], args.sampled_tokens)
                      : 0;
  float* out = args.out[blockIdx.x];
  const auto store_value = [&](int i, float value) {
    if (table.packed.common) value += table.packed.common[i];
    out[i] = value * table.factor + (args.accumulate ? out[i] : 0);
  };
  const bool rotated = table.is_packed() && is_rotated(args.matrix.format);
  if (!rotated) {
#pragma unroll 4
    for (int i = threadIdx.x; i < width; i += kRowThreads)
      store_value(i, get_table_value(args, row, i));
    return;
  }
  const RowRotator rotator(width, args.rotation);  // The rotation is its own inverse.
  for (int i = threadIdx.x; i < width; i += kRowThreads) rotator[i] = get_table_value(args, row, i);
  rotator.transform_across<8>(1);
  rotator.complete_transform();
  __syncthreads();
  for (int i = threadIdx.x; i < width; i += kRowThreads) {
    store_value(i, rotator[i] * rotator.get_factor() * args.rotation.prescale[i]);
  }
}

KERNEL(kRowThreads, 1) gather_rows(ARGUMENTS(GatherArgs) args) {
  synchronize_with_previous_kernel();
  const int row = blockIdx.x;
  RowRange range{row, 1};
  if (args.ranges) range = row < args.ranges->count ? args.ranges->items[row] : RowRange{};
  for (int i = threadIdx.x; i < args.columns; i += kRowThreads) {
    float sum =
        range.count ? args.in[range.first][i] : 0;  // One row keeps its bits, so it may be bf16.
#pragma unroll 8
    for (int n = 1; n < range.count; ++n) sum += args.in[range.first + n][i];
    args.out[row][i] = sum;
  }
}

}  // namespace

Kernel<PrepareInputArgs> get_convert_kernel() { return make_kernel(convert_rows); }
Kernel<Grouped<PrepareInputArgs>> get_grouped_convert_kernel() {
  return make_kernel(convert_assignments);
}
Kernel<NormalizeArgs> get_normalize_kernel() { return make_kernel(normalize_rows); }
Kernel<TransformArgs> get_transform_kernel() { return make_kernel(transform_rows); }
Kernel<EmbedArgs> get_embed_kernel() { return make_kernel(embed_tokens); }
Kernel<GatherArgs> get_gather_kernel() { return make_kernel(gather_rows); }

}  // namespace tiercel::cuda
