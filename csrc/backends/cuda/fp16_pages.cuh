// Writes and multiplies KV pages that hold fp16 keys and values.
#pragma once

#include "backends/cuda/heads.cuh"
#include "backends/cuda/warpgroup.cuh"

namespace tiercel::cuda {

// Queries, keys and values are [width / 64][swizzled lines], with one line per query or token.
template <int kHeadWidth>
struct Fp16Pages {
  static constexpr int kWidth = kHeadWidth;
  static constexpr KvFormat kFormat{kWidth, false};
  static constexpr int kSteps = kWidth / 16;  // of the depth of the score matmul
  static constexpr int kTiles = get_block_columns(kWidth) / 64;
  static constexpr bool kIsAsync = kHasWgmma;  // see warpgroup.cuh
  using Head = HeadQuads<kWidth>;

  // Stores a query as one of `line_count` lines.
  static DEVICE void store_query(Head& query, int line, int line_count, uint8_t* tiles) {
#pragma unroll
    for (int n = 0; n < Head::kQuads; ++n) {
      const int column = Head::get_column(n);
      access_as<uint2>(tiles + column / 64 * line_count * kLineBytes +
                       get_swizzled_offset(line, column % 64 * 2)) = {
          to_fp16_pair(query[n][0], query[n][1]), to_fp16_pair(query[n][2], query[n][3])};
    }
  }

  static DEVICE void store_token(Head& key, Head& value, int slot, uint8_t* page) {
    constexpr float kMaxFp16 = 65504;
    // A masked value is multiplied by zero and may remain in the page after its sequence ends, so
    // it must be finite. A NaN in the key propagates the error instead.
#pragma unroll
    for (int i = 0; i < 4 * Head::kQuads; ++i) {
      if (!(fabsf(value[i / 4][i % 4]) <= kMaxFp16))
        key[i / 4][i % 4] = NAN, value[i / 4][i % 4] = 0;
    }
    if (!page) return;
    store_query(key, slot, kPageSize, page);
    store_query(value, slot, kPageSize, page + kFormat.get_key_bytes());
  }

  // Returns the tile that has this warpgroup's queries at one step of the depth.
  static DEVICE const uint8_t* get_query_tile(const uint8_t* tiles, int line_count, int warp,
                                              int step) {
    return tiles + (step / 4 * line_count + warp / 4 * kWarpgroupRows) * kLineBytes;
  }

  // Returns the factor that a query's scores lack.
  static DEVICE float get_query_scale(const uint8_t*, int, int) { return 1; }

  static DEVICE void compute_scores(const uint8_t* tiles, int line_count, int warp,
                                    const uint8_t* keys, float (&scores)[8][4]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      multiply_fp16(scores, get_query_tile(tiles, line_count, warp, step),
                    keys + step / 4 * kTileBytes, step % 4, step == 0);
    }
  }

  static DEVICE void compute_scores(const uint4 (&queries)[kSteps], const uint8_t* keys,
                                    float (&scores)[8][4]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      multiply_fp16<false>(scores, queries[step], keys + step / 4 * kTileBytes, step % 4,
                           step == 0);
  }

  static DEVICE void add_values(const uint4 (&probabilities)[4], const uint8_t* values,
                                float (&sums)[kTiles][8][4]) {
#pragma unroll
    for (int n = 0; n < 4 * kTiles; ++n) {
      multiply_fp16<true>(sums[n % kTiles], probabilities[n / kTiles],
                          values + n % kTiles * kTileBytes, n / kTiles, false);
    }
  }
};

}  // namespace tiercel::cuda
