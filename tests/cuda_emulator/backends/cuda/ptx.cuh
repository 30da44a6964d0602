// Replaces csrc/backends/cuda/ptx.cuh and CUDA's device intrinsics.
#pragma once

#include <math.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/cuda/kernels.h"
#include "emulator.h"
#include "tensor/weight_format.h"

#define KERNEL(threads, blocks) void
#define ARGUMENTS(Args) const Args&
#define DEVICE inline
#undef __shared__
#define __shared__ static

namespace tiercel::cuda {

using emulator::arrive_at;
using emulator::Barrier;
using emulator::commit_copies;
using emulator::from_fp16;
using emulator::init_barrier;
using emulator::wait_for_phase;
using emulator::wait_for_previous_kernel;
using std::max;
using std::min;

inline const uint3 &threadIdx = emulator::thread_index, &blockIdx = emulator::block_index;
inline const dim3 &blockDim = emulator::block_size, &gridDim = emulator::grid_size;

constexpr int kCopyArrivals = kWarpSize;

template <class Args>
Kernel<Args> make_kernel(void (*kernel)(const Args&)) {
  emulator::register_kernel(reinterpret_cast<const void*>(kernel), sizeof(Args));
  return {reinterpret_cast<const void*>(kernel)};
}

inline void debug_assert(bool condition, const char* message) {
  if (!condition) emulator::fail(message);
}

inline void assume_true(bool condition) { debug_assert(condition, "an assumption is false"); }

inline void __syncthreads() { emulator::wait_at_block_barrier(); }
inline void __syncwarp() { emulator::shuffle(0, 0); }
inline void __threadfence() {}
inline void fence_async_proxy() {}
inline void release_next_kernel() {}
inline void prefetch_to_l1(const void* address) { emulator::require_device_range(address, 1); }
inline void prefetch_to_l2(const uint8_t* address, int size) {
  emulator::require_device_range(address, size);
}

inline void start_copy(uint8_t* shared, const uint8_t* global, int size, Barrier* barrier,
                       int cluster_size = 1) {
  if (cluster_size != 1) emulator::fail("a cluster needs sm_90a");
  if (threadIdx.x % kWarpSize == 0) emulator::start_copy(shared, global, size, barrier);
}

template <class T>
T shuffle(T value, int source_lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle(bits, source_lane);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T>
T __shfl_sync(unsigned, T value, int source_lane) {
  return shuffle(value, source_lane);
}
template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return shuffle(value, int(threadIdx.x % 32) ^ mask);
}
template <class T>
T __shfl_up_sync(unsigned, T value, int distance) {
  const int lane = int(threadIdx.x % 32);
  return shuffle(value, lane < distance ? lane : lane - distance);
}

inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const auto combine = [](void* const* lanes) {
    const auto get_value = [&](int lane) -> unsigned& {
      return *static_cast<unsigned*>(lanes[lane]);
    };
    unsigned result = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) result = max(result, get_value(lane));
    for (int lane = 0; lane < kWarpSize; ++lane) get_value(lane) = result;
  };
  emulator::run_warp_collective(combine, &value);
  return value;
}
inline bool __any_sync(unsigned mask, bool predicate) { return __reduce_max_sync(mask, predicate); }

template <class T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address += value;
  return old;
}
inline void add_to_global(float* address, float4 values) {
  float4& sum = *reinterpret_cast<float4*>(address);
  sum = {sum.x + values.x, sum.y + values.y, sum.z + values.z, sum.w + values.w};
}
template <class T>
T __ldg(const T* address) {
  return *address;
}
template <class T>
T __ldcg(const T* address) {
  return *address;
}

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) {
  return x != x ? 0x7fffffff : std::bit_cast<uint32_t>(x);
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float approximate_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float max_or_nan(float a, float b) { return a != a || b != b ? NAN : fmaxf(a, b); }
inline float approximate_reciprocal(float x) { return 1 / x; }

inline uint32_t __byte_perm(uint32_t x, uint32_t y, uint32_t selector) {
  const uint64_t bytes = uint64_t(y) << 32 | x;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= uint32_t(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class T>
T* get_dynamic_shared() {
  return static_cast<T*>(emulator::get_dynamic_shared());
}

inline uint4 load_streaming(const void* address) { return *static_cast<const uint4*>(address); }

inline uint32_t to_bf16_pair(float low, float high) {
  const auto round = [](float x) { return x != x ? 0x7fffu : to_bfloat16(x); };
  return round(high) << 16 | round(low);
}

inline uint32_t to_fp16_pair(float low, float high) {
  return uint32_t(emulator::to_fp16(high)) << 16 | emulator::to_fp16(low);
}

inline uint32_t fma_bf16_pair(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto of = [&](uint32_t pair) { return __uint_as_float(pair >> shift << 16); };
    return of(a) * of(b) + of(c);
  };
  return to_bf16_pair(half(0), half(16));
}

inline uint32_t fma_fp16_pair(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto of = [&](uint32_t pair) { return from_fp16(uint16_t(pair >> shift)); };
    return fmaf(of(a), of(b), of(c));
  };
  return to_fp16_pair(half(0), half(16));
}

template <bool kTransposed>
uint4 load_matrices(const uint8_t* row) {
  const volatile uint32_t checked =
      reinterpret_cast<const uint4*>(row)->w;  // an instrumented access
  static_cast<void>(checked);
  return emulator::load_matrices(reinterpret_cast<const uint16_t*>(row), kTransposed);
}

inline void mma_bf16(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  emulator::mma(c, a, b0, b1, true);
}
inline void mma_int8(int32_t (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  emulator::mma_int8(c, a, b0, b1);
}
inline void mma_fp16(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  emulator::mma(c, a, b0, b1, false);
}

}  // namespace tiercel::cuda
