// The kernels of the 4-bit formats: packing q4, and the matmul of unrotated q4 and of fp4, whose
// inputs have a scale for each group.
#pragma once

#include "backends/cpu/rowwise.h"

namespace tiercel::cpu {
namespace {

constexpr int kQ4MicrokernelRows =
    kMicrokernelRows < kAccumulatorCount / 2 ? kMicrokernelRows : kAccumulatorCount / 2;
constexpr int kBlockColumns = 2 * kQ4GroupSize;

template <WeightFormat kFormat>
constexpr int kGroupSize = kFormat == WeightFormat::kFp4 ? kFp4GroupSize : kQ4GroupSize;

template <int kByte>
inline Floats extract_signed_byte(Ints words) {
  return to_floats(words << (24 - 8 * kByte) >> 24);
}

// Applies decode_fp4_scale() to one byte of each word.
template <int kByte>
inline Floats extract_fp4_scale(Ints words) {
  constexpr int kShift = kFp4ScaleShift - 8 * kByte;
  const Ints shifted = kShift > 0 ? words << (kShift & 31) : words >> (-kShift & 31);
  return Floats((shifted & 0xff << kFp4ScaleShift) | kFp4ScaleBaseBits);
}

// Each lane holds the grid of one row's group. A weight is step * (code - 8) + center.
struct QuantizationGrid {
  Floats step, center;

