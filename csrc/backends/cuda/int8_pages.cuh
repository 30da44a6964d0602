// Writes and multiplies KV pages that hold 8-bit keys and values.
#pragma once

#include "backends/cuda/heads.cuh"

namespace tiercel::cuda {

// Each slice of a query, key or value passes through a Hadamard transform, which spreads out its
// outliers, and is then quantized. Attention's output passes through the inverse transform.
//
// The bytes are [columns / 16][lines][16], so each matrix that ldmatrix reads is contiguous. After
// them, queries and keys have a float32 scale for each line. A slice of values has fp16 scales
// [kPageSize] and then fp16 offsets [kPageSize].
template <int kHeadWidth>
class Int8Pages {
 public:
  static constexpr int kWidth = kHeadWidth;
  static constexpr KvFormat kFormat{kWidth, true};
  static constexpr int kSteps = kWidth / 32;  // of the depth of the score matmul
  static constexpr int kColumns = get_block_columns(kWidth), kTiles = kColumns / 64;
  static constexpr bool kIsAsync = false;
  using Head = HeadQuads<kWidth>;

  // Stores a query as one of `line_count` lines. Every lane of the warp calls it.
  static DEVICE void store_query(Head& query, int line, int line_count, uint8_t* tiles) {
    store_rotated(query, 1.0f / kColumns, line, line_count, tiles);
  }

  // Every lane of the warp calls it. A lane that has no head passes a null `page`.
  static DEVICE void store_token(Head& key, Head& value, int slot, uint8_t* page) {
    float key_factor = 1;
#pragma unroll
    for (int slice = 0; slice < Head::kQuads; ++slice) {
      FloatVector<4>& x = value[slice];
      rotate_slice(x, Head::kLanes);
      float scale = round_value_scale(get_abs_max(x) / (127 * kColumns));
      // A masked value is multiplied by zero and may remain in the page after its sequence ends, so
      // it must be finite. A NaN in the key propagates the error instead.
      const bool is_finite = scale <= kMaxValueScale;
      const uint32_t bytes = quantize_quad(x, 1 / (scale * kColumns)) ^ 0x80808080;
      if (!is_finite) key_factor = NAN, scale = 0;
      if (!page) continue;
      uint8_t* const out = page + kFormat.get_key_bytes() + slice * kFormat.get_slice_bytes();
      // add_values() takes columns 0 to 7 of a group from its even bytes.
      const int column = Head::get_column(0), first_byte = column % 8 * 2 + column % 16 / 8;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        out[get_offset(column / 16, slot, kPageSize) + first_byte + 2 * i] =
            uint8_t(bytes >> 8 * i);
      if (column > 0) continue;
      const uint32_t pair = to_fp16_pair(scale, -kValueBias * scale);
      uint16_t* const scales = reinterpret_cast<uint16_t*>(out + kPageSize * kColumns);
      scales[slot] = uint16_t(pair), scales[kPageSize + slot] = uint16_t(pair >> 16);
    }
    store_rotated(key, key_factor, slot, kPageSize, page);
  }

  // Returns the factor that a query's scores lack.
  static DEVICE float get_query_scale(const uint8_t* tiles, int line, int line_count) {
    return reinterpret_cast<const float*>(tiles + line_count * kWidth)[line];
  }

  static DEVICE void compute_scores(const uint8_t* tiles, int line_count, int warp,
                                    const uint8_t* keys, float (&scores)[8][4]) {
    const int lane = get_lane_id();
    int32_t sums[8][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 rows = load_matrices<false>(
          tiles + get_offset(2 * step + lane / 16, 16 * warp + lane % 16, line_count));
#pragma unroll
      for (int n = 0; n < 8; n += 2) {
        const int token = 8 * n + lane / 16 * 8 + lane % 8;
        const uint4 columns =
            load_matrices<false>(keys + get_offset(2 * step + lane / 8 % 2, token, kPageSize));
        mma_int8(sums[n], rows, columns.x, columns.y);
        mma_int8(sums[n + 1], rows, columns.z, columns.w);
      }
    }
    const auto* const scale_pairs =
        reinterpret_cast<const FloatVector<2>*>(keys + kPageSize * kWidth);
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const FloatVector<2> scales = scale_pairs[4 * n + lane % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[n][i] = float(sums[n][i]) * scales[i % 2];
    }
  }

