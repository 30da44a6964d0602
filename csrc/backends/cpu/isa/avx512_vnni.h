// Vector wrappers for AVX-512 with VNNI. vec.h specifies them.
#pragma once

#include <immintrin.h>

#include "tensor/weight_format.h"

namespace {

constexpr int kLanes = 16;
constexpr int kAccumulatorCount = 24;
constexpr int kMicrokernelRows = 6;
constexpr int kZeroPoint = 128;
constexpr int kMaxUnsignedOperand = 255;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Ints round_to_int(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
inline Floats get_fraction(Floats x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF); }
inline Floats scale_by_floor(Floats x, Floats exponent) { return _mm512_scalef_ps(x, exponent); }

struct PreparedOperand {
  __m512i bytes;
};
inline PreparedOperand prepare_operand(Ints biased) { return {__m512i(biased)}; }

inline Ints dot_biased(Ints sum, PreparedOperand operand, Ints x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), operand.bytes, __m512i(x)));
}
inline Ints dot_unsigned(Ints sum, Ints values, Ints weights) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(values)));
}

inline Ints decode_fp4_codes(Ints codes) {
  const auto* table = reinterpret_cast<const __m128i*>(tiercel::kBiasedFp4Levels);
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), __m512i(codes)));
}

template <bool kSigned>
inline Ints pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m512i low = _mm512_packs_epi32(__m512i(a), __m512i(b));
  const __m512i high = _mm512_packs_epi32(__m512i(c), __m512i(d));
  const __m512i bytes = kSigned ? _mm512_packs_epi16(low, high) : _mm512_packus_epi16(low, high);
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Ints(_mm512_permutexvar_epi32(__m512i(order), bytes));
}

}  // namespace
