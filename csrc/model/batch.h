// The input of a forward pass.
#pragma once

#include <vector>

#include "backends/op_params.h"
#include "model/lora_adapter.h"
#include "tensor/tensor_view.h"

namespace tiercel {

// Consecutive rows of a batch that are image tokens.
struct ImageRows {
  int first_row;
  // Host memory, [rows, (1 + deepstack_layer_count) * hidden_size]. The first hidden_size columns
  // replace the token's embedding, and the others are its DeepStack features.
  TensorView embeddings;
};

// A row is one token of the step.
struct Batch {
  std::vector<int32_t> token_ids, positions, token_type_ids;  // [row]
  std::vector<std::vector<TokenSlot>> slots;                  // [cache group][row]
  std::vector<const LoraAdapter*> adapters;                   // [row]; null for the base model
  std::vector<int> output_rows;        // the rows whose final hidden state is needed, ascending
  std::vector<StateTask> state_tasks;  // one for each sequence, if the model has recurrent layers
  std::vector<ImageRows> image_rows;
};

}  // namespace tiercel
