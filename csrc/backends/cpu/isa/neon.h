// Vector wrappers for NEON with the dot-product extension. vec.h specifies them.
#pragma once

#include <arm_neon.h>

#include "tensor/weight_format.h"

namespace {

constexpr int kLanes = 4;
constexpr int kAccumulatorCount = 20;
constexpr int kMicrokernelRows = 5;
constexpr int kZeroPoint = 0;
constexpr int kMaxUnsignedOperand = 127;  // sdot takes both operands as signed

using Floats = float32x4_t;
using Ints = int32x4_t;

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Ints round_to_int(Floats x) { return vcvtnq_s32_f32(x); }
inline Floats get_fraction(Floats x) { return x - vrndmq_f32(x); }
inline Floats scale_by_floor(Floats x, Floats exponent) {
  return x * Floats((vcvtmq_s32_f32(exponent) + 127) << 23);
}

struct PreparedOperand {
  int8x16_t bytes;
};
inline PreparedOperand prepare_operand(Ints biased) {
  return {veorq_s8(int8x16_t(biased), vdupq_n_s8(-128))};
}

inline Ints dot_biased(Ints sum, PreparedOperand operand, Ints x) {
  return vdotq_s32(sum, operand.bytes, int8x16_t(x));
}
inline Ints dot_unsigned(Ints sum, Ints values, Ints weights) {
  return vdotq_s32(sum, int8x16_t(values), int8x16_t(weights));
}

inline Ints decode_fp4_codes(Ints codes) {
  return Ints(vqtbl1q_u8(vld1q_u8(tiercel::kBiasedFp4Levels), uint8x16_t(codes)));
}

template <bool kSigned>
inline Ints pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const int16x8_t low = vuzp1q_s16(int16x8_t(a), int16x8_t(b));
  const int16x8_t high = vuzp1q_s16(int16x8_t(c), int16x8_t(d));
  return Ints(vuzp1q_s8(int8x16_t(low), int8x16_t(high)));
}

}  // namespace
