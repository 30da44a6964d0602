// Shadows the compiler's header, so that the kernels for AVX-512, AVX-VNNI and AMX run unchanged on
// a processor with only AVX2. A 512-bit intrinsic that is missing here fails to compile.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#include "instructions.h"

#define __AVXVNNI__ 1

namespace x86_emulator {
namespace {

// Returns the 512-bit vector whose halves are operation(the same half of each operand).
template <class Half, class Operation, class Vector, class... Vectors>
Vector apply_to_halves(Operation operation, Vector first, Vectors... others) {
  const auto get_half = [](Vector vector, int index) {
    Half halves[2];
    __builtin_memcpy(halves, &vector, sizeof halves);
    return halves[index];
  };
  const Half halves[] = {operation(get_half(first, 0), get_half(others, 0)...),
                         operation(get_half(first, 1), get_half(others, 1)...)};
  __builtin_memcpy(&first, halves, sizeof halves);
  return first;
}

template <auto kInstruction, class Sums, class Operand>
Sums add_dot_products(Sums sums, Operand a, Operand b) {
  kInstruction(&sums, &a, &b, sizeof sums / 4);
  return sums;
}

// vreduceps without scaling, for rounding toward negative infinity. An infinity gives 0.
template <int kMode>
__m512 reduce_floats(__m512 x) {
  static_assert(kMode == _MM_FROUND_TO_NEG_INF);
  for (int i = 0; i < 16; ++i) x[i] = __builtin_isinf(x[i]) ? 0 : x[i] - __builtin_floorf(x[i]);
  return x;
}

inline __m512 scale_floats(__m512 x, __m512 exponents) {
  for (int i = 0; i < 16; ++i) x[i] *= __builtin_exp2(__builtin_floor(exponents[i]));
  return x;
}

inline __m512i permute_words(__m512i indices, __m512i words) {
  __v16si result;
  for (int i = 0; i < 16; ++i) result[i] = __v16si(words)[__v16si(indices)[i] & 15];
  return __m512i(result);
}

inline __m512i broadcast_quarter(__m128i x) {
  return __m512i{x[0], x[1], x[0], x[1], x[0], x[1], x[0], x[1]};
}

}  // namespace
}  // namespace x86_emulator

// An instruction that does not cross 128-bit lanes is its AVX2 version on each half.
#define EMULATE_BY_HALVES(Half, intrinsic, ...) \
  x86_emulator::apply_to_halves<Half>([](auto... x) { return Half(intrinsic(x...)); }, __VA_ARGS__)

#define _mm512_fmadd_ps(...) EMULATE_BY_HALVES(__m256, _mm256_fmadd_ps, __VA_ARGS__)
#define _mm512_max_ps(...) EMULATE_BY_HALVES(__m256, _mm256_max_ps, __VA_ARGS__)
#define _mm512_cvtps_epi32(x) __m512i(EMULATE_BY_HALVES(__m256, _mm256_cvtps_epi32, x))
#define _mm512_shuffle_epi8(...) EMULATE_BY_HALVES(__m256i, _mm256_shuffle_epi8, __VA_ARGS__)
#define _mm512_packs_epi32(...) EMULATE_BY_HALVES(__m256i, _mm256_packs_epi32, __VA_ARGS__)
#define _mm512_packs_epi16(...) EMULATE_BY_HALVES(__m256i, _mm256_packs_epi16, __VA_ARGS__)
#define _mm512_packus_epi16(...) EMULATE_BY_HALVES(__m256i, _mm256_packus_epi16, __VA_ARGS__)

// The compiler defines some of these as macros.
#undef _mm512_reduce_ps
#undef _mm256_dpbusd_avx_epi32
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbsud
#undef _tile_dpbusd
#undef _tile_dpbf16ps

#define _mm512_reduce_ps(x, mode) x86_emulator::reduce_floats<mode>(x)
#define _mm512_scalef_ps x86_emulator::scale_floats
#define _mm512_permutexvar_epi32 x86_emulator::permute_words
#define _mm512_broadcast_i32x4 x86_emulator::broadcast_quarter
#define _mm512_dpbusd_epi32 x86_emulator::add_dot_products<x86_emulator::run_vpdpbusd>
#define _mm256_dpbusd_avx_epi32 x86_emulator::add_dot_products<x86_emulator::run_vpdpbusd>
#define _mm512_dpbf16_ps x86_emulator::add_dot_products<x86_emulator::run_vdpbf16ps>

#define _tile_loadconfig x86_emulator::run_ldtilecfg
#define _tile_storeconfig x86_emulator::run_sttilecfg
#define _tile_zero x86_emulator::run_tilezero
#define _tile_loadd x86_emulator::run_tileloadd
#define _tile_stream_loadd x86_emulator::run_tileloadd
#define _tile_stored x86_emulator::run_tilestored
#define _tile_dpbsud x86_emulator::run_tdpbsud
#define _tile_dpbusd x86_emulator::run_tdpbusd
#define _tile_dpbf16ps x86_emulator::run_tdpbf16ps
