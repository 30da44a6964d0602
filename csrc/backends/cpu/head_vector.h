// The kernels before and after attention, which apply a head's norm, rope, rotation and
// quantization.
#pragma once

#include <type_traits>

#include "backends/cpu/rowwise.h"

namespace tiercel::cpu {
namespace {

// One head. Common widths are compile-time constants, so the head stays in registers. kWidth is 0
// for other widths.
template <int kWidth>
class HeadVector {
 public:
  static constexpr int kBatchSize = kWidth == 0 ? 1 : kLanes < 8 ? kLanes : 8;

  // `scratch` is [3 * kCapacity].
  HeadVector(const HeadParams& params, float* scratch) : params_(params), scratch_(scratch) {}

  int width() const { return kWidth ? kWidth : params_.width; }

  template <class Body>
  void for_each_vector(Body body) {
    if constexpr (kWidth > 0) {
      unroll<kWidth / kLanes>([&](int v) { body(v, x_[v]); });
    } else {
      for (int v = 0; v < width() / kLanes; ++v) body(v, x_[v]);
    }
  }

  void read(const float* values, int head_size) {
    if (head_size == width())
      return for_each_vector([&](int v, Floats& x) { x = load<Floats>(values + v * kLanes); });
    __builtin_memset(get_spill_buffer(), 0, width() * sizeof(float));
    __builtin_memcpy(get_spill_buffer(), values, head_size * sizeof(float));
    for_each_vector([&](int v, Floats& x) { x = load<Floats>(get_spill_buffer() + v * kLanes); });
  }

  // Reads a head, and applies the norm and the rope. `cos_sin` holds the token's cosines [width],
  // then its sines, which are negated for the first value of each pair.
  void read_with_rope(const float* values, const float* cos_sin) {
    read(values, params_.head_size);
    const int rope_pair_count = params_.rope_pair_count;
    const int padded_size =
        (params_.head_size + kWidthAlignment - 1) / kWidthAlignment * kWidthAlignment;
    if (params_.norm->weight) {
      __builtin_memset(get_spill_buffer(), 0, kWidthAlignment * sizeof(float));
      spill();
      normalize(*params_.norm, params_.head_size, padded_size, get_spill_buffer());
      for_each_vector([&](int v, Floats& x) { x = load<Floats>(get_spill_buffer() + v * kLanes); });
    }
    if (rope_pair_count == 0) return;
    spill();
    for_each_vector([&](int v, Floats& x) {
      const float* address = get_spill_buffer() + v * kLanes;
      const Floats paired = get_lane_indices() < rope_pair_count - v * kLanes
                                ? load<Floats>(address + rope_pair_count)
                                : load<Floats>(address - rope_pair_count);
      x = x * load<Floats>(cos_sin + v * kLanes) +
          paired * load<Floats>(cos_sin + width() + v * kLanes);
    });
  }

  // Applies an RMS norm that has no weight.
  void divide_by_rms(float epsilon) {
    Floats squares = {};
    for_each_vector([&](int, Floats& x) { squares = fma(x, x, squares); });
    const float mean_square = sum_lanes(squares)[0] / float(params_.head_size);
    const float inverse = 1.0f / __builtin_sqrtf(mean_square + epsilon);
    for_each_vector([&](int, Floats& x) { x *= inverse; });
  }

  // Applies the Hadamard transform. Applying it twice multiplies by the width.
  void rotate() {
    for_each_vector([](int, Floats& x) { x = hadamard_transform_lanes(x); });
    unroll<__builtin_ctz(kCapacity / kLanes)>([&](int stage) {
      for_each_vector([&](int v, Floats& x) {
        if (kLanes << stage < width() && !(v >> stage & 1)) apply_butterfly(x, x_[v | 1 << stage]);
      });
    });
  }

  // The lower bound keeps a scale's inverse and logarithm finite. Rotation spreads a NaN to every
  // element, and max() propagates it.
  Floats get_abs_maxima() {
    Floats abs_max = splat(0x1p-40f);
    for_each_vector([&](int, Floats& x) { abs_max = max(abs_max, abs(x)); });
    return abs_max;
  }

#ifdef TIERCEL_ISA_HAS_SMALL_SUMS
  // Returns, by lane, the lowest absolute maximum at which the quantized values satisfy
  // kMaxQ8LaneSquaredNorm. It raises the scale of about one key in four, by a few percent.
  Floats get_bounding_maxima() {
    static_assert(2 * kLanes == kQ8BlockColumns, "a block must be two vectors");
    Floats max_squared_norm = {};
    for_each_vector([&](int v, Floats& x) {
      if (v % 2) return;
      Floats sums = fma(x, x, x_[v | 1] * x_[v | 1]);
      sums += swap_lanes<1>(sums);
      max_squared_norm = max(max_squared_norm, sums + swap_lanes<4>(sums));
    });
    // Rounding eight values adds at most sqrt(2) to their norm.
    constexpr float kMaxNorm = __builtin_sqrtf(kMaxQ8LaneSquaredNorm) - 1.5f;
    return Floats(_mm256_sqrt_ps(max_squared_norm)) * (127 / kMaxNorm);
  }
#endif

