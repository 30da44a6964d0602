// Kernels on one vector: rotation, quantization, normalization and the sampler's passes.
#pragma once

#include <numbers>

#include "backends/cpu/microkernel.h"

namespace tiercel::cpu {
namespace {

// The Hadamard butterflies within one register. Multiplying by +-1 is exact, fused or not.
template <int kDistance = 1>
inline Floats hadamard_transform_lanes(Floats x) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    const Floats sign = (get_lane_indices() & kDistance) == 0 ? splat(1.0f) : splat(-1.0f);
    return hadamard_transform_lanes<kDistance * 2>(fma(x, sign, swap_lanes<kDistance>(x)));
  }
}

inline void apply_butterfly(Floats& a, Floats& b) {
  const Floats sum = a + b;
  b = a - b;
  a = sum;
}

// The Hadamard transform across kCount vectors that are `distance` floats apart.
template <int kCount, class Load>
inline void hadamard_transform(Load load_vector, float* out, int distance) {
  Floats x[kCount];
  unroll<kCount>([&](int v) { x[v] = load_vector(v * distance); });
  unroll<__builtin_ctz(kCount)>([&](int stage) {
    unroll<kCount>([&](int v) {
      if (!(v >> stage & 1)) apply_butterfly(x[v], x[v | 1 << stage]);
    });
  });
  unroll<kCount>([&](int v) { store(out + v * distance, x[v]); });
}

// The Hartley transform across slices. Slices j and slice_count - j have equal cosines and opposite
// sines, as do results k and slice_count - k, which saves over half of the multiplications.
template <class Emit>
inline void hartley_transform(const Rotation& rotation, float* values, Emit emit) {
  const int slice_count = rotation.slice_count, half = slice_count / 2;
  const int slice_width = rotation.width / slice_count;
  for (int i = 0; i < slice_width; i += 4 * kLanes) {
    const auto get_index = [&](int slice, int v) { return slice * slice_width + i + v * kLanes; };
    for (int j = 1; j <= half; ++j) {
      unroll<4>([&](int v) {
        Floats a = load<Floats>(values + get_index(j, v)),
               b = load<Floats>(values + get_index(slice_count - j, v));
        apply_butterfly(a, b);
        store(values + get_index(j, v), a);
        store(values + get_index(slice_count - j, v), b);
      });
    }
    for (int k = 0; k <= half; ++k) {
      const float* coefficients = rotation.hartley_table + k * slice_count;
      Floats even[4], odd[4] = {};
      unroll<4>([&](int v) { even[v] = load<Floats>(values + get_index(0, v)) * coefficients[0]; });
      for (int j = 1; j <= half; ++j) {
        unroll<4>([&](int v) {
          even[v] += load<Floats>(values + get_index(j, v)) * coefficients[j];
          odd[v] +=
              load<Floats>(values + get_index(slice_count - j, v)) * coefficients[slice_count - j];
        });
      }
      unroll<4>([&](int v) { emit(get_index(k, v), v, even[v] + odd[v]); });
      if (k > 0)
        unroll<4>([&](int v) { emit(get_index(slice_count - k, v), v, even[v] - odd[v]); });
    }
  }
}

// Gives the same bits as hartley_transform(), for a slice count that fits in registers.
template <int kSliceCount, class Emit>
inline void hartley_transform_in_registers(const Rotation& rotation, const float* values,
                                           Emit emit) {
  constexpr int kHalf = kSliceCount / 2;
  const int slice_width = rotation.width / kSliceCount;
  const float* const coefficients = rotation.hartley_table;
  for (int i = 0; i < slice_width; i += kLanes) {
    Floats x[kSliceCount];
    unroll<kSliceCount>([&](int j) { x[j] = load<Floats>(values + j * slice_width + i); });
    unroll<kHalf>([&](int j) { apply_butterfly(x[1 + j], x[kSliceCount - 1 - j]); });
    unroll<kHalf + 1>([&](int k) {
      Floats even = x[0] * coefficients[k * kSliceCount], odd = {};
      unroll<kHalf>([&](int j) {
        even += x[1 + j] * coefficients[k * kSliceCount + 1 + j];
        odd += x[kSliceCount - 1 - j] * coefficients[k * kSliceCount + kSliceCount - 1 - j];
      });
      emit(k * slice_width + i, 2 * k % 4, even + odd);
      if (k > 0) emit((kSliceCount - k) * slice_width + i, (2 * k + 1) % 4, even - odd);
    });
  }
}

