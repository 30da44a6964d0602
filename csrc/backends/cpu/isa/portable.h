// Vector wrappers in the compiler's generic vectors. vec.h specifies them.
#pragma once

#include "tensor/weight_format.h"

namespace {

constexpr int kLanes = 4;
constexpr int kAccumulatorCount = 8;
constexpr int kMicrokernelRows = 4;
constexpr int kZeroPoint = 0;
constexpr int kMaxUnsignedOperand = 127;  // The sum of two products then fits in 16 bits.

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using UnsignedInts = uint32_t __attribute__((vector_size(16)));
using Shorts = int16_t __attribute__((vector_size(16)));

// Adding this shifts the fraction out of a float's mantissa, which rounds to nearest even.
constexpr float kRoundingMagic = 0x1.8p23f;

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Ints round_to_int(Floats x) { return Ints(UnsignedInts(x + kRoundingMagic) - 0x4b400000u); }
inline Floats floor(Floats x) {
  const Floats nearest = x + kRoundingMagic - kRoundingMagic;
  return nearest > x ? nearest - 1.0f : nearest;
}
inline Floats get_fraction(Floats x) { return x - floor(x); }
inline Floats scale_by_floor(Floats x, Floats exponent) {
  return x * Floats((round_to_int(floor(exponent)) + 127) << 23);
}

struct PreparedOperand {
  Ints bytes;
};
inline PreparedOperand prepare_operand(Ints biased) {
  return {Ints(UnsignedInts(biased) ^ 0x80808080u)};
}

inline Ints dot_unsigned(Ints sum, Ints values, Ints weights) {
  const Shorts a = Shorts(values), b = Shorts(weights);
  const Ints pairs = Ints((a >> 8) * (b >> 8) + (a << 8 >> 8) * (b << 8 >> 8));
  return sum + (pairs >> 16) + (pairs << 16 >> 16);
}
inline Ints dot_biased(Ints sum, PreparedOperand operand, Ints x) {
  return dot_unsigned(sum, operand.bytes, x);
}

// This computes the table's values, because SSE2 has no byte shuffle.
inline Ints decode_fp4_codes(Ints codes) {
  using Bytes = int8_t __attribute__((vector_size(16)));
  const Bytes magnitude = Bytes(codes) & 7, sign_mask = Bytes(codes) > 7;
  const Bytes level = magnitude + ((magnitude > 4) & (magnitude - 4)) + ((magnitude == 7) & 2);
  return Ints((level ^ sign_mask) - sign_mask + int8_t(tiercel::kFp4LevelBias));
}

template <bool kSigned>
inline Ints pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const Ints parts[] = {a, b, c, d};
  int8_t __attribute__((vector_size(16))) bytes = {};
  for (int i = 0; i < 16; ++i) bytes[i] = int8_t(parts[i / kLanes][i % kLanes]);
  return Ints(bytes);
}

}  // namespace