  // Writes the rounded values to `out` [width], and returns their sums by lane.
  Ints write_quantized(int8_t* out) {
    // The sums are unsigned so that they may wrap: on x86, a NaN rounds to INT32_MIN.
    using UnsignedInts = uint32_t __attribute__((vector_size(sizeof(Ints))));
    UnsignedInts sums = {};
    for_each_vector([&](int v, Floats& x) {
      sums += UnsignedInts(round_to_int(x));
      if (v % 4) return;
      const auto quantize_vector = [&](int i) {
        return round_to_int(x_[(v + i) % (width() / kLanes)]);
      };
      const Ints bytes = pack_bytes<true>(quantize_vector(0), quantize_vector(1),
                                          quantize_vector(2), quantize_vector(3));
      __builtin_memcpy(out + v * kLanes, &bytes, min_int(width(), sizeof bytes));
    });
    return Ints(sums);
  }

  // Replaces each value with its rounding residual, in units of 1/256. A NaN becomes -127.
  void replace_with_residuals() {
    for_each_vector([](int, Floats& x) {
      const Floats residual = (x - to_floats(round_to_int(x))) * 256.0f;
      x = residual > 127.0f ? splat(127.0f) : residual > -127.0f ? residual : splat(-127.0f);
    });
  }

  void write(float* out) {
    if (params_.head_size == width())
      return for_each_vector([&](int v, Floats& x) { store(out + v * kLanes, x); });
    spill();
    __builtin_memcpy(out, get_spill_buffer(), params_.head_size * sizeof(float));
  }

  // Processes `count` heads, at most kBatchSize. read(i) loads head i. When consume(i) is called,
  // this vector holds that head, rotated and scaled to an absolute maximum of 127. Lane i of the
  // result is its dequantization scale. Each stage loops over all the heads, because one head's
  // stages form a single dependency chain. With `is_bounded`, the maximum may be below 127.
  template <class Read, class Consume>
  Floats scale_batch(int count, Read read, Consume consume,
                     [[maybe_unused]] bool is_bounded = false) {
    Floats rotated[kBatchSize][kCapacity / kLanes], abs_maxima[kBatchSize];
    for (int i = 0; i < count; ++i) {
      read(i);
      rotate();
      abs_maxima[i] = get_abs_maxima();
#ifdef TIERCEL_ISA_HAS_SMALL_SUMS
      if (is_bounded) abs_maxima[i] = max(get_bounding_maxima(), abs_maxima[i]);
#endif
      for_each_vector([&](int v, Floats& x) { rotated[i][v] = x; });
    }
    for (int i = count; i < kBatchSize; ++i) abs_maxima[i] = splat(1.0f);
    const Floats abs_max = reduce_rows_max<kBatchSize>(abs_maxima), inverse = 127.0f / abs_max;
    for (int i = 0; i < count; ++i) {
      for_each_vector([&](int v, Floats& x) { x = rotated[i][v] * inverse[i]; });
      consume(i);
    }
    return abs_max * (1 / 127.0f);
  }

 private:
  static constexpr int kCapacity = kWidth ? kWidth : kMaxHeadWidth;

  // The rope reads up to half a width on either side of this buffer, and discards those values.
  float* get_spill_buffer() { return scratch_ + kCapacity; }
  void spill() {
    for_each_vector([&](int v, Floats& x) { store(get_spill_buffer() + v * kLanes, x); });
  }

