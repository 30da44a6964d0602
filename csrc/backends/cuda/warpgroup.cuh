// Matmuls by four warps on swizzled tiles in shared memory. Warp w has rows 16 w to 16 w + 15 of
// the result, as the mma fragments of each eight columns.
//
// On sm_90a they are asynchronous: begin_matmuls(), the matmuls, commit_matmuls(), and later
// wait_for_matmuls(). Other GPUs run the synchronous versions in this file.
#pragma once

#include "backends/cuda/block.cuh"

#ifdef TIERCEL_WGMMA
#include "backends/cuda/wgmma.cuh"
#endif

namespace tiercel::cuda {

// This warp's fragment of 32 bytes of each line, from `byte` on.
DEVICE uint4 load_row_fragment(const uint8_t* tile, int byte) {
  const int line = get_warp_id() % 4 * 16 + get_lane_id() % 16;
  return load_matrices<false>(tile + get_swizzled_offset(line, byte + get_lane_id() / 16 * 16));
}

#ifndef TIERCEL_WGMMA

// With wgmma, a warp must take part in its warpgroup's matmuls even if its rows are unused.
constexpr bool kHasWgmma = false;

// Move registers from the warpgroup that loads to those that multiply.
template <int kCount>
DEVICE void shrink_registers() {}
template <int kCount>
DEVICE void grow_registers() {}

// Without sm_90a, a cluster is one block.
DEVICE void synchronize_cluster() { __syncthreads(); }
DEVICE void arrive_in_cluster(Barrier* barrier, int /*block_rank*/) { arrive_at(barrier); }

DEVICE void begin_matmuls() {}
DEVICE void commit_matmuls() {}

// Waits until at most kPending commits are unfinished.
template <int kPending>
DEVICE void wait_for_matmuls() {
  __syncwarp();
}

// Keeps the compiler from moving accesses to an accumulator across this point.
template <class T>
DEVICE void pin_register(T&) {}

// The fragments of column blocks `block` and `block` + 1, where a column is a line of `tile`.
DEVICE uint4 load_column_fragments(const uint8_t* tile, int block, int byte) {
  const int lane = get_lane_id(), line = 8 * block + lane / 16 * 8 + lane % 8;
  return load_matrices<false>(tile + get_swizzled_offset(line, byte + lane / 8 % 2 * 16));
}

// sums[i][j] += line i of `a` . line j of `b`
template <int kBlocks>
DEVICE void multiply_int8(int32_t (&sums)[kBlocks][4], const uint8_t* a, const uint8_t* b) {
#pragma unroll 1
  for (int byte = 0; byte < kLineBytes; byte += 32) {
    const uint4 rows = load_row_fragment(a, byte);
#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {
      const uint4 columns = load_column_fragments(b, block, byte);
      mma_int8(sums[block], rows, columns.x, columns.y);
      mma_int8(sums[block + 1], rows, columns.z, columns.w);
    }
  }
}

// Adds the products of depths 16 `step` to 16 `step` + 15 to `sums`, or overwrites them. A line of
// `b` is a column or, if kTransposed, one depth of every column.
template <bool kTransposed>
DEVICE void multiply_fp16(float (&sums)[8][4], uint4 a, const uint8_t* b, int step,
                          bool overwrite) {
  const int lane = get_lane_id();
#pragma unroll
  for (int block = 0; block < 8; block += 2) {
#pragma unroll
    for (int i = 0; overwrite && i < 4; ++i) sums[block][i] = sums[block + 1][i] = 0;
    const uint4 columns =
        kTransposed ? load_matrices<true>(
                          b + get_swizzled_offset(16 * step + lane % 16, (block + lane / 16) * 16))
                    : load_column_fragments(b, block, 32 * step);
    mma_fp16(sums[block], a, columns.x, columns.y);
    mma_fp16(sums[block + 1], a, columns.z, columns.w);
  }
}

DEVICE void multiply_fp16(float (&sums)[8][4], const uint8_t* a, const uint8_t* b, int step,
                          bool overwrite) {
  multiply_fp16<false>(sums, load_row_fragment(a, 32 * step), b, step, overwrite);
}

#endif

template <class T, int kBlocks>
DEVICE void pin_registers(T (&sums)[kBlocks][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) pin_register(sums[i / 4][i % 4]);
}

}  // namespace tiercel::cuda
