// Inline PTX and other CUDA extensions. tests/cuda_emulator has a scalar version of this file.
#pragma once

#include "backends/cuda/kernels.h"

#define KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks) void
#define ARGUMENTS(Args) const __grid_constant__ Args
#define DEVICE __device__ __forceinline__

// Warpgroup instructions exist on sm_90a alone.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TIERCEL_WGMMA
#endif

namespace tiercel::cuda {

template <class Args>
Kernel<Args> make_kernel(void (*kernel)(Args)) {
  return {reinterpret_cast<const void*>(kernel)};
}

// Programmatic dependent launch (PDL), from sm_90: the next kernel may start once every block of
// this kernel has called this function, and can then load its weights early.
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for all earlier kernels to complete. A thread must call this before it writes global memory
// or reads the output of a kernel in this step. At least one thread of each grid must call it,
// because the next kernel relies on the wait being transitive.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Only the emulator checks `condition`.
DEVICE void debug_assert(bool /*condition*/, const char* /*message*/) {}

// Lets the compiler rely on `condition`. The emulator checks it.
DEVICE void assume_true(bool condition) { __builtin_assume(condition); }

DEVICE uint32_t get_shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// It is aligned to kSwizzleBytes.
template <class T>
DEVICE T* get_dynamic_shared() {
  extern __shared__ __align__(kSwizzleBytes) uint4 dynamic_bytes[];
  return reinterpret_cast<T*>(dynamic_bytes);
}

// Loads read-only data without allocating it in L1. Weights are read once per step.
DEVICE uint4 load_streaming(const void* address) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Every lane of the warp calls it with the same arguments. They are multiples of 16.
DEVICE void prefetch_to_l2(const uint8_t* address, int size) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % kWarpSize == 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(size));
  }
#else
  for (int offset = threadIdx.x % kWarpSize * kLineBytes; offset < size;
       offset += kWarpSize * kLineBytes) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address + offset));
  }
#endif
}

// Adds to global memory without waiting for the old values.
DEVICE void add_to_global(float* address, float4 values) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(address), values);
#else
  atomicAdd(address, values.x), atomicAdd(address + 1, values.y);
  atomicAdd(address + 2, values.z), atomicAdd(address + 3, values.w);
#endif
}

// ---- Barriers in shared memory, and the copies that they track

using Barrier = uint64_t;

// The arrivals that one commit_copies() makes.
#if __CUDA_ARCH__ >= 900
constexpr int kCopyArrivals = 1;
#else
constexpr int kCopyArrivals = kWarpSize;
#endif

// Other threads must synchronize with the calling thread before they use the barrier.
DEVICE void init_barrier(Barrier* barrier, int arrival_count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(get_shared_address(barrier)),
               "r"(arrival_count)
               : "memory");
}

// Orders this thread's writes to shared memory before bulk copies and warpgroup instructions.
DEVICE void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

DEVICE void arrive_at(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(get_shared_address(barrier)) : "memory");
}

// Waits for the end of the barrier's latest phase of this parity. A new barrier is in phase 0.
DEVICE void wait_for_phase(Barrier* barrier, int parity) {
#if __CUDA_ARCH__ >= 900
#define TIERCEL_WAIT "mbarrier.try_wait.parity.shared.b64"
#else
#define TIERCEL_WAIT "mbarrier.test_wait.parity.shared.b64"
#endif
  asm volatile("{ .reg .pred done; RETRY: " TIERCEL_WAIT
               " done, [%0], %1; @!done bra RETRY; }" ::"r"(get_shared_address(barrier)),
               "r"(parity)
               : "memory");
#undef TIERCEL_WAIT
}

// Starts a copy from global memory. Every lane of the warp calls it with the same arguments, which
// are multiples of 16. With a `cluster_size` above 1, every block of the cluster gets the bytes.
DEVICE void start_copy(uint8_t* shared, const uint8_t* global, int size,
                       [[maybe_unused]] Barrier* barrier, [[maybe_unused]] int cluster_size = 1) {
  const uint32_t target = get_shared_address(shared);
#if __CUDA_ARCH__ >= 900
// On sm_120, a copy to shared::cluster can call a routine of the driver, for which the driver
// reserves gigabytes of device memory. shared::cta needs CUDA 12.8, and has no multicast.
#if defined(TIERCEL_WGMMA) || __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1208
#define TIERCEL_COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#else
#define TIERCEL_COPY "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
#endif
  if (threadIdx.x % kWarpSize != 0) return;
#ifdef TIERCEL_WGMMA
  if (cluster_size > 1) {
    asm volatile(TIERCEL_COPY ".multicast::cluster [%0], [%1], %2, [%3], %4;" ::"r"(target),
                 "l"(global), "r"(size), "r"(get_shared_address(barrier)),
                 "h"(uint16_t((1 << cluster_size) - 1))
                 : "memory");
    return;
  }
#endif
  asm volatile(TIERCEL_COPY " [%0], [%1], %2, [%3];" ::"r"(target), "l"(global), "r"(size),
               "r"(get_shared_address(barrier))
               : "memory");
#undef TIERCEL_COPY
#else
#pragma unroll 4
  for (int offset = threadIdx.x % kWarpSize * 16; offset < size; offset += kWarpSize * 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target + offset),
                 "l"(global + offset)
                 : "memory");
  }
#endif
}

// Lets the barrier's phase end once the copies that named it, of `size` bytes in all, are complete.
// Every lane of the warp calls it.
DEVICE void commit_copies(Barrier* barrier, [[maybe_unused]] int size) {
  const uint32_t address = get_shared_address(barrier);
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % kWarpSize == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(size)
                 : "memory");
  }
#else
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
#endif
}

// ---- Arithmetic

// Within 2 ulp, and zero where the result would be subnormal.
DEVICE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Returns NaN if either operand is NaN, unlike fmaxf().
DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Packs two 16-bit floats into a word.
DEVICE uint32_t to_bf16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE uint32_t to_fp16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float from_fp16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE uint32_t fma_bf16_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

DEVICE uint32_t fma_fp16_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// ldmatrix: loads four 8 x 8 matrices of 16-bit values from shared memory. Lane i passes the
// address of row i % 8 of matrix i / 8. From each matrix, after any transposition, it receives
// columns 2 * (i % 4) and 2 * (i % 4) + 1 of row i / 4.
template <bool kTransposed>
DEVICE uint4 load_matrices(const uint8_t* row) {
  const uint32_t from = get_shared_address(row);
  uint4 v;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(from)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(from)
                 : "memory");
  }
  return v;
}

// c [16][8] += a [16][16] * b [16][8]. With g = lane / 4 and k = 2 * (lane % 4), a lane has pairs
//   of a at [g][k], [g + 8][k], [g][k + 8] and [g + 8][k + 8];
//   of b, down a column, at [k][g] and [k + 8][g];
//   of c at [g][k] and [g + 8][k].
#define TIERCEL_MMA(name, type)                                                         \
  DEVICE void name(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {                  \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));           \
  }
TIERCEL_MMA(mma_bf16, "bf16")
TIERCEL_MMA(mma_fp16, "f16")
#undef TIERCEL_MMA

// The int8 form has a depth of 32, with four values in each register instead of two.
DEVICE void mma_int8(int32_t (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

}  // namespace tiercel::cuda
