// The AMX microkernel. To avoid confusion with a WeightTile, AMX's tiles are called registers here.
//
// Registers 0 to 3 hold sums, 4 and 5 hold input rows, and 6 and 7 hold weights. Sixteen lines of a
// WeightTile already have the layout that AMX requires of its second operand.
#pragma once

#include <immintrin.h>

#include "backends/cpu/microkernel.h"

namespace tiercel::cpu {
namespace {

constexpr int kRegisterRows = 16;
constexpr int kRegisterRowBytes = 64;
constexpr int kMaxGroupRows = 2 * kRegisterRows;

// GCC's intrinsics do not declare the memory that a tile load reads, and declare only 8 bytes of a
// configuration. This makes the compiler treat all memory at `address` as read and written.
inline void clobber_memory(const void* address) { asm volatile("" : : "r"(address) : "memory"); }

struct alignas(kCacheLineBytes) RegisterConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t row_counts[16];
};

// Sizes the registers of inputs and sums for a batch of `row_count` rows, and returns their height.
//
// The configuration belongs to the thread, and another library may have replaced or released it.
// Reading it is much faster than loading it, so each kernel calls this first.
inline int configure_registers(int row_count) {
  const int height = min_int(row_count, kRegisterRows);
  RegisterConfig required = {}, current;
  required.palette = 1;
  for (int index = 0; index < 8; ++index) {
    required.row_bytes[index] = kRegisterRowBytes;
    required.row_counts[index] = uint8_t(index < 6 ? height : kRegisterRows);
  }
  _tile_storeconfig(&current);
  clobber_memory(&current);
  if (__builtin_memcmp(&current, &required, sizeof required) != 0) {
    clobber_memory(&required);
    _tile_loadconfig(&required);
    clobber_memory(&required);
  }
  return height;
}

// Splits the rows into groups that fill one or two registers, and calls body(size, first) for each.
// No group is smaller than a register, so no load reads past the last row.
template <class Body>
inline void for_each_register_group(int row_count, Body body) {
  for (int first = 0; first < row_count;) {
    const int remaining = row_count - first;
    const int size =
        remaining <= kMaxGroupRows ? remaining : min_int(kMaxGroupRows, remaining - kRegisterRows);
    body(size, first);
    first += size;
  }
}

// Prefetches a range into L2, in `step_count` equal parts.
class StepPrefetcher {
 public:
  StepPrefetcher(PrefetchRange range, int step_count)
      : next_(range.begin), end_(range.begin), step_bytes_(range.size / step_count) {}

  void advance() {
    for (end_ += step_bytes_; next_ < end_; next_ += kCacheLineBytes)
      __builtin_prefetch(next_, 0, 2);
  }

