#include "model/layers/vision_tensors.h"

namespace tiercel {
namespace {

void visit_clip_bounds(const ModelConfig& model, int layer_index, LayerClipBounds& bounds,
                       const TensorVisitor& visit) {
  const auto visit_matrix = [&](const std::string& role, int input_size, int output_size,
                                ClipBounds& matrix_bounds) {
    TensorInfo info{role + "_input_bounds", {1}, 2 * input_size};
    info.layer_index = layer_index;
    visit(info, &matrix_bounds.input);
    info.role = role + "_output_bounds";
    info.columns = 2 * output_size;
    visit(info, &matrix_bounds.output);
  };
  const LayerConfig& layer = model.layers[layer_index];
  const auto& attention = std::get<AttentionConfig>(layer.mixer);
  const int intermediate_size = std::get<DenseMlpConfig>(layer.mlp).intermediate_size;
  visit_matrix("qkv_proj", model.hidden_size, attention.qkv_size(), bounds.qkv_proj);
  visit_matrix("o_proj", attention.query_size(), model.hidden_size, bounds.o_proj);
  visit_matrix("gate_up_proj", model.hidden_size, 2 * pad_width(intermediate_size),
               bounds.gate_up_proj);
  visit_matrix("down_proj", intermediate_size, model.hidden_size, bounds.down_proj);
}

// `layer_index` is that of a deepstack layer, or empty for the main merger.
void visit_merger(const ModelConfig& model, std::optional<int> layer_index, MergerWeights& weights,
                  const TensorVisitor& visit) {
  const VisionConfig& vision = *model.vision;
  const int size = vision.get_merged_size(model.hidden_size);
  const auto visit_in_layer = [&](TensorInfo info, TensorRef ref) {
    info.layer_index = layer_index;
    visit(info, ref);
  };
  if (vision.pool_scale > 0) {
    visit_in_layer(
        {.role = "merger_norm", .part_rows = {1}, .columns = size, .scale = vision.pool_scale},
        &weights.norm);
  } else if (layer_index) {
    visit_in_layer({"merger_norm", {1}, size, model.use_layer_norm}, &weights.norm);
  }
  if (vision.has_merger_mlp) {
    visit_in_layer({"merger_hidden_proj", {size}, size, true}, &weights.hidden_proj);
  }
  visit_in_layer({"merger_output_proj", {vision.output_size}, size, vision.has_merger_mlp},
                 &weights.output_proj);
}

}  // namespace

void for_each_vision_tensor(const ModelConfig& model, VisionWeights& weights,
                            const TensorVisitor& visit) {
  const VisionConfig& vision = *model.vision;
  visit({"patch_proj", {model.hidden_size}, vision.patch_input_size, vision.has_patch_bias},
        &weights.patch_proj);
  for (int index = 0; vision.has_clipping && index < int(model.layers.size()); ++index) {
    visit_clip_bounds(model, index, weights.clip_bounds[index], visit);
  }
  if (vision.has_standardization) {
    visit({"pool_offset", {1}, model.hidden_size}, &weights.pool_offset);
    visit({"pool_factors", {1}, model.hidden_size}, &weights.pool_factors);
  }
  visit_merger(model, {}, weights.mergers[0], visit);
  for (size_t index = 0; index < vision.deepstack_layers.size(); ++index) {
    visit_merger(model, vision.deepstack_layers[index], weights.mergers[1 + index], visit);
  }
}

}  // namespace tiercel
