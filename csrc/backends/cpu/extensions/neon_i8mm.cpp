// The q8 and q4 matmuls with Arm's int8 matrix instructions. They give the same bits as NEON's.
//
// usmmla multiplies 8 unsigned bytes of two columns by 8 signed bytes of two rows, and adds to the
// lanes {column 0 row 0, column 0 row 1, column 1 row 0, column 1 row 1}.
#include "backends/cpu/extensions/int8_panels.h"

namespace tiercel::cpu {

extern const Kernels TIERCEL_BASE_TABLE;

namespace {

constexpr int kMinMatmulRows = 4;  // Fewer rows are bound by memory, and leave lanes unused.
constexpr int kMaxRowPairs = 4;
constexpr int kStepDepth = 8;
constexpr int kSliceColumnPairs = 4;  // The sums of a slice stay in registers.
constexpr int kChunkDepth = 256;      // A chunk of the tile stays in L1 for all of its slices.

// products[row] += x[row] . tile. With an odd `row_count`, the last pair holds the last row twice.
template <int kPairCount>
[[gnu::noinline, gnu::flatten]] void multiply_row_pairs(const WeightTile& tile, const int8_t* x,
                                                        size_t x_stride, int row_count,
                                                        Prefetcher prefetcher, TileSums* products) {
  Ints sums[kWeightTileRows / 2][kPairCount] = {};
  Ints bias_sums[kPairCount] = {};  // what the weights' bias of 128 adds to each sum
  for (int chunk = 0; chunk < tile.width; chunk += kChunkDepth) {
    const int step_count = min_int(kChunkDepth, tile.width - chunk) / kStepDepth;
    int8x16_t row_pairs[kChunkDepth / kStepDepth][kPairCount];
    for (int step = 0; step < step_count; ++step) {
      const int8_t* values = x + chunk + step * kStepDepth;
      unroll<kPairCount>([&](int pair) {
        const int8x16_t bytes =
            vcombine_s8(vld1_s8(values + 2 * pair * x_stride),
                        vld1_s8(values + min_int(2 * pair + 1, row_count - 1) * x_stride));
        bias_sums[pair] = vusmmlaq_s32(bias_sums[pair], vdupq_n_u8(128), bytes);
        row_pairs[step][pair] = bytes;
      });
    }
    for (int first = 0; first < kWeightTileRows / 2; first += kSliceColumnPairs) {
      Ints sum[kSliceColumnPairs][kPairCount];
      unroll<kSliceColumnPairs>([&](int i) {
        unroll<kPairCount>([&](int pair) { sum[i][pair] = sums[first + i][pair]; });
      });
      const uint8_t* lines = tile.values + size_t(chunk) * kWeightTileRows + first * kStepDepth;
#pragma GCC unroll 1
      for (int step = 0; step < step_count; ++step, lines += 2 * kTileLineBytes) {
        prefetcher.advance<1>();
        uint8x16_t column_pairs[kSliceColumnPairs];
        unroll<kSliceColumnPairs / 2>([&](int v) {  // A line has 4 bytes of each column.
          const Ints low = load<Ints>(lines + v * sizeof(Ints));
          const Ints high = load<Ints>(lines + kTileLineBytes + v * sizeof(Ints));
          column_pairs[2 * v] = uint8x16_t(vzip1q_s32(low, high));
          column_pairs[2 * v + 1] = uint8x16_t(vzip2q_s32(low, high));
        });
        unroll<kPairCount>([&](int pair) {
          unroll<kSliceColumnPairs>([&](int i) {
            sum[i][pair] = vusmmlaq_s32(sum[i][pair], column_pairs[i], row_pairs[step][pair]);
          });
        });
      }
      unroll<kSliceColumnPairs>([&](int i) {
        unroll<kPairCount>([&](int pair) { sums[first + i][pair] = sum[i][pair]; });
      });
    }
  }
  for (int v = 0; v < kTileVectors; ++v) {
    unroll<kPairCount>([&](int pair) {
      // The biased sums may have wrapped around.
      const Ints low = Ints(uint32x4_t(sums[2 * v][pair]) - uint32x4_t(bias_sums[pair]));
      const Ints high = Ints(uint32x4_t(sums[2 * v + 1][pair]) - uint32x4_t(bias_sums[pair]));
      products[2 * pair][v] += vuzp1q_s32(low, high);
      if (2 * pair + 1 < row_count) products[2 * pair + 1][v] += vuzp2q_s32(low, high);
    });
  }
}

inline size_t count_q8_lines(const WeightTile& tile) {
  return size_t(tile.width) * kWeightTileRows / kCacheLineBytes;
}

inline void add_group_products(const WeightTile& tile, const QuantizedRows& x, int first,
                               int row_count, Prefetcher prefetcher, TileSums* sums) {
  dispatch_constant<kMaxRowPairs>((row_count + 1) / 2, [&](auto pair_count) {
    multiply_row_pairs<pair_count()>(tile, x.values + first * x.stride, x.stride, row_count,
                                     prefetcher, sums);
  });
}

inline void add_panel_products(const WeightTile& panel, const QuantizedRows& x, PrefetchRange range,
                               TileSums* sums) {
  const size_t group_bytes = range.size / count_row_groups(x.row_count, 2 * kMaxRowPairs);
  Prefetcher prefetcher{range.begin, group_bytes / count_q8_lines(panel) + 1};
  for_each_row_group(x.row_count, 2 * kMaxRowPairs, [&](int row_count, int first) {
    add_group_products(panel, x, first, row_count, prefetcher, sums + first);
    prefetcher.next += group_bytes;
  });
}

void dispatch_matmul(const WeightTile& tile, const QuantizedRows& x, const float* addend,
                     Epilogue epilogue, float* out, size_t out_stride,
                     PrefetchRange prefetch_range) {
  const MatmulTask task{tile, x, addend, epilogue, out, out_stride, prefetch_range};
  if (tile.format == WeightFormat::kQ4 && x.row_count >= kMinPanelRows) {
    run_q4_in_panels(task, add_panel_products);
  } else if (tile.format == WeightFormat::kQ8 && x.row_count >= kMinMatmulRows &&
             tile.width % kStepDepth == 0) {  // A LoRA tile is not padded.
    run_row_groups<TileSums, 2 * kMaxRowPairs>(
        task, count_q8_lines(tile),
        [&](int first, int row_count, Prefetcher prefetcher, TileSums* sums) {
          __builtin_memset(sums, 0, row_count * sizeof(TileSums));
          add_group_products(tile, x, first, row_count, prefetcher, sums);
        });
  } else {
    TIERCEL_BASE_TABLE.matmul(tile, x, addend, epilogue, out, out_stride, prefetch_range);
  }
}

}  // namespace

Kernels TIERCEL_MAKE_TABLE() {
  Kernels kernels = TIERCEL_BASE_TABLE;
  kernels.isa = TIERCEL_ISA_NAME;
  kernels.matmul_row_multiple = 2 * kMaxRowPairs;
  kernels.matmul = dispatch_matmul;
  return kernels;
}

}  // namespace tiercel::cpu
