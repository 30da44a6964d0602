// Views of the weights that a backend's operations take. None of them owns its memory.
#pragma once

#include "tensor/tensor_view.h"
#include "tensor/weight_format.h"

namespace tiercel {

// y = W x + bias, where W is [rows, columns] and packed in `format`.
struct Linear {
  const uint8_t* packed = nullptr;
  const float* bias = nullptr;  // [pad_width(rows)] or null
  int rows = 0, columns = 0;
  WeightFormat format = WeightFormat::kQ8;
  // [pad_width(columns)] or null: a vector that was subtracted from every row before quantization,
  // and so is not rounded. A layer that has one cannot take a LoRA adapter.
  const float* common = nullptr;
  // [columns] or null: packed column k multiplies input column column_order[k]. It makes the groups
  // of act-order weights adjacent. Only kQ4Unrotated can have one, and LoRA weights ignore it.
  const int32_t* column_order = nullptr;
};

// [rows, columns], either dense in `data` as the checkpoint stores it, or in `packed`.
struct EmbeddingTable {
  const void* data = nullptr;
  DType type = DType::kFloat32;  // of `data`
  int rows = 0, columns = 0;
  float factor = 1;  // multiplies each row that is looked up
  Linear packed = {};

  constexpr bool is_packed() const { return packed.packed != nullptr; }
};

// RMS norm, or layer norm if it has a bias.
struct Norm {
  const float* weight = nullptr;  // [pad_width(width)]
  float epsilon = 0;
  const float* bias = nullptr;  // [pad_width(width)] or null
  bool in_place = false;        // The result also replaces the input, as a post-norm model needs.
};

struct FloatVector {
  const float* values = nullptr;  // [pad_width(size)] or null
  int size = 0;
};

// Adds lora_b [rows, rank] times lora_a [rank, columns] to a Linear's weights.
struct LoraWeights {
  const float* lora_a;
  const float* lora_b;
  int rank;
};

// LoraWeights in one backend's own layout.
struct PackedLora {
  virtual ~PackedLora() = default;
};

}  // namespace tiercel
