// Hopper's warpgroup and cluster instructions. warpgroup.cuh says what each function does.
#pragma once

#include "backends/cuda/block.cuh"

namespace tiercel::cuda {

constexpr bool kHasWgmma = true;

template <int kCount>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

DEVICE void synchronize_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE void arrive_in_cluster(Barrier* barrier, int block_rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(get_shared_address(barrier)),
      "r"(block_rank)
      : "memory");
}

DEVICE void begin_matmuls() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wait_for_matmuls() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

DEVICE void commit_matmuls() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin_register(int32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// The matrix descriptor of swizzled lines: their address, the stride of eight lines, and the mode.
DEVICE uint64_t describe_tile(const uint8_t* tile) {
  return (get_shared_address(tile) & 0x3ffff) >> 4 | uint64_t(kSwizzleBytes >> 4) << 16 |
         uint64_t(kSwizzleBytes >> 4) << 32 | uint64_t(1) << 62;
}

// Accumulator operands, and their numbers in an instruction.
#define TIERCEL_SUMS4(kind, n) \
  kind(sums[n][0]), kind(sums[n][1]), kind(sums[n][2]), kind(sums[n][3])
#define TIERCEL_SUMS16(kind, n)                                                   \
  TIERCEL_SUMS4(kind, n), TIERCEL_SUMS4(kind, n + 1), TIERCEL_SUMS4(kind, n + 2), \
      TIERCEL_SUMS4(kind, n + 3)
#define TIERCEL_SUMS32(kind, n) TIERCEL_SUMS16(kind, n), TIERCEL_SUMS16(kind, n + 4)
#define TIERCEL_SUMS64(kind, n) TIERCEL_SUMS32(kind, n), TIERCEL_SUMS32(kind, n + 8)
#define TIERCEL_TEN(tens)                                                                 \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens \
  "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define TIERCEL_FIRST30 "{" TIERCEL_TEN() TIERCEL_TEN(1) TIERCEL_TEN(2)
#define TIERCEL_FIRST60 TIERCEL_FIRST30 TIERCEL_TEN(3) TIERCEL_TEN(4) TIERCEL_TEN(5)
#define TIERCEL_FIRST120                                                                      \
  TIERCEL_FIRST60 TIERCEL_TEN(6) TIERCEL_TEN(7) TIERCEL_TEN(8) TIERCEL_TEN(9) TIERCEL_TEN(10) \
      TIERCEL_TEN(11)
#define TIERCEL_WGMMA_FP16 \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 " TIERCEL_FIRST30 "%30, %31}, "

template <int kBlocks>
DEVICE void multiply_int8(int32_t (&sums)[kBlocks][4], const uint8_t* a, const uint8_t* b) {
#pragma unroll
  for (int byte = 0; byte < kLineBytes; byte += 32) {
    const uint64_t a_tile = describe_tile(a) + byte / 16, b_tile = describe_tile(b) + byte / 16;
    if constexpr (kBlocks == 16) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 " TIERCEL_FIRST60
                   "%60, %61, %62, %63}, %64, %65, 1;"
                   : TIERCEL_SUMS64("+r", 0)
                   : "l"(a_tile), "l"(b_tile));
    } else {
      asm volatile("wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 " TIERCEL_FIRST120
                   "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, 1;"
                   : TIERCEL_SUMS64("+r", 0), TIERCEL_SUMS64("+r", 16)
                   : "l"(a_tile), "l"(b_tile));
    }
  }
}

template <bool kTransposed>
DEVICE void multiply_fp16(float (&sums)[8][4], uint4 a, const uint8_t* b, int step,
                          bool overwrite) {
  const uint64_t b_tile = describe_tile(b) + step * (kTransposed ? 16 * kLineBytes : 32) / 16;
  if (overwrite) {
    asm volatile(TIERCEL_WGMMA_FP16 "{%32, %33, %34, %35}, %36, 0, 1, 1, %37;"
                 : TIERCEL_SUMS32("=f", 0)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b_tile), "n"(int(kTransposed)));
  } else {
    asm volatile(TIERCEL_WGMMA_FP16 "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
                 : TIERCEL_SUMS32("+f", 0)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b_tile), "n"(int(kTransposed)));
  }
}

DEVICE void multiply_fp16(float (&sums)[8][4], const uint8_t* a, const uint8_t* b, int step,
                          bool overwrite) {
  const uint64_t a_tile = describe_tile(a) + 2 * step, b_tile = describe_tile(b) + 2 * step;
  if (overwrite) {
    asm volatile(TIERCEL_WGMMA_FP16 "%32, %33, 0, 1, 1, 0, 0;"
                 : TIERCEL_SUMS32("=f", 0)
                 : "l"(a_tile), "l"(b_tile));
  } else {
    asm volatile(TIERCEL_WGMMA_FP16 "%32, %33, 1, 1, 1, 0, 0;"
                 : TIERCEL_SUMS32("+f", 0)
                 : "l"(a_tile), "l"(b_tile));
  }
}

}  // namespace tiercel::cuda
