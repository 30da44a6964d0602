// The operations of the layers that keep a recurrent state instead of keys and values.
#pragma once

#include <span>

#include "kv/recurrent_state.h"
#include "tensor/weight_views.h"

namespace tiercel {

// A DeltaNet's head sizes and a convolution's channel count are multiples of this.
inline constexpr int kRecurrentBlockWidth = 32;

// Gated DeltaNet. A key head serves value_heads / key_heads consecutive value heads.
struct DeltaNetShape {
  int key_heads, value_heads;
  int key_head_size, value_head_size;
  int kernel_size;  // of the convolution, in tokens

  constexpr int key_size() const { return key_heads * key_head_size; }
  constexpr int value_size() const { return value_heads * value_head_size; }
  constexpr int qkv_size() const { return 2 * key_size() + value_size(); }

  // Each value head's state is its last kernel_size - 1 queries, keys and values before the
  // convolution, then its matrix. Heads that share a key head each have a copy of its history, so
  // they can be updated in place independently.
  constexpr int head_qkv_size() const { return 2 * key_head_size + value_head_size; }
  constexpr int head_state_size() const {
    return (kernel_size - 1) * head_qkv_size() + key_head_size * value_head_size;
  }
};

struct DeltaNetParams {
  DeltaNetShape shape;
  StateLayerIndex state;
  const float* conv_weight;  // [kernel_size][qkv_size]; the last row multiplies the token itself
  const float *a_log, *dt_bias;  // [value_heads]
  Norm gated_norm;               // of one value head
};

// The state is the last kernel_size - 1 inputs of the convolution.
struct ShortConvParams {
  int kernel_size;
  StateLayerIndex state;
  const float* conv_weight;  // [kernel_size][channels], as in DeltaNetParams
  const float* conv_bias;    // [channels] or null
};

// Each operation runs the latest tasks on one layer's part of the state slots. Its first two
// tensors are the inputs that a row of the replay log holds, one after the other. `out` may be an
// operand. The contract of Backend applies, including batch invariance.
class RecurrentOps {
 public:
  virtual ~RecurrentOps() = default;

  virtual void set_state_tasks(std::span<const StateTask>) = 0;

  // `qkv` is [tokens, qkv_size]: all queries, then keys, then values. `beta_decay` is
  // [tokens, 2 * value_heads]: each head's b, then each head's a. `gates` and `out` are
  // [tokens, value_size]. With S [key_head_size, value_head_size] as a value head's matrix:
  //
  //   q, k, v = silu(convolution(qkv))
  //   q, k    = each divided by sqrt(its sum of squares + 1e-6), and q by sqrt(key_head_size)
  //   S       = S * exp(-exp(a_log) * softplus(a + dt_bias))
  //   S       = S + outer(k, sigmoid(b) * (v - k S))
  //   out     = gated_norm(q S) * silu(gates)
  virtual void run_delta_net(const DeltaNetParams&, TensorView qkv, TensorView beta_decay,
                             TensorView gates, TensorView out) = 0;

  // out = output_gates * convolution(input_gates * values). All are [tokens, channels].
  virtual void run_short_conv(const ShortConvParams&, TensorView values, TensorView input_gates,
                              TensorView output_gates, TensorView out) = 0;
};

}  // namespace tiercel
