// The kernels that use AMX. Their int8 results have the same bits as those of AVX-512 VNNI.
#include "backends/cpu/extensions/amx_attention.h"
#include "backends/cpu/extensions/bf16_rounding.h"
#include "backends/cpu/extensions/int8_panels.h"

namespace tiercel::cpu {

extern const Kernels TIERCEL_BASE_TABLE;

namespace {

// On a Xeon with weights outside L2, AMX ran at 0.84 times VNNI's rate for 16 rows, and 1.2 for 32.
constexpr int kMinMatmulRows = 24;
// Attention's products are shallow, so the latency of loading and storing the registers dominates.
constexpr int kMinAttentionQueries = 12;

// The rows whose sums are complete, but whose epilogue has not run.
template <WeightFormat kFormat>
struct PendingRows {
  const WeightTile& tile;
  const RowScale* scales;
  const float* addend;
  Epilogue epilogue;
  float* out;
  size_t out_stride;
  const TileSums* sums = nullptr;  // of row `first`
  int first = 0, end = 0;

  [[gnu::noinline, gnu::flatten]] void write_rows(int max_count) {
    constexpr bool kIsQ8 = kFormat == WeightFormat::kQ8;
    const int count = min_int(max_count, end - first);
    const TileSums* const row_sums = sums;
    const RowScale* const row_scales = scales + first;
    apply_epilogue(
        tile, count,
        [&](int row, int v) {
          return kIsQ8 ? to_floats(add_offset(row_sums[row][v], row_scales[row].offset))
                       : Floats(row_sums[row][v]);
        },
        [&](int row) { return kIsQ8 ? row_scales[row].scale : 1; },
        addend ? addend + first * kWeightTileRows : nullptr, epilogue, out + first * out_stride,
        out_stride);
    sums += count, first += count;
  }
};

// Each step of a group's multiplication also does an equal part of the other work: the previous
// group's epilogue, and prefetching this group's output and the caller's range.
template <WeightFormat kFormat>
[[gnu::flatten]] void matmul_with_amx(const WeightTile& tile, const QuantizedRows& x,
                                      const float* addend, Epilogue epilogue, float* out,
                                      size_t out_stride, PrefetchRange prefetch_range) {
  constexpr bool kIsQ8 = kFormat == WeightFormat::kQ8;
  constexpr auto kOperands = kIsQ8 ? AmxOperands::kBiasedByInt8 : AmxOperands::kBf16BySplitBf16;
  const int height = configure_registers(x.row_count);
  const int depth_bytes = tile.width * (kIsQ8 ? 1 : 2);
  const int register_steps = depth_bytes / kRegisterRowBytes;
  StepPrefetcher prefetcher(prefetch_range, register_steps * count_row_groups(x.row_count, height));
  const int out_column_count = kWeightTileRows / (epilogue >= Epilogue::kSwiGlu ? 2 : 1);

  alignas(kCacheLineBytes) TileSums sums[2][kMaxGroupRows];
  int buffer_index = 0;
  PendingRows<kFormat> pending{tile, x.scales, addend, epilogue, out, out_stride};
  for_each_register_group(x.row_count, [&](int row_count, int first) {
    const int step_count = register_steps * (row_count > height ? 2 : 1);
    const int step_rows = (kMaxGroupRows + step_count - 1) / step_count;
    int prefetched_row = first;
    multiply_register_group<kOperands, true>(
        tile.values, depth_bytes, x.values + first * x.stride, x.stride, row_count, height,
        sums[buffer_index], [&] {
          prefetcher.advance();
          for (const int end = min_int(prefetched_row + step_rows, first + row_count);
               prefetched_row < end; ++prefetched_row) {
            for (int column = 0; column < out_column_count; column += kLanes)
              __builtin_prefetch(out + prefetched_row * out_stride + column, 1);
          }
          if (pending.first < pending.end) pending.write_rows(step_rows);
        });
    pending.sums = sums[buffer_index], pending.end = first + row_count;
    buffer_index ^= 1;
  });
  pending.write_rows(kMaxGroupRows);
}

[[gnu::flatten]] void add_panel_products(const WeightTile& panel, const QuantizedRows& x,
                                         PrefetchRange prefetch_range, TileSums* sums) {
  const int height = configure_registers(x.row_count);
  StepPrefetcher prefetcher(
      prefetch_range, panel.width / kRegisterRowBytes * count_row_groups(x.row_count, height));
  for_each_register_group(x.row_count, [&](int row_count, int first) {
    multiply_register_group<AmxOperands::kBiasedByInt8, false, true>(
        panel.values, panel.width, x.values + first * x.stride, x.stride, row_count, height,
        sums + first, [&] { prefetcher.advance(); });
  });
}

void dispatch_matmul(const WeightTile& tile, const QuantizedRows& x, const float* addend,
                     Epilogue epilogue, float* out, size_t out_stride,
                     PrefetchRange prefetch_range) {
  if (tile.format == WeightFormat::kQ4 && x.row_count >= kMinPanelRows) {
    return run_q4_in_panels({tile, x, addend, epilogue, out, out_stride, prefetch_range},
                            add_panel_products);
  }
  auto kernel = TIERCEL_BASE_TABLE.matmul;
  if (tile.format == WeightFormat::kBf16) {
    // AMX rounds its sums in its own way, so batch invariance requires it for a single row too.
    kernel = matmul_with_amx<WeightFormat::kBf16>;
  } else if (tile.format == WeightFormat::kQ8 && x.row_count >= kMinMatmulRows &&
             tile.width % kRegisterRowBytes == 0) {  // A LoRA tile is not padded.
    kernel = matmul_with_amx<WeightFormat::kQ8>;
  }
  kernel(tile, x, addend, epilogue, out, out_stride, prefetch_range);
}

void dispatch_attend(const KvHeadView& head, const QuantizedRows& q, const Query* queries,
                     int segment, float* state, PartialAttention out) {
  const bool use_amx = q.row_count >= kMinAttentionQueries && head.width >= kRegisterRowBytes;
  const auto kernel = use_amx ? attend<AmxPageAccumulator> : TIERCEL_BASE_TABLE.attend;
  kernel(head, q, queries, segment, state, out);
}

// A value and its residual have 17 significant bits together, which keeps float32's accuracy in the
// logits for twice the products.
[[gnu::flatten]] void split_bf16_input(const float* values, int width, int8_t* out) {
  for (int i = 0; i < width; i += kLanes) {
    store_bfloat16(out + 2 * (width + i), store_bfloat16(out + 2 * i, load<Floats>(values + i)));
  }
}

}  // namespace

Kernels TIERCEL_MAKE_TABLE() {
  Kernels kernels = TIERCEL_BASE_TABLE;
  kernels.isa = TIERCEL_ISA_NAME;
  kernels.matmul_row_multiple = kMaxGroupRows;
  kernels.convert_bf16_input = split_bf16_input;
  kernels.matmul = dispatch_matmul;
  kernels.attend = dispatch_attend;
  return kernels;
}

}  // namespace tiercel::cpu
