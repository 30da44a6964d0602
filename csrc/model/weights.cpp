#include "model/weights.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <stdexcept>

#include "model/layers/vision_tensors.h"

namespace tiercel {
namespace {

TensorInfo describe_norm(const ModelConfig& model, std::string role, int size,
                         float input_scale = 1) {
  return {.role = std::move(role),
          .part_rows = {1},
          .columns = size,
          .has_bias = model.use_layer_norm,
          .scale = input_scale};
}

void visit_sublayer(const ModelConfig& model, const AttentionConfig& config,
                    AttentionWeights& weights, const TensorVisitor& visit) {
  std::vector<int> part_rows{config.query_gate_size()};
  part_rows.resize(1 + config.kv_part_count(), config.kv_size());
  visit({.role = "qkv_proj",
         .part_rows = part_rows,
         .columns = model.hidden_size,
         .has_bias = config.has_qkv_bias,
         .input_role = "mixer_norm"},
        &weights.qkv_proj);
  if (config.has_qk_norm) {
    visit(describe_norm(model, "q_norm", config.heads.head_size), &weights.q_norm);
  }
  if (config.has_qk_norm && !config.kv_source_layer) {
    visit(describe_norm(model, "k_norm", config.heads.head_size), &weights.k_norm);
  }
  if (config.has_sinks) visit({"sinks", {1}, config.heads.query_heads}, &weights.sinks);
  visit({.role = "o_proj",
         .part_rows = {model.hidden_size},
         .columns = config.query_size(),
         .has_bias = config.has_output_bias},
        &weights.o_proj);
}

void visit_sublayer(const ModelConfig& model, const DeltaNetConfig& config,
                    RecurrentWeights& weights, const TensorVisitor& visit) {
  visit({.role = "in_proj",
         .part_rows = {config.qkv_size(), config.value_size()},
         .columns = model.hidden_size,
         .input_role = "mixer_norm"},
        &weights.in_proj);
  visit({"beta_decay_proj", {config.value_heads, config.value_heads}, model.hidden_size},
        &weights.beta_decay_proj);
  visit({"conv_weight", {config.kernel_size}, config.qkv_size()}, &weights.conv_weight);
  visit({"a_log", {1}, config.value_heads}, &weights.a_log);
  visit({"dt_bias", {1}, config.value_heads}, &weights.dt_bias);
  visit({"gated_norm", {1}, config.value_head_size}, &weights.gated_norm);
  visit({"out_proj", {model.hidden_size}, config.value_size()}, &weights.out_proj);
}

void visit_sublayer(const ModelConfig& model, const ShortConvConfig& config,
                    RecurrentWeights& weights, const TensorVisitor& visit) {
  visit({.role = "in_proj",
         .part_rows = {3 * model.hidden_size},
         .columns = model.hidden_size,
         .has_bias = config.has_bias,
         .input_role = "mixer_norm"},
        &weights.in_proj);
  visit({"conv_weight", {config.kernel_size}, model.hidden_size}, &weights.conv_weight);
  if (config.has_bias) visit({"conv_bias", {1}, model.hidden_size}, &weights.conv_bias);
  visit({"out_proj", {model.hidden_size}, model.hidden_size, config.has_bias}, &weights.out_proj);
}

// `prefix` starts the roles of both matrices.
void visit_mlp(const ModelConfig& model, const DenseMlpConfig& config, const std::string& prefix,
               const std::string& input_role, std::optional<int> expert_index, Linear& gate_up_proj,
               Linear& down_proj, const TensorVisitor& visit) {
  visit({.role = prefix + "gate_up_proj",
         .part_rows = std::vector(is_gated(config.activation) ? 2 : 1, config.intermediate_size),
         .columns = model.hidden_size,
         .has_bias = config.has_bias,
         .is_gated = is_gated(config.activation),
         .input_role = input_role,
         .expert_index = expert_index},
        &gate_up_proj);
  visit({.role = prefix + "down_proj",
         .part_rows = {model.hidden_size},
         .columns = config.intermediate_size,
         .has_bias = config.has_bias,
         .input_role = prefix + "gate_up_proj",
         .expert_index = expert_index,
         .input_expert_index = expert_index},
        &down_proj);
}

void visit_sublayer(const ModelConfig& model, const MoeConfig& config, MoeWeights& weights,
                    const TensorVisitor& visit) {
  const int expert_count = config.router.expert_count;
  if (config.has_branch_norms) {
    visit(describe_norm(model, "router_norm", model.hidden_size), &weights.router_norm);
    visit(describe_norm(model, "expert_norm", model.hidden_size), &weights.expert_norm);
    visit(describe_norm(model, "shared_output_norm", model.hidden_size),
          &weights.shared_output_norm);
    visit(describe_norm(model, "expert_output_norm", model.hidden_size),
          &weights.expert_output_norm);
  }
  visit({.role = "router",
         .part_rows = config.has_shared_expert_gate ? std::vector{expert_count, 1}
                                                    : std::vector{expert_count},
         .columns = model.hidden_size,
         .has_bias = config.has_router_bias,
         .input_role = config.has_branch_norms ? "router_norm" : "mlp_norm"},
        &weights.router);
  if (config.has_selection_bias) {
    visit({"selection_bias", {1}, expert_count}, &weights.selection_bias);
  }
  if (config.has_expert_scales) visit({"expert_scales", {1}, expert_count}, &weights.expert_scales);
  const std::string input_role = config.has_branch_norms ? "expert_norm" : "mlp_norm";
  for (int index = 0; index < expert_count; ++index) {
    visit_mlp(model, config.expert, "expert_", input_role, index, weights.gate_up_projs[index],
              weights.down_projs[index], visit);
  }
  if (config.shared_expert) {
    visit_mlp(model, *config.shared_expert, "shared_", "mlp_norm", {},
              weights.shared_expert.gate_up_proj, weights.shared_expert.down_proj, visit);
  }
}

void visit_per_layer_input(const ModelConfig& model, PerLayerInputWeights& weights,
                           const TensorVisitor& visit) {
  const int size = model.per_layer_input_size;
  visit({"per_layer_gate_proj", {size}, model.hidden_size}, &weights.gate_proj);
  visit({"per_layer_down_proj", {model.hidden_size}, size}, &weights.down_proj);
  // The per-layer input is divided by sqrt(2), and this norm's input is linear in it.
  visit(describe_norm(model, "per_layer_output_norm", model.hidden_size,
                      1 / std::numbers::sqrt2_v<float>),
        &weights.output_norm);
}

void visit_layer(const ModelConfig& model, const LayerConfig& config, LayerWeights& weights,
                 const TensorVisitor& visit) {
  const auto visit_norms = [&](const std::string& prefix, SublayerNorms& norms) {
    visit(describe_norm(model, prefix + "_norm", model.hidden_size), &norms.input);
    if (config.has_output_norms) {
      visit(describe_norm(model, prefix + "_output_norm", model.hidden_size), &norms.output);
    }
  };
  visit_norms("mixer", weights.mixer_norms);
  if (const auto* attention = std::get_if<AttentionConfig>(&config.mixer)) {
    visit_sublayer(model, *attention, weights.mixer, visit);
  } else if (const auto* delta_net = std::get_if<DeltaNetConfig>(&config.mixer)) {
    visit_sublayer(model, *delta_net, weights.recurrent, visit);
  } else {
    visit_sublayer(model, std::get<ShortConvConfig>(config.mixer), weights.recurrent, visit);
  }
  visit_norms("mlp", weights.mlp_norms);
  if (const auto* moe = std::get_if<MoeConfig>(&config.mlp)) {
    visit_sublayer(model, *moe, weights.moe, visit);
  } else {
    visit_mlp(model, std::get<DenseMlpConfig>(config.mlp), "", "mlp_norm", {},
              weights.mlp.gate_up_proj, weights.mlp.down_proj, visit);
  }
  if (model.per_layer_input_size > 0) visit_per_layer_input(model, weights.per_layer_input, visit);
  if (config.has_residual_scale) visit({"residual_scale", {1}, 1}, &weights.residual_scale);
}

void visit_per_layer_embedding(const ModelConfig& model, PerLayerEmbeddingWeights& weights,
                               const TensorVisitor& visit) {
  const int size = model.per_layer_input_size, total_size = size * int(model.layers.size());
  visit({"per_layer_projection", {total_size}, model.hidden_size}, &weights.projection);
  visit(describe_norm(model, "per_layer_norm", size, 1 / std::sqrt(float(model.hidden_size))),
        &weights.norm);
  visit({.role = "per_layer_embeddings",
         .part_rows = {model.vocab_size},
         .columns = total_size,
         .scale = std::sqrt(float(size))},
        &weights.table);
}

void for_each_layer_matrix(const ModelWeights& weights,
                           const std::function<void(const TensorInfo&, const Linear&)>& visit) {
  // for_each_tensor() writes only through its visitor, and this one does not write.
  for_each_tensor(const_cast<ModelWeights&>(weights), [&](const TensorInfo& info, TensorRef ref) {
    if (Linear** matrix = std::get_if<Linear*>(&ref); matrix && info.role != "lm_head") {
      visit(info, **matrix);
    }
  });
}

std::string qualify_role(std::optional<int> layer_index, const std::string& role,
                         std::optional<int> expert_index) {
  const std::string name = expert_index ? role + "." + std::to_string(*expert_index) : role;
  return layer_index ? "layers." + std::to_string(*layer_index) + "." + name : name;
}

}  // namespace

ModelWeights::ModelWeights(ModelConfig model_config)
    : config(std::move(model_config)),
      kv_layout(plan_kv_layout(config)),
      layers(config.layers.size()) {
  if (config.vision) {
    vision.clip_bounds.resize(layers.size());
    vision.mergers.resize(1 + config.vision->deepstack_layers.size());
  }
  for (size_t index = 0; index < layers.size(); ++index) {
    if (const auto* moe = std::get_if<MoeConfig>(&config.layers[index].mlp)) {
      layers[index].moe.gate_up_projs.resize(moe->router.expert_count);
      layers[index].moe.down_projs.resize(moe->router.expert_count);
    }
  }
}

int TensorInfo::rows() const {
  return is_gated ? 2 * pad_width(part_rows[0]) : std::reduce(part_rows.begin(), part_rows.end());
}

std::string TensorInfo::name() const { return qualify_role(layer_index, role, expert_index); }

std::string TensorInfo::input_name() const {
  return input_role.empty() ? "" : qualify_role(layer_index, input_role, input_expert_index);
}

void for_each_tensor(ModelWeights& weights, const TensorVisitor& visit) {
  const ModelConfig& config = weights.config;
  for (int index = 0; index < int(config.layers.size()); ++index) {
    visit_layer(config, config.layers[index], weights.layers[index],
                [&](TensorInfo info, TensorRef ref) {
                  info.layer_index = index;
                  visit(info, ref);
                });
  }
  if (!config.vision || config.vision->has_final_norm) {
    visit(describe_norm(config, "final_norm", config.hidden_size), &weights.final_norm);
  }
  if (config.vision) for_each_vision_tensor(config, weights.vision, visit);
  if (config.has_lm_head) {
    visit({.role = "lm_head",
           .part_rows = {config.vocab_size},
           .columns = config.hidden_size,
           .input_role = "final_norm"},
          &weights.lm_head);
  }
  if (const int width = config.hidden_size; config.has_mtp_head) {
    visit(describe_norm(config, "mtp_embedding_norm", width), &weights.mtp.embedding_norm);
    visit(describe_norm(config, "mtp_hidden_norm", width), &weights.mtp.hidden_norm);
    visit({"mtp_fc", {width}, 2 * width}, &weights.mtp.fc);
    visit(describe_norm(config, "mtp_final_norm", width), &weights.mtp.final_norm);
  }
  const auto visit_table = [&](std::string role, int rows, EmbeddingTable& table, float scale = 1) {
    if (rows == 0) return;
    visit({.role = std::move(role),
           .part_rows = {rows},
           .columns = config.hidden_size,
           .scale = scale},
          &table);
  };
  visit_table("position_embeddings", config.position_count, weights.position_embeddings);
  visit_table("token_type_embeddings", config.token_type_count, weights.token_type_embeddings);
  // The tables of tokens are last, so that the packed file can be prefaulted up to them.
  if (config.per_layer_input_size > 0) {
    visit_per_layer_embedding(config, weights.per_layer_embedding, visit);
  }
  visit_table("embed_tokens", config.vocab_size, weights.embed_tokens, config.embedding_scale);
}

const Linear& get_layer_matrix(const ModelWeights& weights, const std::string& name) {
  const Linear* found = nullptr;
  for_each_layer_matrix(weights, [&](const TensorInfo& info, const Linear& matrix) {
    if (!info.expert_index && info.name() == name) found = &matrix;
  });
  if (!found) throw std::invalid_argument("no layer has a matrix named " + name);
  return *found;
}

ParameterCounts count_layer_parameters(const ModelWeights& weights) {
  ParameterCounts counts;
  const int last_writing_layer = find_last_writing_layer(weights.config);
  for_each_layer_matrix(weights, [&](const TensorInfo& info, const Linear&) {
    const double count = double(info.rows()) * info.columns;
    (info.expert_index ? counts.experts : counts.dense) += count;
    if (info.expert_index) {
      const auto& moe = std::get<MoeConfig>(weights.config.layers[*info.layer_index].mlp);
      if (*info.expert_index >= moe.router.experts_per_token) return;
      counts.active_experts += count;
    }
    if (info.layer_index > last_writing_layer) counts.output_only += count;
  });
  return counts;
}

}  // namespace tiercel