 private:
  const uint8_t *next_, *end_;
  const size_t step_bytes_;
};

enum class AmxOperands {
  kBiasedByInt8,    // The tile holds value + 128. The caller adds each row's offset to its sums.
  kInt8ByUnsigned,  // The tile holds int8, and x holds uint8.
  kBf16BySplitBf16  // A row of x holds bfloat16 values, and then as many bfloat16 residuals.
};

// The intrinsics take literal register numbers, so these cannot be functions.
#define TIERCEL_MULTIPLY_REGISTERS(sums, x, weights)                \
  if constexpr (kOperands == AmxOperands::kBiasedByInt8) {          \
    _tile_dpbsud(sums, x, weights);                                 \
  } else if constexpr (kOperands == AmxOperands::kInt8ByUnsigned) { \
    _tile_dpbusd(sums, x, weights);                                 \
  } else {                                                          \
    _tile_dpbf16ps(sums, x, weights);                               \
  }
#define TIERCEL_LOAD_WEIGHTS(weights, address)            \
  if constexpr (kIsStreamed) {                            \
    _tile_stream_loadd(weights, address, kTileLineBytes); \
  } else {                                                \
    _tile_loadd(weights, address, kTileLineBytes);        \
  }

// sums[row] = x[row] . tile, for one group of for_each_register_group(). `depth_bytes` is the size
// of one row of the tile, and a multiple of kRegisterRowBytes. The bfloat16 sums are floats, and
// both branches add their products in the same order.
//
// on_step() runs once for each register of x, so that its vector instructions overlap the products.
// kIsStreamed keeps the tile from evicting x from L1. kAddsToSums starts from `sums`, not zero.
template <AmxOperands kOperands, bool kIsStreamed, bool kAddsToSums = false, class OnStep>
[[gnu::always_inline]] inline void multiply_register_group(const uint8_t* tile, int depth_bytes,
                                                           const int8_t* x, size_t x_stride,
                                                           int row_count, int height,
                                                           TileSums* sums, OnStep on_step) {
  constexpr bool kHasResiduals = kOperands == AmxOperands::kBf16BySplitBf16;
  constexpr size_t kSumStride = sizeof(TileSums);
  const auto initialize_sums = [](const Ints* a, const Ints* b, const Ints* c, const Ints* d) {
    if constexpr (kAddsToSums) {
      _tile_loadd(0, a, kSumStride);
      _tile_loadd(1, b, kSumStride);
      _tile_loadd(2, c, kSumStride);
      _tile_loadd(3, d, kSumStride);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
  };
  const auto store_sums = [](Ints* a, Ints* b, Ints* c, Ints* d) {
    _tile_stored(0, a, kSumStride);
    _tile_stored(1, b, kSumStride);
    _tile_stored(2, c, kSumStride);
    _tile_stored(3, d, kSumStride);
  };
  clobber_memory(x), clobber_memory(tile), clobber_memory(sums);
  if (row_count == height) {  // one register of rows by four of columns
    initialize_sums(&sums[0][0], &sums[0][1], &sums[0][2], &sums[0][3]);
    for (int k = 0; k < depth_bytes; k += kRegisterRowBytes) {
      const uint8_t* lines = tile + size_t(k) * kWeightTileRows;
      _tile_loadd(4, x + k, x_stride);
      if constexpr (kHasResiduals) _tile_loadd(5, x + depth_bytes + k, x_stride);
      TIERCEL_LOAD_WEIGHTS(6, lines)
      TIERCEL_MULTIPLY_REGISTERS(0, 4, 6)
      TIERCEL_LOAD_WEIGHTS(7, lines + kRegisterRowBytes)
      TIERCEL_MULTIPLY_REGISTERS(1, 4, 7)
      if constexpr (kHasResiduals) {
        TIERCEL_MULTIPLY_REGISTERS(0, 5, 6)
        TIERCEL_MULTIPLY_REGISTERS(1, 5, 7)
      }
      TIERCEL_LOAD_WEIGHTS(6, lines + 2 * kRegisterRowBytes)
      TIERCEL_MULTIPLY_REGISTERS(2, 4, 6)
      TIERCEL_LOAD_WEIGHTS(7, lines + 3 * kRegisterRowBytes)
      TIERCEL_MULTIPLY_REGISTERS(3, 4, 7)
      if constexpr (kHasResiduals) {
        TIERCEL_MULTIPLY_REGISTERS(2, 5, 6)
        TIERCEL_MULTIPLY_REGISTERS(3, 5, 7)
      }
      on_step();
    }
    store_sums(&sums[0][0], &sums[0][1], &sums[0][2], &sums[0][3]);
    return;
  }
  // Two by two, which needs one load for each product. The second register ends at the last row, so
  // it may repeat rows of the first.
  const int second_row = row_count - height;
  const int8_t* second_x = x + second_row * x_stride;
  for (int v = 0; v < kTileVectors; v += 2) {
    initialize_sums(&sums[0][v], &sums[0][v + 1], &sums[second_row][v], &sums[second_row][v + 1]);
    for (int k = 0; k < depth_bytes; k += kRegisterRowBytes) {
      const uint8_t* lines = tile + size_t(k) * kWeightTileRows + v * kRegisterRowBytes;
      _tile_loadd(4, x + k, x_stride);
      TIERCEL_LOAD_WEIGHTS(6, lines)
      TIERCEL_MULTIPLY_REGISTERS(0, 4, 6)
      TIERCEL_LOAD_WEIGHTS(7, lines + kRegisterRowBytes)
      TIERCEL_MULTIPLY_REGISTERS(1, 4, 7)
      _tile_loadd(5, second_x + k, x_stride);
      TIERCEL_MULTIPLY_REGISTERS(2, 5, 6)
      TIERCEL_MULTIPLY_REGISTERS(3, 5, 7)
      if constexpr (kHasResiduals) {
        _tile_loadd(4, x + depth_bytes + k, x_stride);
        TIERCEL_MULTIPLY_REGISTERS(0, 4, 6)
        TIERCEL_MULTIPLY_REGISTERS(1, 4, 7)
        _tile_loadd(5, second_x + depth_bytes + k, x_stride);
        TIERCEL_MULTIPLY_REGISTERS(2, 5, 6)
        TIERCEL_MULTIPLY_REGISTERS(3, 5, 7)
      }
      on_step();
    }
    store_sums(&sums[0][v], &sums[0][v + 1], &sums[second_row][v], &sums[second_row][v + 1]);
  }
}

#undef TIERCEL_MULTIPLY_REGISTERS
#undef TIERCEL_LOAD_WEIGHTS

// Sums of biased weights may wrap around before the offset cancels the bias.
inline Ints add_offset(Ints sums, int32_t offset) {
  using UnsignedInts = uint32_t __attribute__((vector_size(sizeof(Ints))));
  return Ints(UnsignedInts(sums) + uint32_t(offset));
}

}  // namespace
}  // namespace tiercel::cpu
