// The bf16 matmul with AVX512-BF16, which rounds the activations to bfloat16.
#include "backends/cpu/extensions/bf16_rounding.h"
#include "backends/cpu/matmul.h"

namespace tiercel::cpu {

extern const Kernels TIERCEL_BASE_TABLE;

namespace {

template <int kRowCount>
[[gnu::noinline, gnu::flatten]] void multiply_bf16_pairs(const WeightTile& tile, const int8_t* x,
                                                         size_t x_stride, Prefetcher prefetcher,
                                                         TileFloats* products) {
  static_assert(kRowCount * kTileVectors <= kAccumulatorCount);
  Floats sum[kRowCount][kTileVectors] = {};
  const uint8_t* pairs = tile.values;
#pragma GCC unroll 1
  for (int k = 0; k < tile.width; k += 2, pairs += kTileLineBytes) {
    prefetcher.advance<kTileLineBytes / kCacheLineBytes>();
    TileSums weights;
    unroll<kTileVectors>([&](int v) { weights[v] = load<Ints>(pairs + v * sizeof(Ints)); });
    unroll<kRowCount>([&](int row) {
      const Ints pair = splat(load<int32_t>(x + row * x_stride + 2 * k));
      unroll<kTileVectors>([&](int v) {
        sum[row][v] = _mm512_dpbf16_ps(sum[row][v], __m512bh(weights[v]), __m512bh(pair));
      });
    });
  }
  unroll<kRowCount>(
      [&](int row) { unroll<kTileVectors>([&](int v) { products[row][v] = sum[row][v]; }); });
}

[[gnu::flatten]] void dispatch_matmul(const WeightTile& tile, const QuantizedRows& x,
                                      const float* addend, Epilogue epilogue, float* out,
                                      size_t out_stride, PrefetchRange prefetch_range) {
  if (tile.format != WeightFormat::kBf16) {
    return TIERCEL_BASE_TABLE.matmul(tile, x, addend, epilogue, out, out_stride, prefetch_range);
  }
  const size_t line_count = size_t(tile.width) * 2 * kWeightTileRows / kCacheLineBytes;
  run_row_groups<TileFloats, kMicrokernelRows>(
      {tile, x, addend, epilogue, out, out_stride, prefetch_range}, line_count,
      [&](int first, int row_count, Prefetcher prefetcher, TileFloats* products) {
        dispatch_constant<kMicrokernelRows>(row_count, [&](auto count) {
          multiply_bf16_pairs<count()>(tile, x.values + first * x.stride, x.stride, prefetcher,
                                       products);
        });
      });
}

[[gnu::flatten]] void round_bf16_input(const float* values, int width, int8_t* out) {
  for (int i = 0; i < width; i += kLanes) store_bfloat16(out + 2 * i, load<Floats>(values + i));
}

}  // namespace

Kernels TIERCEL_MAKE_TABLE() {
  Kernels kernels = TIERCEL_BASE_TABLE;
  kernels.isa = TIERCEL_ISA_NAME;
  kernels.convert_bf16_input = round_bf16_input;
  kernels.matmul = dispatch_matmul;
  return kernels;
}

}  // namespace tiercel::cpu
