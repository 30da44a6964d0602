#include "model/layers/mlp.h"

namespace tiercel {

DenseMlp::DenseMlp(Backend& backend, const ModelConfig& config, int max_tokens) {
  for (const LayerConfig& layer : config.layers) {
    const auto* moe = std::get_if<MoeConfig>(&layer.mlp);
    if (moe && !moe->shared_expert) continue;
    const DenseMlpConfig& mlp = moe ? *moe->shared_expert : std::get<DenseMlpConfig>(layer.mlp);
    activations_.reserve_width(backend, max_tokens, mlp.intermediate_size);
  }
}

void DenseMlp::forward(ForwardContext& context, const DenseMlpConfig& config,
                       const DenseMlpWeights& weights, const SublayerNorms& norms,
                       TensorView output_gate) const {
  // [rows, hidden_size] -> [rows, intermediate_size] -> [rows, hidden_size]
  const TensorView activations = compute_activations(context, config, weights, norms.input);
  if (output_gate.data) {
    context.backend().transform_rows(
        {.kind = RowTransform::Kind::kSigmoidGate, .factors = output_gate}, activations);
  }
  context.add_to_residual(activations, weights.down_proj, norms.output);
}

TensorView DenseMlp::compute_activations(ForwardContext& context, const DenseMlpConfig& config,
                                         const DenseMlpWeights& weights,
                                         const Norm& input_norm) const {
  const TensorView activations =
      context.slice_active_rows(activations_.get_buffer(config.intermediate_size));
  context.project_residual(input_norm, weights.gate_up_proj, config.activation, activations);
  return activations;
}

}  // namespace tiercel
