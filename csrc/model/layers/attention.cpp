#include "model/layers/attention.h"

#include <algorithm>

namespace tiercel {

Attention::Attention(Backend& backend, const ModelConfig& config, int max_tokens) {
  int max_qkv_size = 0;
  for (const LayerConfig& layer : config.layers) {
    const auto* attention = std::get_if<AttentionConfig>(&layer.mixer);
    if (!attention) continue;
    max_qkv_size = std::max(max_qkv_size, attention->qkv_size());
    outputs_.reserve_width(backend, max_tokens, attention->query_size());
  }
  qkv_ = backend.allocate(max_tokens, max_qkv_size);
}

void Attention::forward(ForwardContext& context, const AttentionConfig& config,
                        const AttentionWeights& weights, const SublayerNorms& norms,
                        KvLayerIndex kv_index, bool is_last_writer) const {
  const int query_size = config.query_size(), kv_size = config.kv_size();
  const int key_start = config.query_gate_size();
  const AttentionParams params{kv_index,
                               config.rope_index,
                               config.sliding_window,
                               config.scale,
                               weights.q_norm,
                               weights.k_norm,
                               weights.sinks.values,
                               config.position_scale,
                               config.has_value_norm};

  // [rows, hidden_size] -> [rows, qkv_size]
  const TensorView qkv = context.slice_active_rows(qkv_).slice_columns(0, config.qkv_size());
  context.project_residual(norms.input, weights.qkv_proj, Epilogue::kStore, qkv);
  if (!config.kv_source_layer) {
    const TensorView keys = qkv.slice_columns(key_start, kv_size);
    context.backend().write_kv(
        params, keys,
        config.uses_keys_as_values ? keys : qkv.slice_columns(key_start + kv_size, kv_size));
  }

  // Other rows affect a row only through the KV cache, which is now complete.
  const TensorView queries = qkv.slice_columns(0, query_size);
  if (is_last_writer) context.drop_non_output_rows(qkv.slice_columns(0, key_start));

  // [rows, query_size] -> [rows, query_size] -> [rows, hidden_size]
  const TensorView output = context.slice_active_rows(outputs_.get_buffer(query_size));
  context.backend().attend(params, context.slice_active_rows(queries), output);
  if (config.has_output_gate) {
    const TensorView gates = context.slice_active_rows(qkv.slice_columns(query_size, query_size));
    context.backend().transform_rows({.kind = RowTransform::Kind::kSigmoidGate, .factors = gates},
                                     output);
  }
  context.add_to_residual(output, weights.o_proj, norms.output);
}

}  // namespace tiercel
