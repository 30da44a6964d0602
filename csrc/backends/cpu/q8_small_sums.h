// The exact q8 matmul for instruction sets without a 32-bit dot product of bytes, which is AVX2.
//
// maddubs multiplies bytes and adds them in pairs, saturating at 16 bits. This kernel adds four of
// its results in 16 bits, and only then widens them. That is exact on two conditions:
//   - No pair of inputs has a sum above kMaxPairSum in magnitude, so maddubs does not saturate.
//   - Each lane's eight inputs have a squared norm of at most kMaxInputSquaredNorm. Packing bounds
//     the weights' norm, so by the Cauchy-Schwarz inequality their dot product fits in 16 bits.
// Rotated inputs are nearly normal, so 2 to 7% of their 32-bit words violate a condition.
// split_q8_input() moves the excess of those words to a list of corrections.
#pragma once

#include "backends/cpu/microkernel.h"

namespace tiercel::cpu {
namespace {

constexpr int kMaxPairSum = INT16_MAX / 255;
constexpr int kMaxInputSquaredNorm = INT16_MAX * INT16_MAX / kMaxQ8LaneSquaredNorm;
constexpr int kBlockWords = kQ8BlockColumns / 4;

// kQ8BlockColumns inputs, without their corrections.
struct InputBlock {
  int32_t words[kBlockWords];
  int32_t offsets;  // two 16-bit initial sums, which cancel the weights' zero point
};

struct [[gnu::packed]] Correction {
  uint16_t word_index;
  int32_t word;  // four inputs, each at most kMaxPairSum / 2 in magnitude
};

struct CorrectionHeader {
  int32_t count;
  int32_t offset;  // cancels the weights' zero point in all corrections
};

// The byte offsets of the parts that follow a row's int8 [width].
struct SplitLayout {
  constexpr explicit SplitLayout(int width)
      : blocks(width),
        header(blocks + width / kQ8BlockColumns * sizeof(InputBlock)),
        corrections(header + sizeof(CorrectionHeader)),
        // Two corrections reduce any word to zero. The entry after the last one is overwritten.
        end(corrections + (width / 4 * 2 + 1) * sizeof(Correction)) {}

