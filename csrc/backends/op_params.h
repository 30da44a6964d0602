// The parameters of a backend's operations, which its kernels also read.
#pragma once

#include <array>
#include <vector>

#include "kv/kv_cache_layout.h"
#include "tensor/token.h"
#include "tensor/weight_views.h"

namespace tiercel {

// Rows [first, first + count) of a batch use `lora`.
struct LoraRows {
  const PackedLora* lora;
  int first, count;
};

// What a matmul does with its result.
enum class Epilogue {
  kStore,
  kAccumulate,
  kGelu,
  kGeluTanh,
  kSwiGlu,
  kGeGlu,          // with the tanh approximation
  kExactGeGlu,     // with the GELU of kGelu
  kClampedSwiGlu,  // of gpt-oss
};

// A gated layer's tile holds 32 gate rows, then 32 up rows, and yields 32 output columns.
constexpr bool is_gated(Epilogue epilogue) { return epilogue >= Epilogue::kSwiGlu; }

// What Backend::transform_rows() replaces each element x with.
struct RowTransform {
  enum class Kind {
    kClear,        // 0, even if x is NaN
    kScale,        // x * scalar.values[0]
    kAdd,          // x + the element of `factors` at the same index
    kMultiply,     // x * that element
    kSigmoidGate,  // x * the sigmoid of that element, or of the only column of `factors`
    kSoftcap,      // softcap * tanh(x / softcap)
    kClamp,        // x, clamped to the bounds in its column of rows 0 and 1 of `factors`
    kGeGlu,        // Epilogue::kGeGlu of `factors`, which is a gated layer's output with kStore
  };

  Kind kind;
  FloatVector scalar = {};
  TensorView factors = {};  // float32
  float softcap = 0;
};

// By axis (time, row, column): a token's rotary position minus its position in the KV cache.
inline constexpr int kRopeAxisCount = 3;
using RopeOffsets = std::array<int, kRopeAxisCount>;

// A token's position in its sequence, and that sequence's pages in one cache group.
struct TokenSlot {
  const int32_t* pages;  // by position / kPageSize; kNoPage behind a sliding window
  int position;
  int visible;  // The token attends to positions [0, visible) that are within its window.
  RopeOffsets rope_offsets = {};  // They affect only a Rope that has axes.
};

// A rotary position embedding of each head's first 2 * frequencies.size() values.
struct Rope {
  std::vector<float> frequencies;  // radians per position
  float magnitude = 1;
  // For each frequency, the axis of its position (M-RoPE). If empty, each uses the cache position.
  std::vector<int32_t> axes = {};

  bool operator==(const Rope&) const = default;
};

// Multiplies the query at position p by 1 + beta * ln(1 + floor(p / interval)).
struct PositionScale {
  float beta = 0;
  int interval = 1;
};

// How one layer attends. Its head counts and head size are those of its cache group.
struct AttentionParams {
  KvLayerIndex kv = {};
  int rope = -1;                        // an index into the model's ropes, or -1 for none
  int window = 0;                       // A query sees keys at a smaller distance; 0 for all.
  float scale = 1;                      // multiplies the scores, as does 1 / sqrt(head_size)
  Norm query_norm = {}, key_norm = {};  // applied to each head, if they have a weight
  // [query_heads] or null: a score that joins each head's softmax, and has no value.
  const float* sinks = nullptr;
  PositionScale position_scale = {};
  // If so, each value head gets an RMS norm that has no weight, with key_norm's epsilon.
  bool has_value_norm = false;
};

}  // namespace tiercel
