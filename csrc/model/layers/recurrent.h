// The recurrent sublayers: Gated DeltaNet and the gated short convolution.
#pragma once

#include "model/forward_context.h"
#include "model/weights.h"

namespace tiercel {

// One instance runs every recurrent layer of a model, and owns the buffers that they share.
class RecurrentMixer {
 public:
  RecurrentMixer(Backend&, const ModelConfig&, int max_tokens);

  // Advances the state by the active rows, and adds the sublayer's output to the residual. If
  // `is_last_writer`, only the batch's output rows stay active once the state is written.
  void forward(ForwardContext&, const MixerConfig&, const RecurrentWeights&, const SublayerNorms&,
               const StateLayerIndex&, bool is_last_writer) const;

 private:
  // Each returns the input of out_proj.
  TensorView run_delta_net(ForwardContext&, const DeltaNetConfig&, const RecurrentWeights&,
                           const Norm&, const StateLayerIndex&) const;
  TensorView run_short_conv(ForwardContext&, const ShortConvConfig&, const RecurrentWeights&,
                            const Norm&, const StateLayerIndex&) const;

  TensorView projections_;  // [max_tokens, the largest output of in_proj]
  TensorView beta_decay_;   // [max_tokens, the largest output of beta_decay_proj]
  OperandBuffers outputs_;
};

}  // namespace tiercel
