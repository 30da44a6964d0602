// The dense MLP sublayer.
#pragma once

#include "model/forward_context.h"
#include "model/weights.h"

namespace tiercel {

// One instance runs every dense MLP and shared expert of a model, and owns their buffers.
class DenseMlp {
 public:
  DenseMlp(Backend&, const ModelConfig&, int max_tokens);

  // Adds the sublayer's output to the residual of the active rows. If `output_gate` [rows, 1] has
  // data, its sigmoid multiplies the output, which must then have no bias.
  void forward(ForwardContext&, const DenseMlpConfig&, const DenseMlpWeights&, const SublayerNorms&,
               TensorView output_gate = {}) const;

  // Returns the input of down_proj for the active rows, which is valid until the next call.
  TensorView compute_activations(ForwardContext&, const DenseMlpConfig&, const DenseMlpWeights&,
                                 const Norm& input_norm) const;

 private:
  OperandBuffers activations_;
};

}  // namespace tiercel
