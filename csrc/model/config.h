// An architecture as data. Each layer has its own sizes and features.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "backends/expert_ops.h"
#include "backends/op_params.h"
#include "backends/recurrent_ops.h"
#include "model/layers/vision_weights.h"

namespace tiercel {

struct AttentionConfig {
  HeadShape heads;
  int sliding_window = 0;  // see AttentionParams::window
  int rope_index = -1;     // into ModelConfig::ropes, or -1 for none
  float scale = 1;         // multiplies the scores, as does 1 / sqrt(head_size)
  bool has_qk_norm = false;
  bool has_qkv_bias = false;
  bool has_output_bias = false;
  bool has_sinks = false;  // see AttentionParams::sinks
  PositionScale position_scale = {};
  bool has_value_norm = false;       // see AttentionParams; requires has_qk_norm
  bool uses_keys_as_values = false;  // If so, the keys before their norm are also the values.
  // An earlier layer whose keys and values this one reads. It then has none of its own.
  std::optional<int> kv_source_layer = {};
  bool has_output_gate = false;  // If so, a sigmoid gate multiplies each value of the output.

  int query_size() const { return heads.query_heads * heads.head_size; }
  int kv_size() const { return heads.kv_heads * heads.head_size; }
  int kv_part_count() const { return kv_source_layer ? 0 : uses_keys_as_values ? 1 : 2; }
  int query_gate_size() const { return query_size() * (has_output_gate ? 2 : 1); }
  int qkv_size() const { return query_gate_size() + kv_part_count() * kv_size(); }
};

using DeltaNetConfig = DeltaNetShape;

// A causal depthwise convolution of hidden_size channels, between two multiplicative gates.
struct ShortConvConfig {
  int kernel_size;
  bool has_bias = false;  // in the convolution and in both projections
};

using MixerConfig = std::variant<AttentionConfig, DeltaNetConfig, ShortConvConfig>;

struct DenseMlpConfig {
  int intermediate_size;
  Epilogue activation = Epilogue::kSwiGlu;
  bool has_bias = false;
};

// A mixture of experts: each token runs the few dense MLPs that its router logits select.
struct MoeConfig {
  RouterParams router;
  DenseMlpConfig expert;
  std::optional<DenseMlpConfig> shared_expert = {};  // Every token runs it.
  bool has_router_bias = false;                      // in the logits
  bool has_selection_bias = false;                   // see ExpertOps::route_tokens()
  bool has_expert_scales = false;                    // likewise
  // If so, the router and the routed experts have their own input norms, and the shared expert's
  // output and the routed experts' sum are each normalized. The layer must have output norms.
  bool has_branch_norms = false;
  // If so, the shared expert's weight is not 1, but the sigmoid of an extra router logit.
  bool has_shared_expert_gate = false;
  bool is_offloaded = false;  // If so, the routed experts run on Backend::host_backend.
};

using MlpConfig = std::variant<DenseMlpConfig, MoeConfig>;

struct LayerConfig {
  MixerConfig mixer;  // the sublayer that combines information across tokens
  MlpConfig mlp;
  bool has_output_norms = false;    // If so, each sublayer's output is normalized too.
  bool has_residual_scale = false;  // If so, a learned scalar multiplies the layer's result.
};

// The layers in which an image's tokens also attend to its later tokens.
enum class BidirectionalLayers { kNone, kSlidingWindow, kAll };

// How a decoder treats the tokens of an image, besides the M-RoPE that Rope::axes describes.
struct ImageInputConfig {
  BidirectionalLayers bidirectional_layers = BidirectionalLayers::kNone;
  int deepstack_layer_count = 0;  // This many first layers each add a feature to their output.
  int32_t pad_token_id = 0;       // selects their per-layer embeddings

  bool is_bidirectional() const { return bidirectional_layers != BidirectionalLayers::kNone; }
  bool is_bidirectional_in(const KvLayerSpec& layer) const {
    return layer.window > 0 ? is_bidirectional()
                            : bidirectional_layers == BidirectionalLayers::kAll;
  }
};

struct ModelConfig {
  int hidden_size, vocab_size;
  std::vector<LayerConfig> layers;
  std::vector<Rope> ropes = {};
  std::optional<VisionConfig> vision = {};  // If set, this is a vision encoder, with no vocabulary.
  float norm_epsilon = 0;
  float embedding_scale = 1;
  int position_count = 0;       // rows of the learned position_embeddings, if there are any
  int token_type_count = 0;     // rows of token_type_embeddings, if there are any
  bool is_encoder = false;      // If so, attention is bidirectional.
  bool use_layer_norm = false;  // instead of RMS norm
  bool is_post_norm = false;    // If so, a norm's output replaces the residual.
  // If so, the output of the first layer's mixer norm replaces the residual.
  bool has_embedding_norm = false;
  bool has_lm_head = true;       // If not, the model only pools its hidden states.
  int per_layer_input_size = 0;  // see layers/per_layer_input.h; 0 for none
  ImageInputConfig images = {};
  float logit_softcap = 0;  // see RowTransform::Kind::kSoftcap; 0 for none
  // If so, the last of `layers` is not the model's own, but that of a multi-token prediction head.
  bool has_mtp_head = false;
};

std::vector<const MoeConfig*> list_moe_configs(const ModelConfig&);

// Returns the index of the last layer that writes to the cache. Later layers run only for the rows
// whose final hidden state is needed.
int find_last_writing_layer(const ModelConfig&);

// Assigns the attention layers to cache groups. A layer with a kv_source_layer takes no memory.
// The KvLayerIndex::layer of a recurrent layer is its index in StateLayout::layers.
KvCacheLayout plan_kv_layout(const ModelConfig&);

}  // namespace tiercel