  // Returns code - 8 for the grid point nearest to `value`.
  Floats quantize(Floats value, Floats inverse_step) const {
    const Floats scaled = max(splat(-8.0f), (value - center) * inverse_step);
    return to_floats(round_to_int(-max(splat(-7.0f), -scaled)));
  }
};

// Returns one nibble of each byte at `address`, as the unsigned operand of dot_small().
template <WeightFormat kFormat>
inline Ints load_codes(const uint8_t* address, int nibble) {
  const Ints codes = load<Ints>(address) >> 4 * nibble & 0x0f0f0f0f;
  return kFormat == WeightFormat::kFp4 ? decode_fp4_codes(codes) : codes;
}

// Returns the grids of group kBlockGroup from a block's first line. fp4 has no `center_units`.
template <WeightFormat kFormat, int kBlockGroup>
inline QuantizationGrid load_grid(const uint8_t* header, const uint8_t* center_units) {
  const Ints words = load<Ints>(header);
  if constexpr (kFormat == WeightFormat::kFp4) {
    return {extract_fp4_scale<kBlockGroup>(words), Floats{}};
  } else {
    return {extract_signed_byte<2 * kBlockGroup>(words),
            extract_signed_byte<2 * kBlockGroup + 1>(words) * load<Floats>(center_units)};
  }
}

// Returns the small sum of `initial_sum` and the products of `codes` with the words at `x`.
template <int kWordCount>
inline Ints dot_words(Ints initial_sum, const int8_t* x, const Ints (&codes)[kWordCount]) {
  Ints sum[2] = {initial_sum};  // two dependency chains
  unroll<kWordCount>([&](int word) {
    sum[word % 2] = dot_small(sum[word % 2], splat(load<int32_t>(x + 4 * word)), codes[word]);
    if (word % 2) sum[0] = pin(sum[0]), sum[1] = pin(sum[1]);
  });
  return add_small(sum[0], sum[1]);
}

template <WeightFormat kFormat>
inline Floats add_group_product(Floats total, Ints small_sum, const QuantizationGrid& grid,
                                const GroupScale& x_scale) {
  if constexpr (kFormat != WeightFormat::kFp4) total = fma(grid.center, splat(x_scale.sum), total);
  return fma(to_floats(widen_small_sums(small_sum)) * grid.step, splat(x_scale.scale), total);
}

// products[row] = x[row] . tile, before the tile's scales are applied.
template <WeightFormat kFormat, int kRowCount>
[[gnu::noinline, gnu::flatten]] void multiply_4bit_tile(const WeightTile& tile, const int8_t* x,
                                                        size_t x_stride, Prefetcher prefetcher,
                                                        TileFloats* products) {
  constexpr bool kIsFp4 = kFormat == WeightFormat::kFp4;
  constexpr int kGroupLines = kGroupSize<kFormat> / 8;
  constexpr int kVectorCount = get_slice_vector_count(2 * kRowCount);
  constexpr int kCacheLineCount =
      (kVectorCount * sizeof(Ints) + kCacheLineBytes - 1) / kCacheLineBytes;
  const auto get_group_scales = [&](int row) {
    return reinterpret_cast<const GroupScale*>(x + row * x_stride + tile.width);
  };
  for (int first = 0; first < kTileVectors; first += kVectorCount) {
    Floats total[kRowCount][kVectorCount] = {};
    const uint8_t* block = tile.values + (kIsFp4 ? 0 : kTileLineBytes) + first * sizeof(Ints);
    for (int k = 0; k < tile.width; k += kBlockColumns, block += kQ4BlockBytes) {
      prefetcher.advance<kCacheLineCount>();
      unroll<kBlockColumns / kGroupSize<kFormat>>(
          [&](auto block_group) __attribute__((always_inline)) {
            const int group = k / kGroupSize<kFormat> + block_group;
            Ints sum[kRowCount][kVectorCount];
            unroll<kRowCount>([&](int row) {
              unroll<kVectorCount>(
                  [&](int v) { sum[row][v] = splat(get_group_scales(row)[group].offset); });
            });
#pragma GCC unroll 1
            for (int line = 0; line < kGroupLines; ++line) {
              prefetcher.advance<kCacheLineCount>();
              const uint8_t* codes =
                  block + (1 + kGroupLines * block_group + line) * kTileLineBytes;
              unroll<2>([&](int nibble) __attribute__((always_inline)) {
                Ints quantized[kVectorCount];
                unroll<kVectorCount>([&](int v) {
                  quantized[v] = load_codes<kFormat>(codes + v * sizeof(Ints), nibble);
                });
                unroll<kRowCount>([&](int row) {
                  const int8_t* x_address =
                      x + row * x_stride + group * kGroupSize<kFormat> + 8 * line + 4 * nibble;
                  const Ints x_bytes = splat(load<int32_t>(x_address));
                  unroll<kVectorCount>(
                      [&](int v) { sum[row][v] = dot_small(sum[row][v], x_bytes, quantized[v]); });
                });
              });
            }
            unroll<kVectorCount>([&](int v) __attribute__((always_inline)) {
              const auto grid = load_grid<kFormat, block_group>(
                  block + v * sizeof(Ints), tile.values + (first + v) * sizeof(Ints));
              unroll<kRowCount>([&](int row) {
                total[row][v] = add_group_product<kFormat>(total[row][v], sum[row][v], grid,
                                                           get_group_scales(row)[group]);
              });
            });
          });
    }
    unroll<kRowCount>([&](int row) {
      unroll<kVectorCount>([&](int v) { products[row][first + v] = total[row][v]; });
    });
  }
}

// Gives the same bits as multiply_4bit_tile(), but keeps a group's codes in registers, and the sums
// in L1. That unpacks each code once for all the rows.
template <WeightFormat kFormat>
[[gnu::noinline, gnu::flatten]] void multiply_4bit_rows(const WeightTile& tile, const int8_t* x,
                                                        size_t x_stride, int row_count,
                                                        Prefetcher prefetcher,
                                                        TileFloats* products) {
  constexpr bool kIsFp4 = kFormat == WeightFormat::kFp4;
  constexpr int kWords = kGroupSize<kFormat> / 4,
                kBlockGroups = kBlockColumns / kGroupSize<kFormat>;
  constexpr int kGroupPrefetchCount = kQ4BlockBytes / kCacheLineBytes / kBlockGroups;
  const uint8_t* const values = tile.values;
  const int width = tile.width;
  accumulate_in_l1(row_count, products, [&](auto count, TileFloats* totals) {
    const uint8_t* block = values + (kIsFp4 ? 0 : kTileLineBytes);
    for (int k = 0; k < width; k += kBlockColumns, block += kQ4BlockBytes) {
      unroll<kBlockGroups>([&](auto block_group) {
        const int group = k / kGroupSize<kFormat> + block_group,
                  column = group * kGroupSize<kFormat>;
        const ptrdiff_t scale_offset = width + group * sizeof(GroupScale) - column;
        prefetcher.advance<kGroupPrefetchCount % kTileVectors>();
#pragma GCC unroll 1
        for (int v = 0; v < kTileVectors; ++v) {
          prefetcher.advance<kGroupPrefetchCount / kTileVectors>();
          const uint8_t* vector = block + v * sizeof(Ints);
          Ints codes[kWords];
          unroll<kWords>([&](int word) {
            codes[word] = load_codes<kFormat>(
                vector + (1 + (kWords * block_group + word) / 2) * kTileLineBytes, word % 2);
          });
          const auto grid = load_grid<kFormat, block_group>(vector, values + v * sizeof(Ints));
          for_each_row(
              x + column, x_stride, count, totals, [&](const int8_t* row, TileFloats& total) {
                const auto& x_scale = *reinterpret_cast<const GroupScale*>(row + scale_offset);
                const Ints sum = dot_words(splat(x_scale.offset), row, codes);
                total[v] = add_group_product<kFormat>(total[v], sum, grid, x_scale);
              });
        }
      });
    }
  });
}

template <WeightFormat kFormat>
[[gnu::flatten]] void quantize_4bit_input(const float* values, int width, int8_t* out) {
  constexpr bool kIsFp4 = kFormat == WeightFormat::kFp4;
  constexpr int kGroupVectors = kGroupSize<kFormat> / kLanes,
                kCodeBias = kIsFp4 ? kFp4LevelBias : 8;
  auto* scales = reinterpret_cast<GroupScale*>(out + width);
  constexpr int kVectorCount = kWidthAlignment / kLanes;
  static_assert(kWidthAlignment % kBlockColumns == 0, "a row must be whole blocks");
  for (int block = 0; block < width; block += kWidthAlignment) {
    Ints quantized[kVectorCount];
    unroll<kWidthAlignment / kGroupSize<kFormat>>([&](int group) {
      const float* x = values + block + group * kGroupSize<kFormat>;
      Floats abs_max = splat(0x1p-40f), total = {};
      unroll<kGroupVectors>([&](int v) {
        abs_max = max(abs_max, abs(load<Floats>(x + v * kLanes)));
        total += load<Floats>(x + v * kLanes);  // This also propagates a NaN to the result.
      });
      abs_max = max_lanes(abs_max);
      Ints sum = {};
      unroll<kGroupVectors>([&](int v) {
        sum += quantized[group * kGroupVectors + v] =
            round_to_int(load<Floats>(x + v * kLanes) * (127.0f / abs_max));
      });
      const float value_sum = sum_lanes(total)[0];
      // fp4's matmul does not read the sum, so its scale carries the NaN.
      const float scale = abs_max[0] / 127.0f + (kIsFp4 ? value_sum - value_sum : 0);
      *scales++ = {scale, to_small_sum(-kCodeBias * sum_lanes(sum)[0]), value_sum};
    });
    unroll<kVectorCount / 4>([&](int i) {
      const Ints* parts = quantized + 4 * i;
      store(out + block + i * sizeof(Ints),
            pack_bytes<true>(parts[0], parts[1], parts[2], parts[3]));
    });
  }
}

// Tries grids that divide the values' range into `step_count` steps, refits each by least squares,
// and returns the best. The integer step counts recover the grid of weights that were already
// 4-bit. No operation is fused, so every instruction set gives the same result.
inline QuantizationGrid fit_grid(const float* values) {
  const auto load_value = [&](int i) { return load<Floats>(values + i * kWeightTileRows); };
  Floats max_value = load_value(0), min_value = max_value, total = {};
  for (int i = 0; i < kQ4GroupSize; ++i) {
    max_value = max(max_value, load_value(i));
    min_value = -max(-min_value, -load_value(i));
    total += load_value(i);
  }
  const Floats mean = total / float(kQ4GroupSize);
  const Floats range = max(max_value - min_value, splat(0x1p-60f));
  QuantizationGrid best{Floats{}, mean};
  Floats best_error_reduction = {};
  constexpr struct {
    float step_count, steps_below;  // `steps_below` of the steps are below code 0.
  } kCandidates[] = {{15, 0},      {14, 0},      {13, 0},    {12, 0},       {11, 0},
                     {10, 0},      {9, 0},       {14.5f, 0}, {14.5f, -.5f}, {15.4f, 0},
                     {15.4f, .4f}, {15.8f, .4f}, {16, 0},    {16, 1},       {16.5f, .75f},
                     {15, .3f},    {15, -.3f},   {17, 1},    {8, 0}};
  for (const auto [step_count, steps_below] : kCandidates) {
    const Floats step = range / step_count, inverse = step_count / range;
    const QuantizationGrid candidate{step, min_value + step * (8 + steps_below)};
    Floats sum = {}, sum_of_squares = {}, covariance = {};
    for (int i = 0; i < kQ4GroupSize; ++i) {
      const Floats code = candidate.quantize(load_value(i), inverse);
      sum += code, sum_of_squares += code * code, covariance += code * (load_value(i) - mean);
    }
    const Floats slope =
        covariance / max(sum_of_squares - sum * sum / float(kQ4GroupSize), splat(0.5f));
    const auto is_better = slope * covariance > best_error_reduction;
    best_error_reduction = is_better ? slope * covariance : best_error_reduction;
    best.step = is_better ? slope : best.step;
    best.center = is_better ? mean - slope * sum / float(kQ4GroupSize) : best.center;
  }
  return best;
}

// Returns the best of the grids near the values' range whose points are all int8 multiples of
// `unit`.
inline QuantizationGrid fit_int8_grid(const float* values, Floats unit) {
  constexpr int kMaxCenterOffset = 4;  // about half of a typical step
  const auto clamp = [](Floats x, Floats low, Floats high) {
    return to_floats(round_to_int(-max(-max(x, low), -high)));
  };
  Floats scaled[kQ4GroupSize], max_value = splat(-kInfinity), min_value = splat(kInfinity);
  for (int i = 0; i < kQ4GroupSize; ++i) {
    scaled[i] = load<Floats>(values + i * kWeightTileRows) / unit;
    max_value = max(max_value, scaled[i]);
    min_value = -max(-min_value, -scaled[i]);
  }
  QuantizationGrid best{};
  Floats best_error = splat(kInfinity);
  for (int step_offset = -1; step_offset <= 1; ++step_offset) {
    const Floats step = clamp((max_value - min_value) / 15.2f + float(step_offset), splat(1.0f),
                              splat(255.0f / 15));
    const Floats inverse = 1.0f / step, middle = (max_value + min_value + step) * 0.5f;
    for (int offset = -kMaxCenterOffset; offset <= kMaxCenterOffset; ++offset) {
      const QuantizationGrid candidate{
          step, clamp(middle + float(offset), 8 * step - 128, 127 - 7 * step)};
      Floats error = {};
      for (const Floats value : scaled) {
        const Floats difference =
            candidate.quantize(value, inverse) * step - (value - candidate.center);
        error += difference * difference;
      }
      const auto is_better = error < best_error;
      best_error = is_better ? error : best_error;
      best.step = is_better ? step : best.step;
      best.center = is_better ? candidate.center : best.center;
    }
  }
  return {best.step * unit, best.center * unit};
}

[[gnu::flatten]] void pack_q4_tile(WeightFormat format, const float* columns, int width,
                                   float* scratch, uint8_t* tile) {
  auto* grids = reinterpret_cast<QuantizationGrid*>(scratch);
  for (int lane = 0; lane < kWeightTileRows; lane += kLanes) {
    Floats step_unit = splat(0x1p-60f), center_unit = step_unit;
    const auto get_group = [&](int group) {
      return columns + group * kQ4GroupSize * kWeightTileRows + lane;
    };
    if (format == WeightFormat::kQ4) {
      for (int k = 0; k < width; ++k)
        step_unit =
            max(step_unit, abs(load<Floats>(columns + k * kWeightTileRows + lane)) / 127.0f);
      center_unit = step_unit;
      for (int group = 0; group < width / kQ4GroupSize; ++group)
        grids[group] = fit_int8_grid(get_group(group), step_unit);
    } else {
      for (int group = 0; group < width / kQ4GroupSize; ++group) {
        grids[group] = fit_grid(get_group(group));
        step_unit = max(step_unit, grids[group].step / 127.0f);
        center_unit = max(center_unit, abs(grids[group].center) / 127.0f);
      }
      step_unit = max(step_unit, center_unit * 0x1p-20f);
    }
    uint8_t* out = tile + lane * sizeof(float);
    store(out, step_unit);
    store(out + kTileLineBytes, center_unit / step_unit);
    out += 2 * kTileLineBytes;
    for (int pair = 0; pair < width / kQ4GroupSize; pair += 2, out += kQ4BlockBytes) {
      Ints header = {};
      for (int half = 0; half < 2; ++half) {
        const Ints step = round_to_int(max(grids[pair + half].step / step_unit, splat(1.0f)));
        const Ints center = round_to_int(grids[pair + half].center / center_unit);
        header |= (step | (center & 0xff) << 8) << 16 * half;
        const QuantizationGrid grid{to_floats(step) * step_unit, to_floats(center) * center_unit};
        const float* values = get_group(pair + half);
        for (int word = 0; word < 4; ++word) {
          Ints codes = {};
          for (int i = 0; i < 8; ++i) {
            const Floats value = load<Floats>(values + (8 * word + i) * kWeightTileRows);
            codes |= (round_to_int(grid.quantize(value, 1.0f / grid.step)) + 8)
                     << (i % 4 * 8 + i / 4 * 4);
          }
          store(out + (1 + 4 * half + word) * kTileLineBytes, codes);
        }
      }
      store(out, header);
    }
  }
}

}  // namespace
}  // namespace tiercel::cpu
