// Prints, as JSON, the peak int8 dot-product rate and read bandwidth of THREADS cores.
// Usage: probe THREADS. The compiler's flags select the instruction set; see machine.py.

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#define VECTOR_REGISTER "+v"
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#define VECTOR_REGISTER "+w"
#else
#error "The probe needs AVX2 or NEON with dot products."
#endif

namespace {

#if defined(__AVX512VNNI__)
#if defined(PROBE_AMX)
constexpr char kIsa[] = "AMX";
#else
constexpr char kIsa[] = "AVX-512 VNNI";
#endif
using Vector = int32_t __attribute__((vector_size(64)));
[[maybe_unused]] Vector dot_product(Vector sum, Vector a, Vector b) {
  return Vector(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
#elif defined(__AVXVNNI__)
constexpr char kIsa[] = "AVX-VNNI";
using Vector = int32_t __attribute__((vector_size(32)));
Vector dot_product(Vector sum, Vector a, Vector b) {
  return Vector(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}
#elif defined(__AVX2__)
constexpr char kIsa[] = "AVX2";
using Vector = int32_t __attribute__((vector_size(32)));
// These sums wrap at 16 bits. An exact kernel must also widen them, so it cannot reach this rate.
Vector dot_product(Vector sum, Vector a, Vector b) {
  return Vector(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(a), __m256i(b))));
}
#elif defined(__ARM_FEATURE_MATMUL_INT8)
constexpr char kIsa[] = "NEON i8mm";
using Vector = int32x4_t;
#define PRODUCTS_PER_BYTE 2
Vector dot_product(Vector sum, Vector a, Vector b) {
  return vmmlaq_s32(sum, int8x16_t(a), int8x16_t(b));
}
#else
constexpr char kIsa[] = "NEON";
using Vector = int32x4_t;
Vector dot_product(Vector sum, Vector a, Vector b) {
  return vdotq_s32(sum, int8x16_t(a), int8x16_t(b));
}
#endif

#ifndef PRODUCTS_PER_BYTE
#define PRODUCTS_PER_BYTE 1
#endif

// Enough accumulators to hide instruction latency, and few enough to fit in AVX2's 16 registers.
constexpr int kAccumulatorCount = sizeof(Vector) == 32 ? 12 : 24;
constexpr int kDotSteps = 2'000'000;
constexpr size_t kCacheLineBytes = 64;
constexpr size_t kHugePageBytes = 2 << 20;

// Every result is folded into this value, so that the compiler cannot eliminate the computation.
std::atomic<int32_t> sink;

void consume_result(Vector value) {
  for (size_t lane = 0; lane < sizeof(Vector) / sizeof(int32_t); ++lane) sink ^= value[lane];
}

void fill_random(char* data, size_t bytes, uint64_t state) {
  auto* words = reinterpret_cast<uint32_t*>(data);
  for (size_t i = 0; i < bytes / sizeof(uint32_t); ++i) {
    state = state * 6364136223846793005u + 1;
    words[i] = state >> 32;
  }
}

#if defined(PROBE_AMX)

constexpr int kTileSteps = 200'000;
constexpr double kProductsPerRun = 4.0 * 16 * 16 * 64 * kTileSteps;

void run_dot_products(const Vector* random) {
  constexpr long kRequestPermission = 0x1023, kTileDataFeature = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileDataFeature) != 0) {
    std::perror("probe: arch_prctl(ARCH_REQ_XCOMP_PERM)");
    std::_Exit(1);
  }
  alignas(64) static constexpr struct {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64};
    uint8_t row_counts[16] = {16, 16, 16, 16, 16, 16};
  } kConfig;
  _tile_loadconfig(&kConfig);
  _tile_loadd(4, random, sizeof(Vector));
  _tile_loadd(5, random + 16, sizeof(Vector));
  for (int step = 0; step < kTileSteps; ++step) {
    _tile_dpbssd(0, 4, 5);
    _tile_dpbssd(1, 4, 5);
    _tile_dpbssd(2, 4, 5);
    _tile_dpbssd(3, 4, 5);
  }
  _tile_release();
}

#else

constexpr double kProductsPerRun =
    double(PRODUCTS_PER_BYTE) * sizeof(Vector) * kAccumulatorCount * kDotSteps;

