// Multiplies a rotated q4 tile with a q8 microkernel, by expanding one panel of columns at a time.
#pragma once

#include "backends/cpu/matmul.h"

namespace tiercel::cpu {
namespace {

// With fewer rows, the base kernel is faster because it does not expand the weights.
constexpr int kMinPanelRows = 8;

// add_products(panel, x, prefetch_range, sums) adds x[row] . panel to sums[row], where `panel` is a
// q8 tile. The sums start at the rows' offsets.
template <class AddProducts>
inline void run_q4_in_panels(const MatmulTask& task, AddProducts add_products) {
  constexpr int kMaxRows = 96, kPanelColumns = 512;
  const WeightTile& tile = task.tile;
  const QuantizedRows& x = task.x;
  const int panel_count = (tile.width + kPanelColumns - 1) / kPanelColumns;
  run_row_groups<TileSums, kMaxRows>(
      task, panel_count, [&](int first, int row_count, Prefetcher prefetcher, TileSums* sums) {
        alignas(kCacheLineBytes) uint8_t values[kPanelColumns * kWeightTileRows];
        for (int row = 0; row < row_count; ++row)
          unroll<kTileVectors>([&](int v) { sums[row][v] = splat(x.scales[first + row].offset); });
        for (int k = 0; k < tile.width; k += kPanelColumns, prefetcher.next += prefetcher.stride) {
          const WeightTile panel{values, tile.scales, nullptr,
                                 min_int(kPanelColumns, tile.width - k)};
          expand_q4_columns(tile, k, panel.width, values);
          add_products(panel,
                       QuantizedRows{x.values + first * x.stride + k, nullptr, x.stride, row_count},
                       PrefetchRange{prefetcher.next, prefetcher.stride}, sums);
        }
      });
}

}  // namespace
}  // namespace tiercel::cpu
