// The int8 microkernel, which is shared by matmul and by both matrix products of attention.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/vec.h"

namespace tiercel::cpu {
namespace {

constexpr int kTileVectors = kWeightTileRows / kLanes;
constexpr int kTileLineBytes = kWeightTileRows * 4;  // one 32-bit word for each row of a tile

using TileSums = Ints[kTileVectors];
using TileFloats = Floats[kTileVectors];

// Prefetches a range of memory into L2. Prefetching into L1 would occupy the fill buffers that the
// loads need.
struct Prefetcher {
  const uint8_t* next;
  size_t stride;

  template <int kPrefetchCount>
  void advance() {
    unroll<kPrefetchCount>([&](int) {
      __builtin_prefetch(next, 0, 2);
      next += stride;
    });
  }
};

// Returns the vectors in the widest slice of a tile whose sums for `row_count` rows fit in
// registers.
constexpr int get_slice_vector_count(int row_count, int vector_count = kTileVectors) {
  while (vector_count * row_count > kAccumulatorCount) vector_count /= 2;
  return vector_count;
}

enum class Operands {
  kBiasedByInt8,    // The tile holds value + 128, and each sum starts at scales[row].offset.
  kInt8ByUnsigned,  // The tile holds int8, and x is in [0, kMaxUnsignedOperand].
};

// sums[row][column] = x[row][0:depth] . tile[column], where tile is [depth / 4][kColumnCount][4].
// Issues about one prefetch for each cache line of the tile.
template <int kRowCount, Operands kOperands, int kColumnCount = kWeightTileRows>
[[gnu::always_inline]] inline void multiply_tile(const uint8_t* tile, int depth, const int8_t* x,
                                                 size_t x_stride, const RowScale* scales,
                                                 Prefetcher& prefetcher, TileSums* sums) {
  constexpr int kVectorCount = get_slice_vector_count(kRowCount, kColumnCount / kLanes);
  constexpr int kCacheLineCount =
      (kVectorCount * sizeof(Ints) + kCacheLineBytes - 1) / kCacheLineBytes;
  constexpr bool kIsBiased = kOperands == Operands::kBiasedByInt8;
  // AVX2's 16 registers cannot hold the sums, every vector of the tile and one row's input.
  constexpr bool kHoldsInputs =
      kLanes == 8 && kRowCount > 1 && (kRowCount + 1) * kVectorCount >= 16;

  for (int first = 0; first < kColumnCount / kLanes; first += kVectorCount) {
    Ints sum[kRowCount][kVectorCount];
    unroll<kRowCount>([&](int row) {
      const Ints initial_sum = kIsBiased && kZeroPoint ? splat(scales[row].offset) : Ints{};
      unroll<kVectorCount>([&](int v) { sum[row][v] = initial_sum; });
    });
    const uint8_t* columns = tile + first * sizeof(Ints);
#pragma GCC unroll 1
    for (int k = 0; k < depth; k += 4, columns += 4 * kColumnCount) {
      prefetcher.advance<kCacheLineCount>();
      const auto load_bytes = [&](int v) { return load<Ints>(columns + v * sizeof(Ints)); };
      const auto load_input = [&](int row) { return splat(load<int32_t>(x + row * x_stride + k)); };
      const auto add_product = [&](Ints& total, Ints bytes, Ints x_bytes) {
        total = kIsBiased ? dot_biased(total, prepare_operand(bytes), x_bytes)
                          : dot_unsigned(total, bytes, x_bytes);
      };
      if constexpr (kHoldsInputs) {
        Ints inputs[kRowCount];
        unroll<kRowCount>([&](int row) { inputs[row] = load_input(row); });
        unroll<kVectorCount>([&](int v) {
          const Ints bytes = load_bytes(v);
          unroll<kRowCount>([&](int row) { add_product(sum[row][v], bytes, inputs[row]); });
        });
      } else {
        Ints bytes[kVectorCount];
        unroll<kVectorCount>([&](int v) { bytes[v] = load_bytes(v); });
        unroll<kRowCount>([&](int row) {
          const Ints x_bytes = load_input(row);
          unroll<kVectorCount>([&](int v) { add_product(sum[row][v], bytes[v], x_bytes); });
        });
      }
    }
    unroll<kRowCount>(
        [&](int row) { unroll<kVectorCount>([&](int v) { sums[row][first + v] = sum[row][v]; }); });
  }
}

// Narrower heads gain nothing from attention_small_sums.h, and wider ones need too much stack.
constexpr int kMinBoundedKeyWidth = 64, kMaxBoundedKeyWidth = 256;

// Returns whether a head's keys satisfy kMaxQ8LaneSquaredNorm.
constexpr bool has_bounded_keys(int width, bool use_16bit_keys) {
  return kHasSmallSums && !use_16bit_keys && width >= kMinBoundedKeyWidth &&
         width <= kMaxBoundedKeyWidth;
}

// A matmul of up to this many rows is bound by memory.
constexpr int kMaxStreamingRows = 6;

// The maximum rows of a kernel that keeps weights in registers, and sums in L1.
constexpr int kMaxL1Rows = 32;

// Calls body(the row's input, the row's sums) for each of at least one row.
template <class Sums, class Body>
inline void for_each_row(const int8_t* x, size_t x_stride, int row_count, Sums* sums, Body body) {
  const Sums* const end = sums + row_count;
  do {
    body(x, *sums);
    x += x_stride;
  } while (++sums != end);
}

template <int kRowCount, class Sums, class Body>
inline void for_each_row(const int8_t* x, size_t x_stride, std::integral_constant<int, kRowCount>,
                         Sums* sums, Body body) {
  unroll<kRowCount>([&](int row) { body(x + row * x_stride, sums[row]); });
}

// Calls body(first column, prefetcher) for each kColumnCount columns of a q8 tile whose width is
// padded. The body must advance the prefetcher once for each cache line of those columns.
//
// A few rows are bound by memory latency. The hardware prefetcher keeps more loads in flight for
// several streams than for one, so this reads kStreamCount parts of the depth in turn. Integer sums
// do not depend on that order.
template <int kStreamCount, int kColumnCount, class Body>
inline void stream_columns(const WeightTile& tile, Body body) {
  static_assert(kWidthAlignment % (kStreamCount * kColumnCount) == 0);
  constexpr size_t kPrefetchBytes = 1024;  // in each stream
  const uint8_t* const values = tile.values;
  const int width = tile.width, stream_depth = width / kStreamCount;
  const size_t stream_bytes = size_t(stream_depth) * kWeightTileRows;
  // Past its end, a stream continues in the same part of the next tile.
  const size_t gap_bytes = kTileLineBytes + (kStreamCount - 1) * stream_bytes;
  Prefetcher{reinterpret_cast<const uint8_t*>(tile.scales), kCacheLineBytes}
      .advance<kTileLineBytes / kCacheLineBytes>();
  for (int first = 0; first < stream_depth; first += kColumnCount) {
    const bool is_near_end = first * kWeightTileRows + kPrefetchBytes >= stream_bytes;
    const size_t distance = kPrefetchBytes + (is_near_end ? gap_bytes : 0);
#pragma GCC unroll 1
    for (int k = first; k < width; k += stream_depth)
      body(k, Prefetcher{values + size_t(k) * kWeightTileRows + distance, kCacheLineBytes});
  }
}

inline int count_row_groups(int row_count, int max_size = kMicrokernelRows) {
  return (row_count + max_size - 1) / max_size;
}

// Splits the rows into nearly equal groups of at most `max_size`, and calls body(size, first) for
// each.
template <class Body>
inline void for_each_row_group(int row_count, int max_size, Body body) {
  for (int first = 0, group_count = count_row_groups(row_count, max_size); group_count > 0;
       --group_count) {
    const int size = row_count - first == group_count * max_size
                         ? max_size
                         : (row_count - first + group_count - 1) / group_count;
    body(size, first);
    first += size;
  }
}

// Calls body(count) with `count`, which is in [kMin, kMax], as a compile-time constant.
template <int kMax, int kMin = 1, class Body>
inline void dispatch_constant(int count, Body body) {
  unroll<kMax - kMin + 1>([&](auto index) {
    if (count == kMin + index) body(std::integral_constant<int, kMin + index>{});
  });
}

// Calls body(row count, totals) to add to zeroed totals, which become `sums` [row_count]. A small
// row count is a compile-time constant, so that for_each_row() needs no loop.
template <class Sums, class Body>
inline void accumulate_in_l1(int row_count, Sums* sums, Body body) {
  constexpr int kMaxConstantRows = kHasSmallSums ? 4 : 1;  // measured only on AVX2
  if (row_count == 1) {
    // A store to a local array cannot alias the input, so the input's words stay in registers.
    Sums totals = {};
    body(std::integral_constant<int, 1>{}, &totals);
    __builtin_memcpy(sums, totals, sizeof totals);
    return;
  }
  __builtin_memset(sums, 0, row_count * sizeof(Sums));
  if (row_count > kMaxConstantRows) return body(row_count, sums);
  dispatch_constant<kMaxConstantRows, 2>(row_count, [&](auto count) { body(count, sums); });
}

}  // namespace
}  // namespace tiercel::cpu