  const HeadParams params_;
  float* const scratch_;
  Floats x_[kCapacity / kLanes];
};

template <class Body>
inline void dispatch_head_width(const HeadParams& params, Body body) {
  alignas(kCacheLineBytes) float scratch[3 * kMaxHeadWidth];
  if (params.width == 32) return body(HeadVector<32>(params, scratch));
  if (params.width == 64) return body(HeadVector<64>(params, scratch));
  if (params.width == 128) return body(HeadVector<128>(params, scratch));
  body(HeadVector<0>(params, scratch));
}

[[gnu::flatten]] void write_kv(const HeadParams& params, const float* cos_sin, const float* keys,
                               const float* values, int head_count, uint8_t* page, int slot) {
  dispatch_head_width(params, [&](auto&& head) {
    const int width = head.width();
    alignas(kCacheLineBytes) int8_t quantized[kMaxHeadWidth];
    const auto store_key = [&](uint8_t* tile) {
      head.write_quantized(quantized);
      for (int k = 0; k < width; k += 4)
        store(tile + k * kPageSize + slot * 4, load<uint32_t>(quantized + k) ^ 0x80808080u);
    };
    const int slice_width = min_int(width, kValueSliceWidth), shift = slot % 4 * 8;
    const int32_t slot_mask = int32_t(0xffu << shift);
    for (int first = 0; first < head_count; first += head.kBatchSize) {
      const int count = min_int(head.kBatchSize, head_count - first);
      const auto get_head_data = [&](int i) { return page + (first + i) * params.head_bytes; };
      const Floats key_scales = head.scale_batch(
          count,
          [&](int i) { head.read_with_rope(keys + (first + i) * params.head_size, cos_sin); },
          [&](int i) {
            store_key(get_head_data(i) + sizeof(PageHeader));
            if (!params.use_16bit_keys) return;
            head.replace_with_residuals();
            store_key(get_head_data(i) + sizeof(PageHeader) + kPageSize * width);
          },
          has_bounded_keys(width, params.use_16bit_keys));
      const auto store_value = [&](int i) {
        uint8_t* tile = get_head_data(i) + sizeof(PageHeader) +
                        (params.use_16bit_keys ? 2 : 1) * kPageSize * width +
                        slot / 4 * slice_width * 4;
        head.for_each_vector([&](int v, Floats& x) {
          uint8_t* words = tile + v * kLanes / slice_width * slice_width * kPageSize +
                           v * kLanes % slice_width * 4;
          store(words, (load<Ints>(words) & ~slot_mask) | (round_to_int(x) << shift & slot_mask));
        });
      };
      const auto read_value = [&](int i) {
        head.read(values + (first + i) * params.head_size, params.head_size);
        if (params.has_value_norm) head.divide_by_rms(params.norm->epsilon);
      };
      const Floats scales = head.scale_batch(count, read_value, store_value) / float(width);
      // A masked slot's zero weight is multiplied by this, so it must not be NaN: the slot may
      // outlive a sequence that failed.
      const Floats inverses = scales == scales ? 1.0f / scales : Floats{};
      const Floats logarithms = log2(scales);
      for (int i = 0; i < count; ++i) {
        auto& header = *reinterpret_cast<PageHeader*>(get_head_data(i));
        header.key_scale[slot] = key_scales[i];
        header.value_scale_inverse[slot] = inverses[i];
        header.value_scale_log2[slot] = logarithms[i];
      }
    }
  });
}

[[gnu::flatten]] void quantize_queries(const HeadParams& params, const Query* queries,
                                       int head_count, float factor, int8_t* quantized,
                                       RowScale* scales) {
  dispatch_head_width(params, [&](auto&& head) {
    constexpr int kBatchSize = std::remove_reference_t<decltype(head)>::kBatchSize;
    const int width = head.width();
    Ints sums[kBatchSize] = {};
    for (int first = 0; first < head_count; first += kBatchSize) {
      const int count = min_int(kBatchSize, head_count - first);
      const Floats query_scales = head.scale_batch(
          count,
          [&](int i) {
            head.read_with_rope(queries[first + i].values, queries[first + i].cos_sin);
          },
          [&](int i) {
            sums[i] = head.write_quantized(quantized);
            if (params.use_16bit_keys) {
              __builtin_memcpy(quantized + 2 * width, quantized, width);
              head.replace_with_residuals();
              const Ints combined_sums = sums[i] + head.write_quantized(quantized + width);
              scales[head_count + first + i].offset = -kZeroPoint * sum_lanes(combined_sums)[0];
            }
            quantized += params.use_16bit_keys ? 3 * width : width;
          });
      const Floats factors = query_scales * (factor / float(width));
      const Ints offsets =
          -kZeroPoint * reduce_rows<kBatchSize>(sums, [](Ints a, Ints b) { return a + b; });
      for (int i = 0; i < count; ++i) scales[first + i] = {factors[i], offsets[i]};
    }
  });
}

[[gnu::flatten]] void write_outputs(const HeadParams& params, const float* rotated,
                                    const Query* queries, int head_count) {
  dispatch_head_width(params, [&](auto&& head) {
    for (int i = 0; i < head_count; ++i) {
      head.read(rotated + i * head.width(), head.width());
      head.rotate();
      head.write(queries[i].output);
    }
  });
}

}  // namespace
}  // namespace tiercel::cpu
