// Converts a bf16 layer's input for the instructions that multiply pairs of bfloat16 values.
#pragma once

#include "backends/cpu/vec.h"

namespace tiercel::cpu {
namespace {

// Writes x to `out` as bfloat16, rounded to nearest even, and returns the rounding residual.
inline Floats store_bfloat16(int8_t* out, Floats x) {
  using Words = uint32_t __attribute__((vector_size(sizeof(Floats))));
  using HalfWords = uint16_t __attribute__((vector_size(sizeof(Floats) / 2)));
  const Words bits = Words(x == x ? x : splat(__builtin_nanf("")));  // A payload could carry.
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store(out, __builtin_convertvector(rounded, HalfWords));
  return x - Floats(rounded << 16);
}

}  // namespace
}  // namespace tiercel::cpu