void run_dot_products(const Vector* random) {
  Vector a = random[kAccumulatorCount], b = random[kAccumulatorCount + 1], sums[kAccumulatorCount];
#pragma GCC unroll 24
  for (int i = 0; i < kAccumulatorCount; ++i) sums[i] = random[i];
  for (int step = 0; step < kDotSteps; ++step) {
#pragma GCC unroll 24
    for (int i = 0; i < kAccumulatorCount; ++i) {
      asm volatile("" : VECTOR_REGISTER(a));  // Prevents hoisting out of the loop.
      Vector sum = dot_product(sums[i], a, b);
      asm volatile("" : VECTOR_REGISTER(sum));  // GCC otherwise keeps a copy for each lane type.
      sums[i] = sum;
    }
  }
#pragma GCC unroll 24
  for (int i = 1; i < kAccumulatorCount; ++i) sums[0] ^= sums[i];
  consume_result(sums[0]);
}

#endif

// Reads `stream_count` regions interleaved by cache line, prefetching `prefetch_bytes` bytes ahead
// into L2.
void read_streams(const char* data, size_t stream_bytes, size_t stream_count,
                  size_t prefetch_bytes) {
  Vector checksum{};
  for (size_t offset = 0; offset < stream_bytes; offset += kCacheLineBytes) {
    for (size_t stream = 0; stream < stream_count; ++stream) {
      const char* line = data + stream * stream_bytes + offset;
      if (prefetch_bytes) __builtin_prefetch(line + prefetch_bytes, 0, 2);
      for (size_t i = 0; i < kCacheLineBytes / sizeof(Vector); ++i) {
        checksum ^= reinterpret_cast<const Vector*>(line)[i];
      }
    }
  }
  consume_result(checksum);
}

// Returns the shortest of `repeat_count` parallel runs of work(thread), because noise only adds
// time.
double measure_min_seconds(size_t thread_count, int repeat_count, auto work) {
  using Clock = std::chrono::steady_clock;
  std::vector<Clock::time_point> timestamps;
  std::barrier barrier(thread_count, [&]() noexcept { timestamps.push_back(Clock::now()); });
  std::vector<std::thread> pool;
  for (size_t thread = 0; thread < thread_count; ++thread) {
    pool.emplace_back([&, thread] {
      barrier.arrive_and_wait();
      for (int i = 0; i < repeat_count; ++i) {
        work(thread);
        barrier.arrive_and_wait();
      }
    });
  }
  for (auto& thread : pool) thread.join();
  auto min_duration = Clock::duration::max();
  for (int i = 0; i < repeat_count; ++i)
    min_duration = std::min(min_duration, timestamps[i + 1] - timestamps[i]);
  return std::chrono::duration<double>(min_duration).count();
}

}  // namespace

int main(int argc, char** argv) {
  const size_t thread_count = argc == 2 ? std::max(std::atoi(argv[1]), 0) : 0;
  if (thread_count == 0) return std::fputs("usage: probe THREADS\n", stderr), 2;

  // The buffer is 1 GiB, or larger with many threads, because such CPUs have larger caches.
  const size_t thread_bytes = std::max<size_t>(512 / thread_count, 64) * kHugePageBytes;
  const size_t bytes = thread_count * thread_bytes + kHugePageBytes;  // Padding for prefetches.
  char* buffer = static_cast<char*>(std::aligned_alloc(kHugePageBytes, bytes));
  if (!buffer) return std::perror("probe"), 1;
  madvise(buffer, bytes, MADV_HUGEPAGE);
  measure_min_seconds(thread_count, 1,
                      [&](size_t t) { fill_random(buffer + t * thread_bytes, thread_bytes, t); });

  const double dot_seconds = measure_min_seconds(thread_count, 30, [&](size_t t) {
    run_dot_products(reinterpret_cast<Vector*>(buffer + t * thread_bytes));
  });
  const double ops = 2 * kProductsPerRun * thread_count;

  double bandwidth = 0;
  for (size_t stream_count : {1, 2, 4, 8, 16}) {
    // With a power-of-two stride, all streams would compete for the same cache sets.
    const size_t stream_bytes = thread_bytes / stream_count - 67 * kCacheLineBytes;
    for (size_t prefetch_bytes : {0, 1024, 4096}) {
      const double seconds = measure_min_seconds(thread_count, 3, [&](size_t t) {
        read_streams(buffer + t * thread_bytes, stream_bytes, stream_count, prefetch_bytes);
      });
      bandwidth = std::max(bandwidth, thread_count * stream_count * stream_bytes / seconds);
    }
  }
  std::printf("{\"isa\": \"%s\", \"ops_per_second\": %.4g, \"bytes_per_second\": %.4g}\n", kIsa,
              ops / dot_seconds, bandwidth);
  std::free(buffer);
}
