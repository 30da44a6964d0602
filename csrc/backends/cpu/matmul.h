// Kernels::matmul and its epilogues.
#pragma once

#include <type_traits>

#include "backends/activation_coefficients.h"
#include "backends/cpu/q4_int8.h"

#ifdef TIERCEL_ISA_HAS_SMALL_SUMS
#include "backends/cpu/q8_small_sums.h"
#endif

namespace tiercel::cpu {
namespace {

// Returns x times the probability whose base-2 log-odds are `log_odds`.
inline Floats multiply_by_sigmoid(Floats x, Floats log_odds) {
  return x / (1.0f + exp2<3>(-max(log_odds, splat(-100.0f))));
}

inline Floats silu(Floats x) { return multiply_by_sigmoid(x, x * kSiluCoefficient0); }

inline Floats gelu(Floats x) {
  const Floats square = -max(-x * x, splat(-kGeluMaxSquare));
  const Floats slope = fma(splat(kGeluCoefficient2), square, splat(kGeluCoefficient1));
  return multiply_by_sigmoid(x, x * fma(slope, square, splat(kGeluCoefficient0)));
}

inline Floats gelu_tanh(Floats x) {
  return multiply_by_sigmoid(
      x, x * fma(x * x, splat(kGeluTanhCoefficient1), splat(kGeluTanhCoefficient0)));
}

[[gnu::flatten]] void apply_geglu(const float* gate_up, int padded_width, float* out) {
  constexpr int kHalfTile = kWeightTileRows / 2;
  for (int i = 0; i < padded_width; i += kLanes) {
    const float* gates = gate_up + i / kHalfTile * kWeightTileRows + i % kHalfTile;
    store(out + i, gelu_tanh(load<Floats>(gates)) * load<Floats>(gates + kHalfTile));
  }
}

// max() returns its second argument if either is NaN, so a NaN propagates.
inline Floats clamped_swiglu(Floats gate, Floats up) {
  const Floats lower_limit = splat(-kClampedSwiGluLimit);
  gate = -max(lower_limit, -gate);
  up = max(lower_limit, -max(lower_limit, -up));
  return multiply_by_sigmoid(gate, gate * kClampedSwiGluCoefficient0) * (up + 1.0f);
}

// get_product(row, v) returns vector v of a row's product with the tile, before any scale is
// applied.
template <class GetProduct, class GetRowScale>
inline void apply_epilogue(const WeightTile& tile, int row_count, GetProduct get_product,
                           GetRowScale get_row_scale, const float* addend, Epilogue epilogue,
                           float* out, size_t out_stride) {
  TileFloats scales, bias;
  unroll<kTileVectors>([&](int v) {
    scales[v] = load<Floats>(tile.scales + v * kLanes);
    bias[v] = tile.bias ? load<Floats>(tile.bias + v * kLanes) : splat(-0.0f);
  });
  const auto write_rows = [&](auto vector_count, auto get_result) {
    for (int row = 0; row < row_count; ++row, out += out_stride) {
      TileFloats x;
      const float row_scale = get_row_scale(row);
      unroll<kTileVectors>(
          [&](int v) { x[v] = fma(get_product(row, v) * scales[v], splat(row_scale), bias[v]); });
      if (addend)
        unroll<kTileVectors>(
            [&](int v) { x[v] += load<Floats>(addend + row * kWeightTileRows + v * kLanes); });
      unroll<vector_count()>([&](int v) { store(out + v * kLanes, get_result(x, v)); });
    }
  };
  constexpr std::integral_constant<int, kTileVectors> kAllVectors;
  constexpr std::integral_constant<int, kTileVectors / 2> kHalfVectors;
  switch (epilogue) {
    case Epilogue::kStore:
      return write_rows(kAllVectors, [](auto& x, int v) { return x[v]; });
    case Epilogue::kAccumulate:
      return write_rows(kAllVectors,
                        [&](auto& x, int v) { return load<Floats>(out + v * kLanes) + x[v]; });
    case Epilogue::kGelu:
      return write_rows(kAllVectors, [](auto& x, int v) { return gelu(x[v]); });
    case Epilogue::kGeluTanh:
      return write_rows(kAllVectors, [](auto& x, int v) { return gelu_tanh(x[v]); });
    case Epilogue::kSwiGlu:
      return write_rows(kHalfVectors,
                        [&](auto& x, int v) { return silu(x[v]) * x[v + kHalfVectors]; });
    case Epilogue::kGeGlu:
      return write_rows(kHalfVectors,
                        [&](auto& x, int v) { return gelu_tanh(x[v]) * x[v + kHalfVectors]; });
    case Epilogue::kExactGeGlu:
      return write_rows(kHalfVectors,
                        [&](auto& x, int v) { return gelu(x[v]) * x[v + kHalfVectors]; });
    case Epilogue::kClampedSwiGlu:
      return write_rows(kHalfVectors,
                        [&](auto& x, int v) { return clamped_swiglu(x[v], x[v + kHalfVectors]); });
  }
}

inline void multiply_q8_row(const WeightTile& tile, const int8_t* x, RowScale scale,
                            TileSums& sums) {
  TileSums sum;
  unroll<kTileVectors>([&](int v) { sum[v] = kZeroPoint ? splat(scale.offset) : Ints{}; });
  stream_columns<4, 4>(tile, [&](int column, Prefetcher prefetcher) {
    prefetcher.advance<kTileLineBytes / kCacheLineBytes>();
    const uint8_t* line = tile.values + size_t(column) * kWeightTileRows;
    const Ints x_bytes = splat(load<int32_t>(x + column));
    unroll<kTileVectors>([&](int v) {
      sum[v] = dot_biased(sum[v], prepare_operand(load<Ints>(line + v * sizeof(Ints))), x_bytes);
    });
  });
  unroll<kTileVectors>([&](int v) { sums[v] = sum[v]; });
}

template <int kRowCount>
[[gnu::noinline, gnu::flatten]] void multiply_q8_tile(const WeightTile& tile,
                                                      const QuantizedRows& x, int first,
                                                      Prefetcher prefetcher, TileSums* sums) {
  const int8_t* values = x.values + first * x.stride;
  // Several streams have been measured only with 256-bit vectors. A LoRA tile is not padded.
  if (kRowCount == 1 && kLanes == 8 && tile.width % kWidthAlignment == 0) {
    return multiply_q8_row(tile, values, x.scales[first], *sums);
  }
  multiply_tile<kRowCount, Operands::kBiasedByInt8>(tile.values, tile.width, values, x.stride,
                                                    x.scales + first, prefetcher, sums);
}

template <int kRowCount>
[[gnu::noinline, gnu::flatten]] void multiply_bf16_tile(const WeightTile& tile, const int8_t* x,
                                                        size_t x_stride, Prefetcher prefetcher,
                                                        TileFloats* products) {
  constexpr int kVectorCount = get_slice_vector_count(kRowCount);
  for (int first = 0; first < kTileVectors; first += kVectorCount) {
    Floats sum[kRowCount][kVectorCount] = {};
    const uint8_t* pairs = tile.values + first * sizeof(Ints);
#pragma GCC unroll 1
    for (int k = 0; k < tile.width; k += 2, pairs += kTileLineBytes) {
      prefetcher.advance<(kVectorCount * sizeof(Ints) + kCacheLineBytes - 1) / kCacheLineBytes>();
      unroll<2>([&](int is_odd) __attribute__((always_inline)) {
        Floats weights[kVectorCount];
        unroll<kVectorCount>([&](int v) {
          const Ints bits = load<Ints>(pairs + v * sizeof(Ints));
          weights[v] = Floats(is_odd ? bits & ~0xffff : bits << 16);
        });
        unroll<kRowCount>([&](int row) {
          const Floats value =
              splat(load<float>(x + row * x_stride + (k + is_odd) * sizeof(float)));
          unroll<kVectorCount>([&](int v) { sum[row][v] = fma(weights[v], value, sum[row][v]); });
        });
      });
    }
    unroll<kRowCount>([&](int row) {
      unroll<kVectorCount>([&](int v) { products[row][first + v] = sum[row][v]; });
    });
  }
}

// The arguments of Kernels::matmul.
struct MatmulTask {
  const WeightTile& tile;
  const QuantizedRows& x;
  const float* addend;
  Epilogue epilogue;
  float* out;
  size_t out_stride;
  PrefetchRange prefetch_range;
};

// Writes the output of `row_count` rows from `first`. Integer sums still lack their rows' scales.
template <class Sums>
[[gnu::noinline, gnu::flatten]] void write_results(const MatmulTask& task, int first, int row_count,
                                                   const Sums* sums) {
  const RowScale* scales = task.x.scales + first;
  apply_epilogue(
      task.tile, row_count,
      [&](int row, int v) { return __builtin_convertvector(sums[row][v], Floats); },
      [&](int row) { return std::is_same_v<Sums, TileSums> ? scales[row].scale : 1; },
      task.addend ? task.addend + first * kWeightTileRows : nullptr, task.epilogue,
      task.out + first * task.out_stride, task.out_stride);
}

// Runs a task in groups of at most kMaxGroupRows. multiply(first, row_count, prefetcher, sums)
// computes a group's sums, and advances the prefetcher once for each of the tile's `line_count`
// cache lines.
template <class Sums, int kMaxGroupRows, class Multiply>
[[gnu::noinline, gnu::flatten]] void run_row_groups(const MatmulTask& task, size_t line_count,
                                                    Multiply multiply) {
  // Each group of rows prefetches an equal part of the range, so memory access overlaps arithmetic.
  const size_t group_prefetch_bytes =
      task.prefetch_range.size / count_row_groups(task.x.row_count, kMaxGroupRows);
  Prefetcher prefetcher{task.prefetch_range.begin,
                        (group_prefetch_bytes + line_count - 1) / line_count};
  const int out_line_count =
      (task.epilogue >= Epilogue::kSwiGlu ? kWeightTileRows / 2 : kWeightTileRows) * sizeof(float) /
      kCacheLineBytes;
  Sums sums[kMaxGroupRows];
  for_each_row_group(task.x.row_count, kMaxGroupRows, [&](int row_count, int first) {
    // Another core may own the output's cache lines. The multiplication hides the transfer's
    // latency.
    for (int row = first; row < first + row_count; ++row) {
      for (int line = 0; line < out_line_count; ++line)
        __builtin_prefetch(task.out + row * task.out_stride + line * 16, 1);
    }
    multiply(first, row_count, prefetcher, sums);
    write_results(task, first, row_count, sums);
    prefetcher.next += group_prefetch_bytes;
  });
}

inline size_t count_4bit_lines(int width) {
  return size_t(width) / kBlockColumns * kQ4BlockBytes / kCacheLineBytes;
}

inline void multiply_q8_rows(const WeightTile& tile, const QuantizedRows& x, int first,
                             int row_count, Prefetcher prefetcher, TileSums* sums) {
  dispatch_constant<kMicrokernelRows>(
      row_count, [&](auto count) { multiply_q8_tile<count()>(tile, x, first, prefetcher, sums); });
}

inline void run_q8_matmul(const MatmulTask& task) {
  const WeightTile& tile = task.tile;
  const QuantizedRows& x = task.x;
  const size_t line_count = size_t(tile.width) * kWeightTileRows / kCacheLineBytes;
#ifdef TIERCEL_ISA_HAS_SMALL_SUMS
  // One row is bound by memory, and a pass over its corrections would leave the memory idle.
  if (tile.is_packed && x.row_count > 1) {
    return run_row_groups<TileSums, kMaxL1Rows>(
        task, line_count, [&](int first, int row_count, Prefetcher prefetcher, TileSums* sums) {
          multiply_split_rows(tile, x.values + first * x.stride, x.stride, row_count, prefetcher,
                              sums);
        });
  }
#endif
  run_row_groups<TileSums, kMicrokernelRows>(
      task, line_count, [&](int first, int row_count, Prefetcher prefetcher, TileSums* sums) {
        multiply_q8_rows(tile, x, first, row_count, prefetcher, sums);
      });
}

// sums[row] = x[first + row] . tile for a rotated q4 tile, which is expanded to q8 in panels that
// fit in L1.
[[gnu::noinline]] inline void multiply_expanded_q4(const WeightTile& tile, const QuantizedRows& x,
                                                   int first, int row_count, Prefetcher prefetcher,
                                                   TileSums* sums) {
  constexpr int kPanelColumns = 384;
  alignas(kCacheLineBytes) uint8_t panel[kPanelColumns * kWeightTileRows];
  // multiply_q8_rows() advances the prefetcher once for each column, in each group of rows.
  const size_t column_bytes = prefetcher.stride * count_4bit_lines(tile.width) / tile.width;
  prefetcher.stride = column_bytes / count_row_groups(row_count) + 1;
  constexpr RowScale kZeroOffsets[kMicrokernelRows] = {};
  for (int row = 0; row < row_count; ++row)
    unroll<kTileVectors>([&](int v) { sums[row][v] = splat(x.scales[first + row].offset); });
  for (int k = 0; k < tile.width; k += kPanelColumns) {
    const int width = min_int(kPanelColumns, tile.width - k);
    expand_q4_columns(tile, k, width, panel);
    for_each_row_group(row_count, kMicrokernelRows, [&](int count, int offset) {
      TileSums panel_sums[kMicrokernelRows];
      multiply_q8_rows({panel, tile.scales, nullptr, width},
                       {x.values + (first + offset) * x.stride + k, kZeroOffsets, x.stride, count},
                       0, count, prefetcher, panel_sums);
      prefetcher.next += prefetcher.stride * width;
      for (int row = 0; row < count; ++row)
        unroll<kTileVectors>([&](int v) { sums[offset + row][v] += panel_sums[row][v]; });
    });
  }
}

inline void run_rotated_q4_matmul(const MatmulTask& task) {
  constexpr int kMaxExpandedRows = 96;
  const QuantizedRows& x = task.x;
  const size_t line_count = count_4bit_lines(task.tile.width);
  if (!kHasSmallSums && x.row_count > kMicrokernelRows) {
    return run_row_groups<TileSums, kMaxExpandedRows>(
        task, line_count, [&](int first, int row_count, Prefetcher prefetcher, TileSums* sums) {
          multiply_expanded_q4(task.tile, x, first, row_count, prefetcher, sums);
        });
  }
  run_row_groups<TileSums, kMaxL1Rows>(
      task, line_count, [&](int first, int row_count, Prefetcher prefetcher, TileSums* sums) {
        multiply_q4_rows(task.tile, x.values + first * x.stride, x.stride, row_count, prefetcher,
                         sums);
      });
}

template <WeightFormat kFormat>
inline void run_float_matmul(const MatmulTask& task) {
  constexpr bool kIsBf16 = kFormat == WeightFormat::kBf16;
  constexpr int kMaxGroupRows = kIsBf16 ? kMicrokernelRows : kQ4MicrokernelRows;
  const WeightTile& tile = task.tile;
  const size_t line_count = kIsBf16 ? size_t(tile.width) * 2 * kWeightTileRows / kCacheLineBytes
                                    : count_4bit_lines(tile.width);
  // This has been measured only on AVX2. With a dot-product instruction, its loads would limit a
  // larger batch.
  if constexpr (!kIsBf16 && kLanes == 8) {
    if (kHasSmallSums || task.x.row_count <= kMaxGroupRows) {
      return run_row_groups<TileFloats, kMaxL1Rows>(
          task, line_count, [&](int first, int row_count, Prefetcher prefetcher, TileFloats* sums) {
            multiply_4bit_rows<kFormat>(tile, task.x.values + first * task.x.stride, task.x.stride,
                                        row_count, prefetcher, sums);
          });
    }
  }
  run_row_groups<TileFloats, kMaxGroupRows>(
      task, line_count, [&](int first, int row_count, Prefetcher prefetcher, TileFloats* sums) {
        const int8_t* x = task.x.values + first * task.x.stride;
        dispatch_constant<kMaxGroupRows>(row_count, [&](auto count) {
          if constexpr (kIsBf16) {
            multiply_bf16_tile<count()>(tile, x, task.x.stride, prefetcher, sums);
          } else {
            multiply_4bit_tile<kFormat, count()>(tile, x, task.x.stride, prefetcher, sums);
          }
        });
      });
}

void matmul(const WeightTile& tile, const QuantizedRows& x, const float* addend, Epilogue epilogue,
            float* out, size_t out_stride, PrefetchRange prefetch_range) {
  const MatmulTask task{tile, x, addend, epilogue, out, out_stride, prefetch_range};
  switch (tile.format) {
    case WeightFormat::kQ8:
      return run_q8_matmul(task);
    case WeightFormat::kQ4:
      return run_rotated_q4_matmul(task);
    case WeightFormat::kQ4Unrotated:
      return run_float_matmul<WeightFormat::kQ4Unrotated>(task);
    case WeightFormat::kFp4:
      return run_float_matmul<WeightFormat::kFp4>(task);
    case WeightFormat::kBf16:
      return run_float_matmul<WeightFormat::kBf16>(task);
  }
  __builtin_trap();
}

// A kernel reads a tile in slices if the sums of all its rows do not fit in registers.
int get_max_streaming_rows(WeightFormat format) {
  const bool has_sums_in_registers =
      format == WeightFormat::kBf16 || (format == WeightFormat::kQ8 && !kHasSmallSums);
  return has_sums_in_registers ? kAccumulatorCount / kTileVectors : kMaxStreamingRows;
}

[[gnu::flatten]] void extend_input(WeightFormat format, int width, int8_t* row) {
  if (format == WeightFormat::kQ4) return append_group_sums(width, row);
#ifdef TIERCEL_ISA_HAS_SMALL_SUMS
  split_q8_input(width, row);
#endif
}

size_t get_input_extension_bytes(WeightFormat format, int width) {
  if (format == WeightFormat::kQ4) return width / kQ4GroupSize * sizeof(int32_t);
#ifdef TIERCEL_ISA_HAS_SMALL_SUMS
  return SplitLayout(width).end - width;
#else
  return 0;
#endif
}

[[gnu::flatten]] void dot_rows(const uint8_t* rows, int count, int width, const int8_t* x,
                               int32_t offset, float* out) {
  for (int first = 0; first < count; first += 4, rows += 4 * width) {
    Ints sums[4] = {};
    for (int k = 0; k < width; k += sizeof(Ints)) {
      const Ints bytes = load<Ints>(x + k);
      unroll<4>([&](int i) {
        sums[i] = dot_biased(sums[i], prepare_operand(load<Ints>(rows + i * width + k)), bytes);
      });
    }
    unroll<4>([&](int i) { out[first + i] = float(sum_lanes(sums[i])[0] + offset); });
  }
}

}  // namespace
}  // namespace tiercel::cpu