// Calls emit(index, accumulator, x) for each vector x of the result. `accumulator` is in [0, 4),
// and lets the caller keep four independent dependency chains. `values` may alias `scratch`.
//
// Multiplications are never fused and the butterflies have a fixed order, so every instruction set
// gives the same bits. `rotation` is a copy, because each store could alias a reference.
template <class Emit>
inline void rotate_and_emit(const Rotation rotation, const float* values, float* scratch,
                            Emit emit) {
  const int width = rotation.width, slice_width = width & -width;
  const auto run_first_pass = [&](auto vector_count) {
    for (int block = 0; block < width; block += vector_count * kLanes) {
      const auto load_scaled = [&](int i) {
        return hadamard_transform_lanes(load<Floats>(values + block + i) *
                                        load<Floats>(rotation.prescale + block + i));
      };
      hadamard_transform<vector_count()>(load_scaled, scratch + block, kLanes);
    }
    return vector_count * kLanes;
  };
  const auto run_pass = [&](auto count, int distance) {
    for (int block = 0; block < width; block += count * distance) {
      for (float* low = scratch + block; low < scratch + block + distance; low += kLanes) {
        hadamard_transform<count()>([&](int i) { return load<Floats>(low + i); }, low, distance);
      }
    }
    return count * distance;
  };
  int transformed_width = slice_width >= 8 * kLanes
                              ? run_first_pass(std::integral_constant<int, 8>{})
                              : run_first_pass(std::integral_constant<int, 4>{});
  while (transformed_width < slice_width) {
    transformed_width = 4 * transformed_width <= slice_width
                            ? run_pass(std::integral_constant<int, 4>{}, transformed_width)
                            : run_pass(std::integral_constant<int, 2>{}, transformed_width);
  }
  switch (rotation.slice_count) {
    case 3:
      return hartley_transform_in_registers<3>(rotation, scratch, emit);
    case 5:
      return hartley_transform_in_registers<5>(rotation, scratch, emit);
    case 7:
      return hartley_transform_in_registers<7>(rotation, scratch, emit);
    case 9:
      return hartley_transform_in_registers<9>(rotation, scratch, emit);
    case 15:
      return hartley_transform_in_registers<15>(rotation, scratch, emit);
    default:
      return hartley_transform(rotation, scratch, emit);
  }
}

[[gnu::flatten]] void rotate(const Rotation& rotation, float* values, float* out) {
  rotate_and_emit(rotation, values, values, [&](int i, int, Floats x) { store(out + i, x); });
}

[[gnu::flatten]] RowScale quantize(const Rotation& rotation, const float* values, float* scratch,
                                   int8_t* out) {
  // The lower bound keeps the scale's inverse and logarithm finite for a zero vector. Rotation
  // spreads a NaN to every element, and max() propagates it to the scale.
  Floats abs_maxima[4];
  unroll<4>([&](int v) { abs_maxima[v] = splat(0x1p-40f); });
  rotate_and_emit(rotation, values, scratch + rotation.width, [&](int i, int v, Floats x) {
    store(scratch + i, x);
    abs_maxima[v] = max(abs_maxima[v], abs(x));
  });
  const Floats abs_max =
      max_lanes(max(max(abs_maxima[0], abs_maxima[1]), max(abs_maxima[2], abs_maxima[3])));
  const Floats inverse = 127.0f / abs_max;
  Ints sum = {};
  for (int i = 0, width = rotation.width; i < width; i += 4 * kLanes) {
    Ints quantized[4];
    unroll<4>([&](int v) {
      quantized[v] = round_to_int(load<Floats>(scratch + i + v * kLanes) * inverse);
    });
    const Ints bytes = pack_bytes<true>(quantized[0], quantized[1], quantized[2], quantized[3]);
    store(out + i, bytes);
    sum = dot_unsigned(sum, bytes, splat(0x01010101));
  }
  return {abs_max[0] / 127.0f, -kZeroPoint * sum_lanes(sum)[0]};
}

