// Loads a bf16 or 4-bit WeightMatrix as mma fragments: int8 for rotated q4, and otherwise bf16.
//
// A matmul may permute the depth dimension if both operands use the same permutation. Of every 32
// columns, a lane therefore takes eight consecutive ones in a single load, instead of the scattered
// pairs in the mma layout.
#pragma once

#include "backends/cuda/block.cuh"

namespace tiercel::cuda {

// Returns the first of a lane's two rows in `strip`. The second is at row + 32.
DEVICE int get_low_row(int strip, int lane) {
  return strip / 4 * kWeightTileRows + strip % 4 * 8 + lane / 4;
}

// Returns the first of a lane's eight columns in one half of a step.
DEVICE int get_first_column(int step, int half, int lane) {
  return step * kStepColumns + half * 32 + lane % 4 * 8;
}

DEVICE uint8_t* get_strip_step(const WeightMatrix& matrix, WeightFormat format, int strip,
                               int step) {
  return matrix.values +
         (size_t(strip) * (matrix.width / kStepColumns) + step) * get_strip_step_bytes(format);
}

// A lane's part of one strip for one step of 64 columns. get_eight_values() returns values
// that are not yet multiplied by the row scale.
template <WeightFormat>
struct WeightFragment;

template <>
struct WeightFragment<WeightFormat::kBf16> {
  uint4 values[2][2];

  DEVICE void load(const WeightMatrix& matrix, int strip, int step, int lane) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const size_t row = get_low_row(strip, lane) + i / 2 * 32;
      values[i / 2][i % 2] = load_streaming(
          matrix.values + 2 * (row * matrix.width + get_first_column(step, i % 2, lane)));
    }
  }
  DEVICE uint4 get_eight_values(int row, int half, float) const { return values[row][half]; }
};

struct NibbleFragment {
  uint4 nibbles;           // a word for each row and half; pair j of it is at bits 4 j and 16 + 4 j
  uint2 group_parameters;  // one word per row

  DEVICE void load(const WeightMatrix& matrix, int strip, int step, int lane) {
    const uint8_t* from = get_strip_step(matrix, WeightFormat::kQ4, strip, step);
    nibbles = load_streaming(from + lane * sizeof(uint4));
    group_parameters =
        access_as<const uint2>(from + kWarpSize * sizeof(uint4) + lane / 4 * sizeof(uint2));
  }
  DEVICE uint32_t get_nibbles(int row, int half) const {
    return row ? (half ? nibbles.w : nibbles.z) : (half ? nibbles.y : nibbles.x);
  }

  // Returns the half's two bytes in the low bits.
  DEVICE uint32_t get_parameters(int row, int half) const {
    return (row ? group_parameters.y : group_parameters.x) >> 16 * half;
  }
};

// Each half has two groups, with a scale each.
template <>
struct WeightFragment<WeightFormat::kFp4> : NibbleFragment {
  int scale_shift;

  DEVICE void load(const WeightMatrix& matrix, int strip, int step, int lane) {
    NibbleFragment::load(matrix, strip, step, lane);
    scale_shift = lane % 4 / 2 * 8;
  }
  DEVICE uint4 get_eight_values(int row, int half, float) const {
    // An E2M1 code's exponent and mantissa bits, aligned with bf16's, read as its level times
    // 2^-127. The scale has the inverse factor, and the product is exact.
    const uint32_t word = get_nibbles(row, half);
    const float scale = decode_fp4_scale(uint8_t(get_parameters(row, half) >> scale_shift));
    const uint32_t scales = to_bf16_pair(scale * 0x1p127f, scale * 0x1p127f);
    const auto dequantize_pair = [&](int j) {
      const uint32_t codes = word >> 4 * j;
      return fma_bf16_pair((codes & 0x00080008) << 12 | (codes & 0x00070007) << 6, scales, 0);
    };
    return {dequantize_pair(0), dequantize_pair(1), dequantize_pair(2), dequantize_pair(3)};
  }
};

// Each half is one group, with a scale and an offset.
template <>
struct WeightFragment<WeightFormat::kQ4Unrotated> : NibbleFragment {
  DEVICE uint4 get_eight_values(int row, int half, float offset_scale) const {
    const uint32_t word = get_nibbles(row, half), parameters = get_parameters(row, half);
    const float scale = float(parameters & 0xff),
                offset = float(int8_t(parameters >> 8)) * offset_scale;
    const uint32_t scales = to_bf16_pair(scale, scale), offsets = to_bf16_pair(offset, offset);
    const auto dequantize_pair = [&](int j) {
      // Puts each nibble in the mantissa of 128.0 and subtracts 136, which gives nibble - 8.
      constexpr uint32_t k128 = 0x43004300, kOne = 0x3f803f80, kMinus136 = 0xc308c308;
      const uint32_t quantized =
          fma_bf16_pair((word >> 4 * j & 0x000f000f) | k128, kOne, kMinus136);
      return fma_bf16_pair(quantized, scales, offsets);
    };
    return {dequantize_pair(0), dequantize_pair(1), dequantize_pair(2), dequantize_pair(3)};
  }
};

// Rotated weights are int8 values, and their nibbles keep the CPU's order: the low nibbles of a
// word are its first four columns.
template <>
struct WeightFragment<WeightFormat::kQ4> : NibbleFragment {
  DEVICE uint2 get_eight_values(int row, int half, float) const {
    const uint32_t word = get_nibbles(row, half), parameters = get_parameters(row, half);
    const uint32_t scale = parameters & 0xff;
    // With a bias of 128, each weight is an unsigned byte, so no carry crosses between bytes.
    const uint32_t minima = (int8_t(parameters >> 8) - 8 * scale + 128) * 0x01010101;
    const auto dequantize_quad = [&](uint32_t codes) {
      return ((codes & 0x0f0f0f0f) * scale + minima) ^ 0x80808080;
    };
    return {dequantize_quad(word), dequantize_quad(word >> 4)};
  }
};

template <WeightFormat kFormat>
DEVICE float get_offset_scale(const WeightMatrix& matrix, int row) {
  return kFormat == WeightFormat::kQ4Unrotated ? matrix.offset_scales[row] : 0;
}

template <WeightFormat kFormat>
DEVICE float get_row_scale(const WeightMatrix& matrix, int row) {
  return kFormat == WeightFormat::kBf16 ? 1 : matrix.scales[row];
}

}  // namespace tiercel::cuda
