// Kernels for recurrent layers and sigmoid gates.
//
// The recurrences run token by token, and a token's arithmetic does not depend on its index in the
// call. Any split of a sequence into calls therefore gives the same bits.
#pragma once

#include "backends/cpu/matmul.h"

namespace tiercel::cpu {
namespace {

constexpr int kRecurrentVectors = kRecurrentBlockWidth / kLanes;
using RecurrentBlock = Floats[kRecurrentVectors];

// Calls body(index of a vector's first value) for each vector in [0, width).
template <class Body>
inline void for_each_vector(int width, Body body) {
  for (int block = 0; block < width; block += kRecurrentBlockWidth) {
    unroll<kRecurrentVectors>([&](int v) { body(block + v * kLanes); });
  }
}

inline void copy_floats(const float* source, int count, float* destination) {
  for_each_vector(count, [&](int i) { store(destination + i, load<Floats>(source + i)); });
}

inline float sum_squares(const float* x, int width) {
  RecurrentBlock sums = {};
  for (int block = 0; block < width; block += kRecurrentBlockWidth) {
    unroll<kRecurrentVectors>([&](int v) {
      const Floats values = load<Floats>(x + block + v * kLanes);
      sums[v] = fma(values, values, sums[v]);
    });
  }
  unroll<kRecurrentVectors - 1>([&](int v) { sums[0] += sums[v + 1]; });
  return sum_lanes(sums[0])[0];
}

// A causal depthwise convolution's inputs: the history that the state holds, then the call's rows.
struct ConvWindow {
  float* values;  // [kernel_size - 1 + row_count][width]
  int width, kernel_size, row_count;

  // Loads the history and the rows, and stores the new history.
  template <class LoadRow>
  void fill(const RecurrentChunk& chunk, LoadRow load_row) const {
    const int history_size = (kernel_size - 1) * width;
    copy_floats(chunk.source_state, history_size, values);
    for (int row = 0; row < row_count; ++row) {
      load_row(chunk.rows[row], values + history_size + row * width);
    }
    copy_floats(values + row_count * width, history_size, chunk.destination_state);
  }

