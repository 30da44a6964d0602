// The formats of packed weight matrices, and their sizes. backends/cpu/packing.h describes the
// bytes; a GPU rearranges them as it uploads them.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "tensor/alignment.h"

namespace tiercel {

enum class WeightFormat { kQ8, kQ4, kQ4Unrotated, kBf16, kFp4 };

constexpr bool is_q4(WeightFormat format) {
  return format == WeightFormat::kQ4 || format == WeightFormat::kQ4Unrotated;
}
constexpr bool is_rotated(WeightFormat format) {
  return format == WeightFormat::kQ8 || format == WeightFormat::kQ4;
}

// In each kQ8BlockColumns of a q8 row, the weights in columns 0 and 1 modulo 4 form one lane, and
// the others a second. Packing bounds a lane's squared norm, so that AVX2 can sum it in 16 bits.
inline constexpr int kQ8BlockColumns = 16;
inline constexpr int kMaxQ8LaneSquaredNorm = 200 * 200;

inline constexpr int kQ4GroupSize = 32;                        // columns that share a scale
inline constexpr int kQ4BlockBytes = 9 * 4 * kWeightTileRows;  // two groups of one tile

// fp4 holds MXFP4 and NVFP4 weights. Its blocks have the size of q4's, and four groups each.
inline constexpr int kFp4GroupSize = 16;

// A level is twice the value of an E2M1 code, which makes it an integer. This table adds
// kFp4LevelBias to each code's level, because dot-product instructions need one unsigned operand.
inline constexpr int kFp4LevelBias = 12;
inline constexpr uint8_t kBiasedFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                 12, 11, 10, 9,  8,  6,  4,  0};

// A group's scale is an unsigned float with 5 exponent bits and 3 mantissa bits, from 2^-31 to
// 1.875. Relative to its row's scale, that covers both E4M3 and 32 adjacent values of E8M0.
inline constexpr int kFp4ScaleShift = 20;
inline constexpr int32_t kFp4ScaleBaseBits = 0x30000000;
constexpr float decode_fp4_scale(uint8_t byte) {
  return std::bit_cast<float>(kFp4ScaleBaseBits | byte << kFp4ScaleShift);
}

constexpr size_t get_tile_bytes(WeightFormat format, int columns) {
  const size_t width = pad_width(columns), scale_bytes = kWeightTileRows * sizeof(float);
  switch (format) {
    case WeightFormat::kQ8:
      return scale_bytes + kWeightTileRows * width;
    case WeightFormat::kQ4:
    case WeightFormat::kQ4Unrotated:
      return 2 * scale_bytes + width / (2 * kQ4GroupSize) * kQ4BlockBytes;
    case WeightFormat::kFp4:
      return scale_bytes + width / (4 * kFp4GroupSize) * kQ4BlockBytes;
    case WeightFormat::kBf16:
      return scale_bytes + kWeightTileRows * width * 2;
  }
  __builtin_trap();  // Device code cannot throw. -Wswitch reports a format that has no case.
}

// Returns the byte offset of the tile that contains `row`, or the size if `row` is past the last.
constexpr size_t get_packed_offset(WeightFormat format, int row, int columns) {
  return pad_width(columns) * sizeof(float) +
         row / kWeightTileRows * get_tile_bytes(format, columns);
}

constexpr size_t get_packed_size(WeightFormat format, int rows, int columns) {
  return get_packed_offset(format, pad_width(rows), columns);
}

constexpr float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

// Rounds to nearest, ties to even.
constexpr uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

}  // namespace tiercel
