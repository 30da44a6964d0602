// The attention sublayer.
#pragma once

#include "model/forward_context.h"
#include "model/weights.h"

namespace tiercel {

// One instance runs every attention layer of a model, and owns the buffers that they share.
class Attention {
 public:
  Attention(Backend&, const ModelConfig&, int max_tokens);

  // Writes the KV of the active rows, and adds the sublayer's output to the residual. In the last
  // layer that writes KV, only the batch's output rows stay active once the KV is written.
  void forward(ForwardContext&, const AttentionConfig&, const AttentionWeights&,
               const SublayerNorms&, KvLayerIndex, bool is_last_writer) const;

 private:
  TensorView qkv_;  // [max_tokens, the largest qkv_size]
  OperandBuffers outputs_;
};

}  // namespace tiercel
