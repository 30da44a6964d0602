#include "model/layers/per_layer_input.h"

namespace tiercel {

PerLayerInput::PerLayerInput(ForwardContext& context, const ModelConfig& config, int max_tokens)
    : size_(config.per_layer_input_size),
      inputs_(context.allocate_step_tensor(size_ * int(config.layers.size()))),
      projections_(context.backend().allocate(max_tokens, inputs_.column_count)),
      activations_(context.backend().allocate_operand(max_tokens, size_)) {}

void PerLayerInput::embed_tokens(ForwardContext& context, const PerLayerEmbeddingWeights& weights,
                                 std::span<const int32_t> token_ids) const {
  const TensorView inputs = context.slice_active_rows(inputs_);
  const EmbeddingLookup lookup{&weights.table, token_ids};
  context.backend().embed({&lookup, 1}, inputs);

  // [rows, hidden_size] -> [rows, layers * size]
  const TensorView projections = context.slice_active_rows(projections_);
  context.project_residual(Norm{}, weights.projection, Epilogue::kStore, projections);
  for (int column = 0; column < inputs.column_count; column += size_) {
    context.backend().add_normalized(projections.slice_columns(column, size_), weights.norm,
                                     inputs.slice_columns(column, size_));
  }
}

void PerLayerInput::forward(ForwardContext& context, const PerLayerInputWeights& weights,
                            int layer_index) const {
  // [rows, hidden_size] -> [rows, size] -> [rows, hidden_size]
  const TensorView activations = context.slice_active_rows(activations_);
  const TensorView input =
      context.slice_active_rows(inputs_).slice_columns(layer_index * size_, size_);
  context.project_residual(Norm{}, weights.gate_proj, Epilogue::kGeluTanh, activations);
  context.backend().transform_rows({.kind = RowTransform::Kind::kMultiply, .factors = input},
                                   activations);
  context.add_to_residual(activations, weights.down_proj, weights.output_norm);
}

}  // namespace tiercel
