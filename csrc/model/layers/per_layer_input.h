// Per-layer embeddings: each token has a small input for each layer, besides the residual.
#pragma once

#include "model/forward_context.h"
#include "model/weights.h"

namespace tiercel {

// One instance runs this sublayer in every layer of a model that has a per_layer_input_size.
class PerLayerInput {
 public:
  PerLayerInput(ForwardContext&, const ModelConfig&, int max_tokens);

  // Computes the inputs of all layers. The residual must hold the rows' input embeddings.
  void embed_tokens(ForwardContext&, const PerLayerEmbeddingWeights&,
                    std::span<const int32_t> token_ids) const;

  // Gates one layer's input with the residual of the active rows, and adds its projection to them.
  void forward(ForwardContext&, const PerLayerInputWeights&, int layer_index) const;

 private:
  const int size_;
  const TensorView inputs_, projections_;  // [max_tokens, layers * size_]
  const TensorView activations_;           // [max_tokens, size_]
};

}  // namespace tiercel