  // Convolves columns [first, first + count) with `weights` [kernel_size][weight_stride], and calls
  // emit(row, column, result), which may overwrite that row of the window.
  template <class Emit>
  void convolve(int first, int count, const float* weights, int weight_stride, Emit emit) const {
    for (int block = 0; block < count; block += kRecurrentBlockWidth) {
      for (int row = 0; row < row_count; ++row) {
        RecurrentBlock sums = {};
        for (int tap = 0; tap < kernel_size; ++tap) {
          const float* x = values + (row + tap) * width + first + block;
          const float* weight = weights + tap * weight_stride + block;
          unroll<kRecurrentVectors>([&](int v) {
            sums[v] = fma(load<Floats>(x + v * kLanes), load<Floats>(weight + v * kLanes), sums[v]);
          });
        }
        unroll<kRecurrentVectors>([&](int v) { emit(row, first + block + v * kLanes, sums[v]); });
      }
    }
  }
};

[[gnu::flatten]] void advance_short_conv(const ShortConvParams& params, int channel_count,
                                         int first, int width, const RecurrentChunk& chunk) {
  const ConvWindow window{chunk.scratch, width, params.kernel_size, chunk.row_count};
  window.fill(chunk, [&](const RecurrentRow& row, float* out) {
    for_each_vector(width, [&](int i) {
      store(out + i,
            load<Floats>(row.inputs[0] + first + i) * load<Floats>(row.inputs[1] + first + i));
    });
  });
  window.convolve(0, width, params.conv_weight + first, channel_count,
                  [&](int index, int column, Floats x) {
                    const RecurrentRow& row = chunk.rows[index];
                    if (!row.out) return;
                    if (params.conv_bias) x += load<Floats>(params.conv_bias + first + column);
                    store(row.out + first + column, x * load<Floats>(row.gates + first + column));
                  });
}

// One token's input to the delta rule of one head.
struct DeltaToken {
  const float *query, *key;
  float* value;  // The output replaces it.
  float beta, decay;
};

// A head's matrix is stored as blocks [key_size][kRecurrentBlockWidth], whose recurrences are
// independent. A block stays in L1 for all the tokens, so memory sees one read and one write of it.
// Each token makes one pass, which also computes the next token's `recalled`, its key times the
// block. The first and the last pass each prefetch half of the block after next.
[[gnu::noinline, gnu::flatten]] void apply_delta_rule(const DeltaToken* tokens, int token_count,
                                                      int key_size, int column, const float* source,
                                                      float* destination) {
  static_assert(kRecurrentBlockWidth * sizeof(float) == 2 * kCacheLineBytes);
  Prefetcher prefetcher{
      reinterpret_cast<const uint8_t*>(source + 2 * key_size * kRecurrentBlockWidth),
      kCacheLineBytes};
  RecurrentBlock recalled = {};
  for (int i = 0; i < key_size; ++i) {
    const Floats key = splat(tokens[0].key[i]);
    prefetcher.advance<1>();
    unroll<kRecurrentVectors>([&](int v) {
      recalled[v] =
          fma(key, load<Floats>(source + i * kRecurrentBlockWidth + v * kLanes), recalled[v]);
    });
  }
  const auto run_pass = [&](const DeltaToken token, const float* next_key, auto is_last) {
    const Floats decay = splat(token.decay);
    RecurrentBlock delta, output = {};
    unroll<kRecurrentVectors>([&](int v) {
      delta[v] =
          (load<Floats>(token.value + column + v * kLanes) - decay * recalled[v]) * token.beta;
      recalled[v] = Floats{};
    });
    for (int i = 0; i < key_size; ++i) {
      const Floats key = splat(token.key[i]), query = splat(token.query[i]);
      const Floats following_key = is_last ? key : splat(next_key[i]);
      const int offset = i * kRecurrentBlockWidth;
      if constexpr (is_last) prefetcher.advance<1>();
      unroll<kRecurrentVectors>([&](int v) {
        const Floats state = fma(decay, load<Floats>(source + offset + v * kLanes), key * delta[v]);
        store(destination + offset + v * kLanes, state);
        output[v] = fma(query, state, output[v]);
        if constexpr (!is_last) recalled[v] = fma(following_key, state, recalled[v]);
      });
    }
    unroll<kRecurrentVectors>([&](int v) { store(token.value + column + v * kLanes, output[v]); });
    source = destination;
  };
  for (int index = 0; index + 1 < token_count; ++index) {
    run_pass(tokens[index], tokens[index + 1].key, std::false_type{});
  }
  run_pass(tokens[token_count - 1], nullptr, std::true_type{});
}

inline void normalize_length(float* x, int width, float length) {
  const float factor = length / __builtin_sqrtf(sum_squares(x, width) + 1e-6f);
  for_each_vector(width, [&](int i) { store(x + i, load<Floats>(x + i) * factor); });
}

// Returns exp(-rate * softplus(x)). A smaller result than e^-40 would only cause subnormal values.
inline float compute_decay(float rate, float x) {
  const float exponent = rate * (x > 20 ? x : __builtin_log1pf(__builtin_expf(x)));
  return exponent > 40 ? 0 : __builtin_expf(-exponent);
}

[[gnu::flatten]] void advance_delta_net(const DeltaNetParams& params, int head,
                                        const RecurrentChunk& chunk) {
  const auto [key_heads, value_heads, key_size, value_size, kernel_size] = params.shape;
  const int key_head = head / (value_heads / key_heads);
  const int value_start = 2 * key_heads * key_size;
  // The head's query, key and value: their columns in the window, their sizes and their columns in
  // the layer's input.
  const struct {
    int first, size, source;
  } parts[] = {{0, key_size, key_head * key_size},
               {key_size, key_size, (key_heads + key_head) * key_size},
               {2 * key_size, value_size, value_start + head * value_size}};

  const ConvWindow window{chunk.scratch, 2 * key_size + value_size, kernel_size, chunk.row_count};
  window.fill(chunk, [&](const RecurrentRow& row, float* out) {
    for (const auto& part : parts) {
      copy_floats(row.inputs[0] + part.source, part.size, out + part.first);
    }
  });
  for (const auto& part : parts) {
    window.convolve(part.first, part.size, params.conv_weight + part.source,
                    value_start + value_heads * value_size, [&](int row, int column, Floats x) {
                      store(window.values + row * window.width + column, silu(x));
                    });
  }

  DeltaToken tokens[kMaxRecurrentRows];
  const float rate = __builtin_expf(params.a_log[head]);
  for (int row = 0; row < chunk.row_count; ++row) {
    float *query = window.values + row * window.width, *key = query + key_size;
    normalize_length(query, key_size, 1 / __builtin_sqrtf(float(key_size)));
    normalize_length(key, key_size, 1);
    const float* beta_decay = chunk.rows[row].inputs[1];
    tokens[row] = {query, key, key + key_size, 1 / (1 + __builtin_expf(-beta_decay[head])),
                   compute_decay(rate, beta_decay[value_heads + head] + params.dt_bias[head])};
  }
  for (int column = 0; column < value_size; column += kRecurrentBlockWidth) {
    const int offset = (kernel_size - 1) * window.width + column * key_size;
    apply_delta_rule(tokens, chunk.row_count, key_size, column, chunk.source_state + offset,
                     chunk.destination_state + offset);
  }

  for (int index = 0; index < chunk.row_count; ++index) {
    const RecurrentRow& row = chunk.rows[index];
    if (!row.out) continue;
    const float *x = tokens[index].value, *gates = row.gates + head * value_size;
    const float mean_square = sum_squares(x, value_size) / float(value_size);
    const float factor = 1 / __builtin_sqrtf(mean_square + params.gated_norm.epsilon);
    for_each_vector(value_size, [&](int i) {
      store(row.out + head * value_size + i, load<Floats>(x + i) * factor *
                                                 load<Floats>(params.gated_norm.weight + i) *
                                                 silu(load<Floats>(gates + i)));
    });
  }
}

[[gnu::flatten]] void apply_sigmoid_gate(const float* gates, bool is_scalar, int width, float* x) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats gate = is_scalar ? splat(*gates) : load<Floats>(gates + i);
    const Floats values = load<Floats>(x + i);
    const Floats gated = multiply_by_sigmoid(values, gate * kSiluCoefficient0);
    store(x + i, get_lane_indices() < width - i ? gated : values);
  }
}

}  // namespace
}  // namespace tiercel::cpu
