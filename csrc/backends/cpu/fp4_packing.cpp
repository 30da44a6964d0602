#include "backends/cpu/fp4_packing.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "tensor/weight_format.h"

namespace tiercel::cpu {
namespace {

// The relative error that dequantization and this file's float32 arithmetic can add.
constexpr float kFp4Tolerance = 0x1p-20f;
constexpr float kMinFp4RowMaximum = 0x1p-60f;  // A smaller row becomes zero.

// Doubling a group's levels and halving its scale leaves its weights unchanged, so some scale makes
// its largest level one of these.
constexpr float kTopFp4Levels[] = {12, 8};

float get_abs_maximum(const float* values, int count) {
  int32_t bits = 0;  // Integer comparisons vectorize, and order the magnitudes in the same way.
  for (int i = 0; i < count; ++i)
    bits = std::max(bits, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  return std::bit_cast<float>(bits);
}

// Writes the E2M1 codes of one group. Returns false if a weight is not a level times `step`.
bool encode_fp4_group(const float* weights, float step, int32_t* codes) {
  const float inverse = 1 / step;
  int mismatch_count = 0;
  for (int i = 0; i < kFp4GroupSize; ++i) {
    const float scaled = std::abs(weights[i]) * inverse;
    const auto level = int32_t(scaled + 0.5f);
    const bool is_level = (level <= 4) | (level == 6) | (level == 8) | (level == 12);
    mismatch_count += !is_level | (std::abs(scaled - float(level)) > scaled * kFp4Tolerance);
    codes[i] = level - (level >= 6) - (level >= 8) - 3 * (level >= 12) + 8 * (weights[i] < 0);
  }
  return mismatch_count == 0;
}

// Returns the group's scale byte and writes its codes, or returns -1 if no scale is exact.
int fit_fp4_group(const float* weights, float row_scale, int32_t* codes) {
  const float maximum = get_abs_maximum(weights, kFp4GroupSize) / row_scale;
  if (maximum < kTopFp4Levels[0] * decode_fp4_scale(0)) {
    std::fill_n(codes, kFp4GroupSize, 0);
    return 0;
  }
  for (const float top_level : kTopFp4Levels) {
    const uint32_t bits = std::bit_cast<uint32_t>(maximum / top_level) - kFp4ScaleBaseBits;
    const auto scale_byte = uint8_t((bits + (1 << (kFp4ScaleShift - 1))) >> kFp4ScaleShift);
    const float scale = decode_fp4_scale(scale_byte);
    if (std::abs(scale * top_level - maximum) <= maximum * kFp4Tolerance &&
        encode_fp4_group(weights, scale * row_scale, codes)) {
      return scale_byte;
    }
  }
  return -1;
}

// Tries the power of two times `mantissa` that gives `maximum` the largest scale bytes.
bool try_fp4_row_scale(const float* weights, int width, float maximum, float mantissa, int tile_row,
                       uint8_t* tile) {
  constexpr int kLineBytes = 4 * kWeightTileRows, kBlockColumns = 4 * kFp4GroupSize;
  const float row_scale = std::ldexp(mantissa, std::ilogb(maximum / mantissa) - 2);
  uint8_t* const words = tile + 4 * tile_row;
  std::memcpy(words, &row_scale, sizeof row_scale);
  for (int k = 0; k < width; k += kFp4GroupSize) {
    int32_t codes[kFp4GroupSize];
    const int scale_byte = fit_fp4_group(weights + k, row_scale, codes);
    if (scale_byte < 0) return false;
    uint8_t* const block = words + kLineBytes + k / kBlockColumns * kQ4BlockBytes;
    block[k % kBlockColumns / kFp4GroupSize] = uint8_t(scale_byte);
    for (int first = 0; first < kFp4GroupSize; first += 8) {
      uint8_t* const word = block + (1 + (k % kBlockColumns + first) / 8) * kLineBytes;
      for (int i = 0; i < 4; ++i) word[i] = uint8_t(codes[first + i] | codes[first + 4 + i] << 4);
    }
  }
  return true;
}

}  // namespace

bool pack_fp4_row(const float* weights, int width, int tile_row, uint8_t* tile) {
  const float maximum = get_abs_maximum(weights, width);
  const auto try_mantissa = [&](float mantissa) {
    return try_fp4_row_scale(weights, width, maximum < kMinFp4RowMaximum ? 1 : maximum, mantissa,
                             tile_row, tile);
  };
  if (try_mantissa(1)) return true;  // MXFP4, which has no scale for the tensor
  // The maximum is NVFP4's tensor scale times a top level and an E4M3 value. A wrong candidate
  // fails within a few groups.
  for (const float top_level : kTopFp4Levels) {
    for (int significand = 8; significand < 16; ++significand) {
      if (try_mantissa(maximum / (top_level * float(significand)))) return true;
    }
  }
  return false;
}

}  // namespace tiercel::cpu
