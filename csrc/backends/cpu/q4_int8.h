// The matmul of rotated q4 weights. Each of them is an int8, so a layer takes q8's input rows and
// its sums are exact: a product can be computed from the codes, or from their expansion to q8.
#pragma once

#include "backends/cpu/q4_kernels.h"

namespace tiercel::cpu {
namespace {

constexpr int kGroupWords = kQ4GroupSize / 4;

// With small sums, one multiplication takes the sums of both groups of a block.
using GroupSum = std::conditional_t<kHasSmallSums, int16_t, int32_t>;

// Writes the sum of each group of int8 [width] at the start of `row`, as GroupSums after that row.
inline void append_group_sums(int width, int8_t* row) {
  for (int group = 0; group < width / kQ4GroupSize; ++group) {
    GroupSum sum = 0;
    for (int i = 0; i < kQ4GroupSize; ++i) sum += row[group * kQ4GroupSize + i];
    store(row + width + group * sizeof sum, sum);
  }
}

// One vector of a tile's rows in one group of columns. A weight is step * code + minimum.
struct Q4Group {
  // `block` points to the vector's part of a block's first line, and `half` selects the group.
  Q4Group(const uint8_t* block, int half) {
    const Ints header = load<Ints>(block);
    step = header >> 16 * half & 0xff;
    minimum = (header << (16 - 16 * half) >> 24) - 8 * step;
    unroll<kGroupWords>([&](int word) {
      const uint8_t* line = block + (1 + kGroupWords / 2 * half + word / 2) * kTileLineBytes;
      codes[word] = load_codes<WeightFormat::kQ4>(line, word % 2);
    });
  }

  Ints step, minimum, codes[kGroupWords];
};

inline const uint8_t* get_q4_block(const WeightTile& tile, int index) {
  return tile.values + kTileLineBytes + size_t(index) * kQ4BlockBytes;
}

// Adds the products of the tile's block `index` to `sums` [row_count].
inline void multiply_q4_block(const WeightTile& tile, int index, const int8_t* x, size_t x_stride,
                              auto row_count, Prefetcher& prefetcher, TileSums* sums) {
  using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
  constexpr int kGroupPrefetchCount = kQ4BlockBytes / kCacheLineBytes / 2;
  unroll<2>([&](int half) {
    const int8_t* group_x = x + (2 * index + half) * kQ4GroupSize;
    const ptrdiff_t sum_offset = x + tile.width + (2 * index + half) * sizeof(GroupSum) - group_x;
    prefetcher.advance<kGroupPrefetchCount % kTileVectors>();
#pragma GCC unroll 1
    for (int v = 0; v < kTileVectors; ++v) {
      prefetcher.advance<kGroupPrefetchCount / kTileVectors>();
      const uint8_t* block = get_q4_block(tile, index) + v * sizeof(Ints);
      const Q4Group group(block, half);
      const Ints step = to_small_factors(group.step);
      const Shorts grids = load<Shorts>(block);
      const Ints minima = kHasSmallSums ? Ints((grids >> 8) - 8 * (grids & 0xff)) : group.minimum;
      for_each_row(group_x, x_stride, row_count, sums, [&](const int8_t* row, TileSums& total) {
        Ints sum = widen_small_sums(dot_words(Ints{}, row, group.codes), step);
        if (!kHasSmallSums || half == 0)
          sum += widen_small_sums(minima, splat(load<int32_t>(row + sum_offset)));
        total[v] += sum;
      });
    }
  });
}

// sums[row] = x[row] . tile, for rows that append_group_sums() has extended.
[[gnu::noinline, gnu::flatten]] void multiply_q4_rows(const WeightTile& tile, const int8_t* x,
                                                      size_t x_stride, int row_count,
                                                      Prefetcher prefetcher, TileSums* sums) {
  const WeightTile weights = tile;
  accumulate_in_l1(row_count, sums, [&](auto count, TileSums* totals) {
    for (int index = 0; index < weights.width / kBlockColumns; ++index)
      multiply_q4_block(weights, index, x, x_stride, count, prefetcher, totals);
  });
}

// Writes `column_count` columns of the tile from `first_column` to `out`, as the values of a q8
// tile. Both are multiples of kBlockColumns.
inline void expand_q4_columns(const WeightTile& tile, int first_column, int column_count,
                              uint8_t* out) {
  // A biased weight is in [0, 255], so no byte carries into the next.
  using BytePairs = uint16_t __attribute__((vector_size(sizeof(Ints))));
  const uint8_t* block = get_q4_block(tile, first_column / kBlockColumns);
  for (int k = 0; k < column_count; k += kBlockColumns, block += kQ4BlockBytes) {
    unroll<2>([&](int half) {
      for (int v = 0; v < kTileVectors; ++v) {
        const Q4Group group(block + v * sizeof(Ints), half);
        const auto duplicate = [](Ints x) { return BytePairs(x | x << 16); };
        const BytePairs step = duplicate(group.step);
        const BytePairs minimum = duplicate(group.minimum + 128) * 0x0101;
        unroll<kGroupWords>([&](int word) {
          store(out + word * kTileLineBytes + v * sizeof(Ints),
                BytePairs(group.codes[word]) * step + minimum);
        });
      }
      out += kGroupWords * kTileLineBytes;
    });
  }
}

}  // namespace
}  // namespace tiercel::cpu
