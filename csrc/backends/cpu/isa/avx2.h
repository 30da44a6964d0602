// Vector wrappers for AVX2, with or without AVX-VNNI. vec.h specifies them.
#pragma once

#include <immintrin.h>

#include "tensor/weight_format.h"

namespace {

constexpr int kLanes = 8;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Ints round_to_int(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
inline Floats get_fraction(Floats x) { return x - _mm256_floor_ps(x); }
inline Floats scale_by_floor(Floats x, Floats exponent) {
  const __m256i bits = _mm256_slli_epi32(_mm256_cvtps_epi32(_mm256_floor_ps(exponent)), 23);
  return Floats(_mm256_add_epi32(__m256i(x), bits));
}

inline Ints decode_fp4_codes(Ints codes) {
  const auto* table = reinterpret_cast<const __m128i*>(tiercel::kBiasedFp4Levels);
  return Ints(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), __m256i(codes)));
}

#if defined(__AVXVNNI__)

constexpr int kAccumulatorCount = 12;
constexpr int kMicrokernelRows = 6;
constexpr int kZeroPoint = 128;
constexpr int kMaxUnsignedOperand = 255;

struct PreparedOperand {
  __m256i bytes;
};
inline PreparedOperand prepare_operand(Ints biased) { return {__m256i(biased)}; }

inline Ints dot_unsigned(Ints sum, Ints values, Ints weights) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(weights), __m256i(values)));
}
inline Ints dot_biased(Ints sum, PreparedOperand operand, Ints x) {
  return dot_unsigned(sum, x, Ints(operand.bytes));
}

#else

// maddubs saturates at 16 bits, so its unsigned operand must not exceed 127.
constexpr int kAccumulatorCount = 8;
constexpr int kMicrokernelRows = 4;
constexpr int kZeroPoint = 0;
constexpr int kMaxUnsignedOperand = 127;

struct PreparedOperand {
  __m256i magnitude, sign;
};
inline PreparedOperand prepare_operand(Ints biased) {
  const __m256i bytes = _mm256_xor_si256(__m256i(biased), _mm256_set1_epi8(-128));
  return {_mm256_abs_epi8(bytes), bytes};
}

inline Ints dot_unsigned(Ints sum, Ints values, Ints weights) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(values));
  return sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}
inline Ints dot_biased(Ints sum, PreparedOperand operand, Ints x) {
  return dot_unsigned(sum, Ints(_mm256_sign_epi8(__m256i(x), operand.sign)),
                      Ints(operand.magnitude));
}

// Each lane holds two 16-bit sums, which saves one multiplication for each dot product.
#define TIERCEL_ISA_HAS_SMALL_SUMS
inline auto to_small_sum(auto sum) { return sum & 0xffff; }
inline Ints to_small_factors(Ints factors) { return factors | factors << 16; }
// Returns x, and keeps the compiler from reassociating or reordering around it. GCC otherwise turns
// a chain of small sums into a tree, whose intermediate values spill.
inline Ints pin(Ints x) {
  asm volatile("" : "+x"(x));
  return x;
}
inline Ints multiply_small(Ints values, Ints weights) {
  return Ints(_mm256_maddubs_epi16(__m256i(weights), __m256i(values)));
}
inline Ints add_small(Ints a, Ints b) { return Ints(_mm256_add_epi16(__m256i(a), __m256i(b))); }
inline Ints dot_small(Ints sum, Ints values, Ints weights) {
  return add_small(sum, multiply_small(values, weights));
}
inline Ints widen_small_sums(Ints sum, Ints factors = Ints(_mm256_set1_epi16(1))) {
  return Ints(_mm256_madd_epi16(__m256i(sum), __m256i(factors)));
}

#endif

template <bool kSigned>
inline Ints pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m256i low = _mm256_packs_epi32(__m256i(a), __m256i(b));
  const __m256i high = _mm256_packs_epi32(__m256i(c), __m256i(d));
  const __m256i bytes = kSigned ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
  return Ints(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

}  // namespace