  static DEVICE void add_values(const uint4 (&probabilities)[4], const uint8_t* values,
                                float (&sums)[kTiles][8][4]) {
    const int lane = get_lane_id();
    const auto* const pairs =
        reinterpret_cast<const uint32_t*>(values + kPageSize * kColumns) + lane % 4;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint32_t scales[] = {pairs[8 * step], pairs[8 * step + 4]};
      const uint32_t offsets[] = {pairs[kPageSize / 2 + 8 * step],
                                  pairs[kPageSize / 2 + 8 * step + 4]};
#pragma unroll
      for (int n = 0; n < 8 * kTiles; n += 4) {
        // Each word has two bytes of one token, and then the same two of the next token.
        const uint4 v = load_matrices<true>(
            values + get_offset(n / 2 + lane / 16, 16 * step + lane % 16, kPageSize));
        const uint32_t words[2][2] = {{v.x, v.y}, {v.z, v.w}};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          // The fp16 number with the bytes 0x64 and b is 1024 + b.
          const auto dequantize = [&](int half) {
            return fma_fp16_pair(__byte_perm(words[i / 2][half], 0x64, i % 2 ? 0x4341 : 0x4240),
                                 scales[half], offsets[half]);
          };
          mma_fp16(sums[n / 8][n % 8 + i], probabilities[step], dequantize(0), dequantize(1));
        }
      }
    }
  }

 private:
  static constexpr float kValueBias = 1024 + 128;
  static constexpr float kMaxValueScale = 56;  // so that its offset is finite in fp16

  static DEVICE int get_offset(int group, int line, int line_count) {
    return (group * line_count + line) * 16;
  }

  // Compares bit patterns, so that the result is NaN if any value is.
  static DEVICE float get_abs_max(const FloatVector<4>& x, float initial = 0) {
    uint32_t bits = __float_as_uint(initial);
#pragma unroll
    for (int i = 0; i < 4; ++i) bits = max(bits, __float_as_uint(x[i]) & 0x7fffffff);
    return __uint_as_float(reduce_lanes<Head::kLanes>(bits, MaxOp()));
  }

  // Rounds up to an fp16 number with seven significant bits, for which the offset is exact.
  static DEVICE float round_value_scale(float scale) {
    if (!(scale <= kMaxValueScale)) return NAN;
    scale = fmaxf(1, ceilf(scale * 0x1p24f)) * 0x1p-24f;
    return __uint_as_float((__float_as_uint(scale) + 0x1ffff) & ~0x1ffffu);
  }

  static DEVICE uint32_t quantize_quad(FloatVector<4> x, float factor) {
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] *= factor;
    return round_to_bytes(x.values);
  }

  // The stored scale includes `factor`.
  static DEVICE void store_rotated(Head& head, float factor, int line, int line_count,
                                   uint8_t* out) {
    float abs_max = 0x1p-40f;  // keeps its inverse finite
#pragma unroll
    for (int n = 0; n < Head::kQuads; ++n) {
      rotate_slice(head[n], Head::kLanes);
      abs_max = get_abs_max(head[n], abs_max);
    }
    if (!out) return;
#pragma unroll
    for (int n = 0; n < Head::kQuads; ++n) {
      const int column = Head::get_column(n);
      access_as<uint32_t>(out + get_offset(column / 16, line, line_count) + column % 16) =
          quantize_quad(head[n], 127 / abs_max);
    }
    if (Head::get_column(0) == 0)
      reinterpret_cast<float*>(out + line_count * kWidth)[line] = abs_max * (factor / 127);
  }
};

}  // namespace tiercel::cuda