  size_t blocks, header, corrections, end;
};

// Combines the 16-bit lanes of each block's words, and returns the result in each of those words.
template <class Combine>
inline __m256i reduce_block_words(__m256i x, Combine combine) {
  return __m256i(reduce<1, kBlockWords>(
      Ints(x), [&](Ints a, Ints b) { return Ints(combine(__m256i(a), __m256i(b))); }));
}

// Returns whether a lane of a block of `x` exceeds kMaxInputSquaredNorm. If so, sets `violations`
// to a mask of the largest pair in each such lane.
inline bool find_norm_violations(__m256i x, __m256i& violations) {
  const __m256i magnitudes = _mm256_abs_epi8(x);
  const __m256i squares = _mm256_maddubs_epi16(magnitudes, magnitudes);
  const __m256i norms =
      reduce_block_words(squares, [](auto a, auto b) { return _mm256_adds_epu16(a, b); });
  const __m256i excess = _mm256_subs_epu16(norms, _mm256_set1_epi16(kMaxInputSquaredNorm));
  if (_mm256_testz_si256(excess, excess)) [[likely]]
    return false;
  const __m256i maxima =
      reduce_block_words(squares, [](auto a, auto b) { return _mm256_max_epu16(a, b); });
  violations = _mm256_andnot_si256(_mm256_cmpeq_epi16(excess, __m256i{}),
                                   _mm256_cmpeq_epi16(squares, maxima));
  return true;
}

// Reads int8 [width] at the start of `row`, and writes the other parts of SplitLayout.
[[gnu::flatten]] inline void split_q8_input(int width, int8_t* row) {
  const SplitLayout layout(width);
  const auto sum_pairs = [](__m256i x) { return _mm256_maddubs_epi16(_mm256_set1_epi8(1), x); };
  int8_t* block = row + layout.blocks;
  int correction_count = 0;
  Ints correction_sum = {};
  for (int k = 0; k < width; k += sizeof(Ints)) {
    __m256i x = load<__m256i>(row + k);
    __m256i violations =
        _mm256_cmpgt_epi16(_mm256_abs_epi16(sum_pairs(x)), _mm256_set1_epi16(kMaxPairSum));
    do {
      const Ints is_corrected = Ints(violations) != 0;
      const __m256i clamped = _mm256_max_epi8(_mm256_min_epi8(x, _mm256_set1_epi8(kMaxPairSum / 2)),
                                              _mm256_set1_epi8(-kMaxPairSum / 2));
      const Ints excess = Ints(clamped) & is_corrected;
      x = _mm256_sub_epi8(x, __m256i(excess));
      correction_sum = dot_unsigned(correction_sum, excess, splat(0x01010101));
      // The first entry is written even if there is none, because that branch is unpredictable.
      unsigned mask = _mm256_movemask_ps(Floats(is_corrected));
      do {
        const int lane = __builtin_ctz(mask | 1 << (kLanes - 1));
        int8_t* entry = row + layout.corrections + correction_count * sizeof(Correction);
        store(entry, uint16_t(k / 4 + lane));
        store(entry + offsetof(Correction, word), excess[lane]);
        correction_count += mask != 0;
      } while (mask &= mask - 1);
    } while (find_norm_violations(x, violations));

    const __m256i sums =
        reduce_block_words(sum_pairs(x), [](auto a, auto b) { return _mm256_add_epi16(a, b); });
    const Ints offsets = Ints(_mm256_mullo_epi16(sums, _mm256_set1_epi16(-128)));
    unroll<kLanes / kBlockWords>([&](auto half) {
      store(block, _mm256_extracti128_si256(x, decltype(half)::value));
      store(block + offsetof(InputBlock, offsets), offsets[half * kBlockWords]);
      block += sizeof(InputBlock);
    });
  }
  store(row + layout.header,
        CorrectionHeader{correction_count, -128 * sum_lanes(correction_sum)[0]});
}

// Adds the products of kQ8BlockColumns columns from `column` to `sums` [row_count]. `values` is a
// q8 tile of `width` columns.
inline void multiply_split_block(const uint8_t* values, int width, int column, const int8_t* x,
                                 size_t x_stride, auto row_count, Prefetcher& prefetcher,
                                 TileSums* sums) {
  const uint8_t* lines = values + size_t(column) * kWeightTileRows;
  x += SplitLayout(width).blocks + size_t(column) / kQ8BlockColumns * sizeof(InputBlock);
  constexpr int kVectorCount = 2;  // Their weights for the whole block stay in registers.
#pragma GCC unroll 4
  for (int first = 0; first < kTileVectors; first += kVectorCount) {
    prefetcher.advance<kBlockWords * kVectorCount * sizeof(Ints) / kCacheLineBytes>();
    Ints weights[kBlockWords][kVectorCount];
    unroll<kBlockWords>([&](int word) {
      unroll<kVectorCount>([&](int v) {
        weights[word][v] = load<Ints>(lines + word * kTileLineBytes + (first + v) * sizeof(Ints));
      });
    });
    for_each_row(x, x_stride, row_count, sums, [&](const int8_t* block, TileSums& total) {
      const Ints offsets = splat(load<int32_t>(block + offsetof(InputBlock, offsets)));
      Ints sum[kVectorCount] = {offsets, offsets};
      unroll<kBlockWords>([&](int word) {
        const Ints x_bytes = splat(load<int32_t>(block + 4 * word));
        // Two multiplications, then two additions: on Zen 3, alternating them is 7% slower.
        Ints products[kVectorCount];
        unroll<kVectorCount>(
            [&](int v) { products[v] = pin(multiply_small(x_bytes, weights[word][v])); });
        unroll<kVectorCount>([&](int v) { sum[v] = pin(add_small(sum[v], products[v])); });
      });
      unroll<kVectorCount>([&](int v) { total[first + v] += widen_small_sums(sum[v]); });
    });
  }
}

// out = sums + the product of the row's corrections with the tile. `out` may alias `sums`.
inline void add_corrections(const uint8_t* values, int width, const int8_t* row,
                            const TileSums& sums, TileSums& out) {
  const SplitLayout layout(width);
  const auto header = load<CorrectionHeader>(row + layout.header);
  TileSums sum;
  unroll<kTileVectors>([&](int v) { sum[v] = sums[v] + header.offset; });
  for (int i = 0; i < header.count; ++i) {
    const int8_t* entry = row + layout.corrections + i * sizeof(Correction);
    const Ints x_bytes = splat(load<int32_t>(entry + offsetof(Correction, word)));
    const uint8_t* line = values + size_t(load<uint16_t>(entry)) * kTileLineBytes;
    unroll<kTileVectors>([&](int v) {
      sum[v] = dot_unsigned(sum[v], x_bytes, load<Ints>(line + v * sizeof(Ints)));
    });
  }
  unroll<kTileVectors>([&](int v) { out[v] = sum[v]; });
}

// sums[row] = x[row] . tile, for rows that split_q8_input() has extended.
[[gnu::noinline, gnu::flatten]] void multiply_split_rows(const WeightTile& tile, const int8_t* x,
                                                         size_t x_stride, int row_count,
                                                         Prefetcher prefetcher, TileSums* sums) {
  const uint8_t* const values = tile.values;
  const int width = tile.width;
  accumulate_in_l1(row_count, sums, [&](auto count, TileSums* totals) {
    if (count <= kMaxStreamingRows) {
      stream_columns<2, kQ8BlockColumns>(tile, [&](int column, Prefetcher stream) {
        multiply_split_block(values, width, column, x, x_stride, count, stream, totals);
      });
    } else {
      for (int k = 0; k < width; k += kQ8BlockColumns)
        multiply_split_block(values, width, k, x, x_stride, count, prefetcher, totals);
    }
  });
  for (int row = 0; row < row_count; ++row)
    add_corrections(values, width, x + row * x_stride, sums[row], sums[row]);
}

}  // namespace
}  // namespace tiercel::cpu
