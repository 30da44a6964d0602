#include "model/transformer.h"

namespace tiercel {
namespace {

bool is_offloaded(const ModelConfig& config, int layer_index) {
  const auto* moe = std::get_if<MoeConfig>(&config.layers[layer_index].mlp);
  return moe && moe->is_offloaded;
}

// Returns whether the tensor is one that RoutedExperts reads.
bool belongs_to_routed_experts(const TensorInfo& info) {
  return info.expert_index || info.role == "expert_norm" || info.role == "selection_bias" ||
         info.role == "expert_scales";
}

ModelWeights upload_model(Backend& backend, ModelWeights weights) {
  // Offloaded experts need a view of their input norm in host memory.
  for (int index = 0; index < int(weights.layers.size()); ++index) {
    LayerWeights& layer = weights.layers[index];
    if (is_offloaded(weights.config, index) && !layer.moe.expert_norm.weight)
      layer.moe.expert_norm = layer.mlp_norms.input;
  }
  for_each_tensor(weights, [&](const TensorInfo& info, TensorRef ref) {
    Linear** matrix = std::get_if<Linear*>(&ref);
    if (belongs_to_routed_experts(info) && is_offloaded(weights.config, *info.layer_index)) {
      if (matrix) backend.host_backend->upload_weights(**matrix);
      return;
    }
    if (matrix) return backend.upload_weights(**matrix);
    if (Norm** norm = std::get_if<Norm*>(&ref)) return backend.upload_weights(**norm, info.columns);
    if (auto** vector = std::get_if<FloatVector*>(&ref)) return backend.upload_weights(**vector);
    backend.upload_weights(*std::get<EmbeddingTable*>(ref));
  });
  return weights;
}

}  // namespace

Transformer::Transformer(Backend& backend, ModelWeights weights, int max_tokens)
    : backend_(backend),
      weights_(upload_model(backend, std::move(weights))),
      context_(backend, weights_.config, max_tokens),
      attention_(backend, weights_.config, max_tokens),
      recurrent_mixer_(backend, weights_.config, max_tokens),
      dense_mlp_(backend, weights_.config, max_tokens),
      moe_(backend, weights_.config, max_tokens, dense_mlp_),
      last_writing_layer_(find_last_writing_layer(weights_.config)) {
  const ModelConfig& config = weights_.config;
  if (config.per_layer_input_size > 0) per_layer_input_.emplace(context_, config, max_tokens);
  if (config.has_mtp_head) mtp_input_.emplace(backend, config, max_tokens);
  if (const int count = config.images.deepstack_layer_count)
    deepstack_features_ = context_.allocate_step_tensor(count * config.hidden_size);
  if (config.has_lm_head) logits_ = backend.allocate(backend.max_logit_rows, config.vocab_size);
}

void Transformer::forward(const Batch& batch) {
  context_.begin_step(batch);
  if (weights_.kv_layout.state.slot_size > 0) {
    backend_.get_recurrent_ops().set_state_tasks(batch.state_tasks);
  }
  embed_tokens(batch);
  // In a plain decode step, the layers' operations depend only on the number of rows.
  const bool is_repeatable = batch.output_rows.size() == batch.token_ids.size() &&
                             batch.image_rows.empty() &&
                             std::ranges::all_of(batch.adapters, std::logical_not());
  if (is_repeatable) {
    backend_.run_repeatable(int(batch.token_ids.size()), [&] { run_layers(batch); });
  } else {
    run_layers(batch);
  }
  if (mtp_input_) {  // Its layer is the last writer, so every row is still active.
    mtp_input_->save_hidden_states(context_, weights_.final_norm);
    context_.drop_non_output_rows();
  }
}

void Transformer::run_layers(const Batch& batch) {
  const size_t layer_count = weights_.layers.size() - weights_.config.has_mtp_head;
  const int deepstack_count =
      batch.image_rows.empty() ? 0 : weights_.config.images.deepstack_layer_count;
  if (deepstack_count > 0) upload_deepstack_features(batch);
  for (int index = 0; index < int(layer_count); ++index) {
    run_layer(index);
    if (index >= deepstack_count) continue;
    const int width = weights_.config.hidden_size;
    context_.add_to_residual(
        context_.slice_active_rows(deepstack_features_).slice_columns(index * width, width));
  }
}

void Transformer::forward_mtp_head(const Batch& batch, std::span<const int> hidden_rows) {
  context_.begin_step(batch);
  embed_tokens(batch);
  mtp_input_->forward(context_, weights_.mtp, hidden_rows);
  run_layer(weights_.layers.size() - 1);
  if (!batch.output_rows.empty()) mtp_input_->save_hidden_states(context_, weights_.mtp.final_norm);
}

void Transformer::embed_tokens(const Batch& batch) {
  std::vector<EmbeddingLookup> lookups{{&weights_.embed_tokens, batch.token_ids}};
  if (weights_.config.token_type_count > 0) {
    lookups.push_back({&weights_.token_type_embeddings, batch.token_type_ids});
  }
  if (weights_.config.position_count > 0) {
    lookups.push_back({&weights_.position_embeddings, batch.positions});
  }
  backend_.embed(lookups, context_.residual());
  for (const auto& [first_row, embeddings] : batch.image_rows) {
    backend_.upload_rows(embeddings.slice_columns(0, weights_.config.hidden_size),
                         context_.residual().slice_rows(first_row, embeddings.row_count));
  }
  if (per_layer_input_)
    per_layer_input_->embed_tokens(context_, weights_.per_layer_embedding, batch.token_ids);
}

// The features of a text token are zero.
void Transformer::upload_deepstack_features(const Batch& batch) {
  const TensorView features = context_.slice_active_rows(deepstack_features_);
  backend_.transform_rows({.kind = RowTransform::Kind::kClear}, features);
  for (const auto& [first_row, embeddings] : batch.image_rows) {
    backend_.upload_rows(
        embeddings.slice_columns(weights_.config.hidden_size, features.column_count),
        features.slice_rows(first_row, embeddings.row_count));
  }
}

void Transformer::run_layer(size_t index) {
  const LayerConfig& config = weights_.config.layers[index];
  const LayerWeights& layer = weights_.layers[index];
  const bool is_last_writer = index == last_writing_layer_;
  const KvLayerIndex cache_index = weights_.kv_layout.layers[index];
  if (const auto* attention = std::get_if<AttentionConfig>(&config.mixer)) {
    attention_.forward(context_, *attention, layer.mixer, layer.mixer_norms, cache_index,
                       is_last_writer);
  } else {
    recurrent_mixer_.forward(context_, config.mixer, layer.recurrent, layer.mixer_norms,
                             weights_.kv_layout.state.layers[cache_index.layer], is_last_writer);
  }
  if (const auto* moe = std::get_if<MoeConfig>(&config.mlp)) {
    moe_.forward(context_, *moe, layer.moe, layer.mlp_norms);
  } else {
    dense_mlp_.forward(context_, std::get<DenseMlpConfig>(config.mlp), layer.mlp, layer.mlp_norms);
  }
  if (per_layer_input_) per_layer_input_->forward(context_, layer.per_layer_input, int(index));
  if (config.has_residual_scale) context_.scale_residual(layer.residual_scale);
}

TensorView Transformer::compute_logits(int first, int count) {
  return project_logits(context_.residual().slice_rows(first, count), weights_.final_norm);
}

TensorView Transformer::project_logits(TensorView hidden_states, const Norm& norm) {
  const TensorView logits = logits_.slice_rows(0, hidden_states.row_count);
  backend_.linear(hidden_states, &norm, weights_.lm_head, Epilogue::kStore, logits, {});
  if (const float softcap = weights_.config.logit_softcap; softcap > 0) {
    backend_.transform_rows({.kind = RowTransform::Kind::kSoftcap, .softcap = softcap}, logits);
  }
  return logits;
}

void Transformer::pool_outputs(std::span<const PoolTask> tasks) {
  backend_.pool_rows(context_.residual(), weights_.final_norm, tasks);
}

}  // namespace tiercel