// Reduces x [padded_width] to a sum with add(sum, values, index of the first value).
template <class Add>
inline float reduce_row(const float* x, int padded_width, Add add) {
  Floats sums[4] = {};
  for (int i = 0; i < padded_width; i += 4 * kLanes) {
    unroll<4>(
        [&](int v) { sums[v] = add(sums[v], load<Floats>(x + i + v * kLanes), i + v * kLanes); });
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
}

[[gnu::flatten]] void normalize(const Norm& norm, int width, int padded_width, float* x) {
  const auto add = [](Floats sum, Floats values, int) { return sum + values; };
  const float mean = norm.bias ? reduce_row(x, padded_width, add) / float(width) : 0;
  const auto sum_squares = [&](auto has_padding) {
    return reduce_row(x, padded_width, [&](Floats sum, Floats values, int first) {
      Floats deviation = values - mean;
      if (has_padding) deviation = get_lane_indices() < width - first ? deviation : Floats{};
      return fma(deviation, deviation, sum);
    });
  };
  const float sum_of_squares =
      width < padded_width ? sum_squares(std::true_type{}) : sum_squares(std::false_type{});
  const float inverse = 1.0f / __builtin_sqrtf(sum_of_squares / float(width) + norm.epsilon);
  // These are copies, because each store could alias `norm`.
  const float *const weight = norm.weight, *const bias = norm.bias;
  for (int block = 0; block < padded_width; block += 4 * kLanes) {
    unroll<4>([&](int v) {
      const int i = block + v * kLanes;
      const Floats scaled = (load<Floats>(x + i) - mean) * inverse * load<Floats>(weight + i);
      store(x + i, bias ? scaled + load<Floats>(bias + i) : scaled);
    });
  }
}

// tanh|y| = (1 - t) / (1 + t) for t = e^(-2|y|), which cannot overflow.
[[gnu::flatten]] void apply_softcap(float softcap, int padded_width, float* x) {
  const float exponent_scale = -2 * std::numbers::log2e_v<float> / softcap;
  for (int i = 0; i < padded_width; i += kLanes) {
    const Floats values = load<Floats>(x + i), t = exp2(abs(values) * exponent_scale);
    const Floats magnitude = softcap * (1.0f - t) / (1.0f + t);
    store(x + i, values < 0.0f ? -magnitude : magnitude);
  }
}

constexpr int kBlockVectors = kLogitBlockSize / kLanes;

[[gnu::flatten]] void compute_block_maxima(const float* values, int block_count, float* maxima) {
  for (int block = 0; block < block_count; ++block, values += kLogitBlockSize) {
    Floats maximum = load<Floats>(values);
    unroll<kBlockVectors - 1>(
        [&](int v) { maximum = max(maximum, load<Floats>(values + (v + 1) * kLanes)); });
    maxima[block] = max_lanes(maximum)[0];
  }
}

[[gnu::flatten]] void compute_block_exp2(const float* logits, int block_count, float max_logit,
                                         float scale, float* weights, float* sums) {
  for (int block = 0; block < block_count;
       ++block, logits += kLogitBlockSize, weights += kLogitBlockSize) {
    Floats sum = {};
    unroll<kBlockVectors>([&](int v) {
      const Floats weight = exp2((load<Floats>(logits + v * kLanes) - max_logit) * scale);
      store(weights + v * kLanes, weight);
      sum += weight;
    });
    sums[block] = sum_lanes(sum)[0];
  }
}

}  // namespace
}  // namespace tiercel::cpu
