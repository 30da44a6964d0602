#include "model/layers/recurrent.h"

#include <algorithm>

namespace tiercel {

RecurrentMixer::RecurrentMixer(Backend& backend, const ModelConfig& config, int max_tokens) {
  int max_projection_size = 0, max_value_heads = 0;
  for (const LayerConfig& layer : config.layers) {
    if (const auto* delta_net = std::get_if<DeltaNetConfig>(&layer.mixer)) {
      max_projection_size =
          std::max(max_projection_size, delta_net->qkv_size() + delta_net->value_size());
      max_value_heads = std::max(max_value_heads, delta_net->value_heads);
      outputs_.reserve_width(backend, max_tokens, delta_net->value_size());
    } else if (std::holds_alternative<ShortConvConfig>(layer.mixer)) {
      max_projection_size = std::max(max_projection_size, 3 * config.hidden_size);
      outputs_.reserve_width(backend, max_tokens, config.hidden_size);
    }
  }
  if (max_projection_size == 0) return;

  projections_ = backend.allocate(max_tokens, max_projection_size);
  if (max_value_heads > 0) beta_decay_ = backend.allocate(max_tokens, 2 * max_value_heads);
}

void RecurrentMixer::forward(ForwardContext& context, const MixerConfig& config,
                             const RecurrentWeights& weights, const SublayerNorms& norms,
                             const StateLayerIndex& state, bool is_last_writer) const {
  const auto* delta_net = std::get_if<DeltaNetConfig>(&config);
  const TensorView output =
      delta_net
          ? run_delta_net(context, *delta_net, weights, norms.input, state)
          : run_short_conv(context, std::get<ShortConvConfig>(config), weights, norms.input, state);
  if (is_last_writer) context.drop_non_output_rows(output);
  context.add_to_residual(context.slice_active_rows(output), weights.out_proj, norms.output);
}

TensorView RecurrentMixer::run_delta_net(ForwardContext& context, const DeltaNetConfig& config,
                                         const RecurrentWeights& weights, const Norm& norm,
                                         const StateLayerIndex& state) const {
  // [rows, hidden_size] -> [rows, qkv_size + value_size] and [rows, 2 * value_heads]
  const int qkv_size = config.qkv_size(), value_size = config.value_size();
  const TensorView projection =
      context.slice_active_rows(projections_).slice_columns(0, qkv_size + value_size);
  const TensorView beta_decay =
      context.slice_active_rows(beta_decay_).slice_columns(0, 2 * config.value_heads);
  context.project_residual(norm, weights.in_proj, Epilogue::kStore, projection);
  context.project_residual(norm, weights.beta_decay_proj, Epilogue::kStore, beta_decay);

  const TensorView output = context.slice_active_rows(outputs_.get_buffer(value_size));
  context.backend().get_recurrent_ops().run_delta_net(
      {config, state, weights.conv_weight.values, weights.a_log.values, weights.dt_bias.values,
       weights.gated_norm},
      projection.slice_columns(0, qkv_size), beta_decay,
      projection.slice_columns(qkv_size, value_size), output);
  return output;
}

TensorView RecurrentMixer::run_short_conv(ForwardContext& context, const ShortConvConfig& config,
                                          const RecurrentWeights& weights, const Norm& norm,
                                          const StateLayerIndex& state) const {
  // [rows, hidden_size] -> [rows, 3 * hidden_size]
  const int width = weights.in_proj.columns;
  const TensorView projection = context.slice_active_rows(projections_).slice_columns(0, 3 * width);
  context.project_residual(norm, weights.in_proj, Epilogue::kStore, projection);

  const TensorView output = context.slice_active_rows(outputs_.get_buffer(width));
  context.backend().get_recurrent_ops().run_short_conv(
      {config.kernel_size, state, weights.conv_weight.values, weights.conv_bias.values},
      /*values=*/projection.slice_columns(2 * width, width),
      /*input_gates=*/projection.slice_columns(0, width),
      /*output_gates=*/projection.slice_columns(width, width), output);
  return output;
}

}  // namespace tiercel
