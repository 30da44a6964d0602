#include "backends/cpu/packing.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>

#include "backends/cpu/fp4_packing.h"

namespace tiercel::cpu {
namespace {

constexpr size_t kScaleBytes = kWeightTileRows * sizeof(float);

// Returns the code of column `k`. `block` points to the row's first word in that column's block.
int get_4bit_code(const uint8_t* block, int k) {
  return block[(1 + k % (2 * kQ4GroupSize) / 8) * 4 * kWeightTileRows + k % 4] >> (k & 4) & 15;
}

// Returns the weight in column `k`, before its row's scale is applied.
float get_unscaled_weight(const WeightTile& tile, int tile_row, int k) {
  switch (tile.format) {
    case WeightFormat::kQ8:
      return float(tile.values[k / 4 * 4 * kWeightTileRows + tile_row * 4 + k % 4] - 128);
    case WeightFormat::kBf16: {
      const auto* bfloat16_values = reinterpret_cast<const uint16_t*>(tile.values);
      return from_bfloat16(bfloat16_values[k / 2 * 2 * kWeightTileRows + tile_row * 2 + k % 2]);
    }
    case WeightFormat::kQ4:
    case WeightFormat::kQ4Unrotated: {
      const uint8_t* block =
          tile.values + kScaleBytes + k / (2 * kQ4GroupSize) * kQ4BlockBytes + tile_row * 4;
      const int half = k / kQ4GroupSize % 2, code = get_4bit_code(block, k);
      const float center_unit = reinterpret_cast<const float*>(tile.values)[tile_row];
      return float(block[2 * half] * (code - 8)) + float(int8_t(block[2 * half + 1])) * center_unit;
    }
    case WeightFormat::kFp4: {
      const uint8_t* block = tile.values + k / (4 * kFp4GroupSize) * kQ4BlockBytes + tile_row * 4;
      return decode_fp4_scale(block[k / kFp4GroupSize % 4]) *
             float(kBiasedFp4Levels[get_4bit_code(block, k)] - kFp4LevelBias);
    }
  }
  __builtin_trap();
}

int get_max_lane_squared_norm(const int8_t* quantized, int width) {
  int maximum = 0;
  for (int block = 0; block < width; block += kQ8BlockColumns) {
    int sums[4] = {};
    for (int k = block; k < block + kQ8BlockColumns; k += 4) {
      for (int i = 0; i < 4; ++i) sums[i] += quantized[k + i] * quantized[k + i];
    }
    maximum = std::max({maximum, sums[0] + sums[1], sums[2] + sums[3]});
  }
  return maximum;
}

// Kernels::quantize(), except that it overwrites `weights`, and raises the scale that it returns
// until no lane exceeds kMaxQ8LaneSquaredNorm. That adds 0.4 to 1.3% to the mean squared error.
float quantize_q8_weights(const Kernels& kernels, const Rotation& rotation, float* weights,
                          float* scratch, int8_t* quantized) {
  const int width = rotation.width;
  float scale = kernels.quantize(rotation, weights, scratch, quantized).scale;
  int squared_norm = get_max_lane_squared_norm(quantized, width);
  if (squared_norm > kMaxQ8LaneSquaredNorm) kernels.rotate(rotation, weights, scratch);
  while (squared_norm > kMaxQ8LaneSquaredNorm && std::isfinite(scale)) {
    // The margin guarantees progress, whatever the rounding does.
    scale *= std::sqrt(float(squared_norm) / kMaxQ8LaneSquaredNorm) * 1.002f;
    for (int k = 0; k < width; ++k) quantized[k] = int8_t(std::lrint(scratch[k] / scale));
    squared_norm = get_max_lane_squared_norm(quantized, width);
  }
  return scale;
}

}  // namespace

void validate_weight_format(WeightFormat format) {
  switch (format) {
    case WeightFormat::kQ8:
    case WeightFormat::kQ4:
    case WeightFormat::kQ4Unrotated:
    case WeightFormat::kFp4:
    case WeightFormat::kBf16:
      return;
  }
  throw std::invalid_argument("unknown weight format " + std::to_string(int(format)));
}

WeightTile get_weight_tile(const Linear& layer, int index) {
  const uint8_t* bytes =
      layer.packed + get_packed_offset(layer.format, index * kWeightTileRows, layer.columns);
  return {bytes + kScaleBytes,
          reinterpret_cast<const float*>(bytes),
          layer.bias ? layer.bias + index * kWeightTileRows : nullptr,
          pad_width(layer.columns),
          layer.format,
          true};
}

void pack_rows(Processor& cpu, WeightFormat format, const float* weights, int rows, int columns,
               const float* balance, int first_row, uint8_t* packed) {
  validate_weight_format(format);
  const int width = pad_width(columns);
  // Random signs keep a vector's mean from concentrating in one element of its Hadamard transform.
  std::vector<float> activation_prescale(width), weight_prescale(width);
  std::mt19937 sign_generator;
  for (int column = 0; column < columns; ++column) {
    activation_prescale[column] = sign_generator() & 1 ? balance[column] : -balance[column];
    weight_prescale[column] = 1 / activation_prescale[column];
  }
  std::memcpy(packed, activation_prescale.data(), width * sizeof(float));

  const Rotation rotation = cpu.get_rotation(width, weight_prescale.data());
  std::atomic<bool> all_finite = true, all_representable = true;
  cpu.reserve_scratch((4 + (is_q4(format) ? kWeightTileRows : 0)) * width);
  cpu.pool.run("pack", ceil_div(rows, kWeightTileRows), [&](int task, int thread) {
    float *x = cpu.get_scratch(thread), *rotated = x + width, *transposed = x + 4 * width;
    uint8_t* tile = packed + get_packed_offset(format, first_row + task * kWeightTileRows, columns);
    auto* scales = reinterpret_cast<float*>(tile);
    for (int tile_row = 0, row = task * kWeightTileRows; tile_row < kWeightTileRows;
         ++tile_row, ++row) {
      std::fill_n(x, width, 0.0f);
      if (row < rows) std::copy_n(weights + size_t(row) * columns, columns, x);
      int non_finite_count = 0;
      for (int k = 0; k < width; ++k) non_finite_count += !(std::abs(x[k]) < 0x1p100f);
      if (non_finite_count) all_finite = false;

      switch (format) {
        case WeightFormat::kQ8: {
          auto* quantized = reinterpret_cast<int8_t*>(x + 3 * width);
          scales[tile_row] = quantize_q8_weights(cpu.kernels, rotation, x, rotated, quantized);
          store_q8_row(quantized, width, tile_row, tile + kScaleBytes);
          break;
        }
        case WeightFormat::kBf16: {
          auto* bfloat16_values = reinterpret_cast<uint16_t*>(tile + kScaleBytes) + tile_row * 2;
          for (int k = 0; k < width; ++k)
            bfloat16_values[k / 2 * 2 * kWeightTileRows + k % 2] = to_bfloat16(x[k]);
          scales[tile_row] = 1;
          break;
        }
        case WeightFormat::kQ4:
        case WeightFormat::kQ4Unrotated: {
          if (is_rotated(format)) cpu.kernels.rotate(rotation, x, rotated);
          const float* source = is_rotated(format) ? rotated : x;
          for (int k = 0; k < width; ++k) transposed[k * kWeightTileRows + tile_row] = source[k];
          break;
        }
        case WeightFormat::kFp4:
          if (non_finite_count || !pack_fp4_row(x, width, tile_row, tile))
            all_representable = false;
          break;
      }
    }
    if (is_q4(format)) cpu.kernels.pack_q4_tile(format, transposed, width, x, tile);
  });
  if (!all_finite) {
    throw std::invalid_argument("weights contains a value that is not finite, or exceeds 2^100");
  }
  if (!all_representable) {
    throw std::invalid_argument(
        "format fp4 requires weights that were dequantized from MXFP4 or NVFP4");
  }
}

void add_packed_row(const Kernels& kernels, const Linear& layer, Rotation rotation, int row,
                    float factor, float* scratch, float* sum) {
  const WeightTile tile = get_weight_tile(layer, row / kWeightTileRows);
  float *x = scratch, *ones = x + tile.width, *rotated = ones + tile.width;
  for (int k = 0; k < tile.width; ++k) x[k] = get_unscaled_weight(tile, row % kWeightTileRows, k);
  for (int k = 0; layer.common && k < layer.columns; ++k) sum[k] += layer.common[k] * factor;
  factor *= tile.scales[row % kWeightTileRows];
  if (!is_rotated(layer.format)) {
    for (int k = 0; k < layer.columns; ++k) sum[k] += x[k] * factor;
    return;
  }
  std::fill_n(ones, tile.width, 1.0f);
  const float* prescale = std::exchange(rotation.prescale, ones);
  kernels.rotate(rotation, x, rotated);  // Without the prescale, it is its own inverse.
  for (int k = 0; k < layer.columns; ++k) sum[k] += rotated[k] * prescale[k] * factor;
}

}  // namespace tiercel::cpu
