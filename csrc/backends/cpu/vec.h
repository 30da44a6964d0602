// Vector operations for kernels.cpp, built on one header from isa/. That header defines:
//   Floats, Ints, kLanes        one register of each type, and its lane count
//   kAccumulatorCount           the registers that a microkernel may use for sums
//   kMicrokernelRows            the maximum input rows of a microkernel
//   fma, max, round_to_int      per lane; rounding is to nearest even
//   get_fraction                x - floor(x)
//   scale_by_floor              x * 2^floor(exponent), if both x and that are normal; NaN if both
//   are prepare_operand             converts bytes that are stored as value + 128, for dot_biased
//   dot_biased                  per lane, sum + four products (value + kZeroPoint) * int8
//   dot_unsigned                per lane, sum + four products int8 * [0, kMaxUnsignedOperand]
//   decode_fp4_codes            replaces each byte, which is below 16, with its kBiasedFp4Levels
//   pack_bytes                  the low byte of each lane of four registers, in order
//
// Everything has internal linkage, because each instruction set needs its own copy. Kernels are
// marked `flatten`: in a large translation unit GCC stops inlining, and the accumulators then spill
// to memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include TIERCEL_ISA_HEADER

namespace {

constexpr float kInfinity = __builtin_inff();

// dot_small() is dot_unsigned() for a sum that starts at to_small_sum(), and whose even and odd
// pairs of products each total less than 2^15. widen_small_sums() gives the result, times
// the optional to_small_factors() of values in [0, 2^15). With kHasSmallSums, it is the dot product
// of each lane's two int16 values with any two int16 factors.
#ifdef TIERCEL_ISA_HAS_SMALL_SUMS
constexpr bool kHasSmallSums = true;
#else
constexpr bool kHasSmallSums = false;
inline auto to_small_sum(auto sum) { return sum; }
inline Ints pin(Ints x) { return x; }
inline Ints add_small(Ints a, Ints b) { return a + b; }
inline Ints to_small_factors(Ints factors) { return factors; }
inline Ints dot_small(Ints sum, Ints values, Ints weights) {
  return dot_unsigned(sum, values, weights);
}
inline Ints widen_small_sums(Ints sum) { return sum; }
inline Ints widen_small_sums(Ints sum, Ints factors) { return sum * factors; }
#endif

template <class Vector>
inline Vector load(const void* address) {
  Vector vector;
  __builtin_memcpy(&vector, address, sizeof vector);
  return vector;
}

template <class Vector>
inline void store(void* address, Vector vector) {
  __builtin_memcpy(address, &vector, sizeof vector);
}

inline Floats splat(float x) { return x - Floats{}; }
inline Ints splat(int32_t x) { return x - Ints{}; }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
inline Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
inline int min_int(int a, int b) { return a < b ? a : b; }

// Calls body(std::integral_constant<int, i>) for each i below kCount. Constant indices keep small
// arrays in registers.
template <int kCount, class Body>
[[gnu::always_inline]] inline void unroll(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

inline Ints get_lane_indices() {
  Ints indices = {};
  unroll<kLanes>([&](int lane) { indices[lane] = lane; });
  return indices;
}

// Lane i of the result is lane i ^ kDistance of x.
template <int kDistance, class Vector>
inline Vector swap_lanes(Vector x) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

// Every lane of the result holds the combination of its group of kGroupLanes adjacent lanes.
template <int kDistance = 1, int kGroupLanes = kLanes, class Vector, class Combine>
inline Vector reduce(Vector x, Combine combine) {
  if constexpr (kDistance == kGroupLanes) {
    return x;
  } else {
    return reduce<kDistance * 2, kGroupLanes>(combine(x, swap_lanes<kDistance>(x)), combine);
  }
}

template <class Vector>
inline Vector sum_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

inline Floats max_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

// Lane i of the result combines all lanes of rows[i % kCount]. kCount is a power of two, up to
// kLanes.
template <int kCount, int kDistance = 1, class Vector, class Combine>
inline Vector reduce_rows(const Vector* rows, Combine combine) {
  if constexpr (kCount == 1) {
    return reduce<kDistance>(rows[0], combine);
  } else {
    Vector pairs[kCount / 2];
    unroll<kCount / 2>([&](int i) {
      const auto is_odd = (get_lane_indices() & kDistance) != 0;
      const Vector a = rows[2 * i], b = rows[2 * i + 1];
      pairs[i] = combine(is_odd ? b : a, swap_lanes<kDistance>(is_odd ? a : b));
    });
    return reduce_rows<kCount / 2, 2 * kDistance>(pairs, combine);
  }
}

template <int kCount>
inline Floats reduce_rows_max(const Floats* rows) {
  return reduce_rows<kCount>(rows, [](Floats a, Floats b) { return max(a, b); });
}

// Returns 2^x for x < 128, and exactly 0 for x < -100. The coefficients are minimax fits on [0, 1)
// with p(0) = 1, of relative error 9e-5 (degree 3) and 9e-8 (degree 5).
template <int kDegree = 5>
inline Floats exp2(Floats x) {
  // Subnormal results would be slow, and would differ between instruction sets.
  const auto underflows = x < -100.0f;
  const Floats f = get_fraction(x);
  Floats p;
  if constexpr (kDegree == 3) {
    p = fma(fma(splat(0.0770677332f), f, splat(0.227644239f)), f, splat(0.695116956f));
  } else {
    p = fma(fma(splat(0.00186713958f), f, splat(0.00901701018f)), f, splat(0.0557999275f));
    p = fma(fma(p, f, splat(0.240164446f)), f, splat(0.693151312f));
  }
  return underflows ? Floats{} : scale_by_floor(fma(p, f, splat(1.0f)), x);
}

// Returns log2(x) within 1e-5 for a positive normal x, and NaN for NaN. Uses the series of 2 atanh.
inline Floats log2(Floats x) {
  const Ints exponent = (Ints(x) - 0x3f3504f3) >> 23;  // leaves a mantissa within sqrt(2) of 1
  const Floats mantissa = Floats(Ints(x) - (exponent << 23));
  const Floats t = (mantissa - 1.0f) / (mantissa + 1.0f), square = t * t;
  const Floats series =
      fma(fma(square, splat(0.577078016f), splat(0.961796694f)), square, splat(2.88539008f));
  return fma(t, series, to_floats(exponent)) + (x - x);
}

}  // namespace
