// A model's weights, and the table that lists every tensor in them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "model/config.h"

namespace tiercel {

// In these structs, a tensor that the config does not have is left empty.
struct AttentionWeights {
  Linear qkv_proj;  // the rows of all queries, then any output gates, keys and values
  Norm q_norm, k_norm;
  FloatVector sinks;
  Linear o_proj;
};

// The weights of a Gated DeltaNet or a short convolution. backends/recurrent_ops.h defines them.
struct RecurrentWeights {
  // A DeltaNet's rows are its queries, keys, values and gates. A convolution's are its input gates,
  // output gates and values.
  Linear in_proj;
  Linear beta_decay_proj;  // apart from in_proj, so that it can have a wider format
  FloatVector conv_weight, conv_bias, a_log, dt_bias;
  Norm gated_norm;
  Linear out_proj;
};

struct DenseMlpWeights {
  Linear gate_up_proj;  // interleaved as is_gated() describes, or only the up rows
  Linear down_proj;
};

struct MoeWeights {
  Linear router;  // a row for each expert, then one for the shared expert's gate if it has one
  FloatVector selection_bias, expert_scales;
  Norm router_norm, expert_norm, shared_output_norm, expert_output_norm;  // the branch norms
  std::vector<Linear> gate_up_projs, down_projs;  // [expert], as in DenseMlpWeights
  DenseMlpWeights shared_expert;
};

// Computes the per-layer inputs of all layers.
struct PerLayerEmbeddingWeights {
  EmbeddingTable table;  // [vocab_size, layers * per_layer_input_size]
  Linear projection;     // of the token's main embedding
  Norm norm;             // of each layer's part of that projection
};

// Adds one layer's per-layer input to the residual.
struct PerLayerInputWeights {
  Linear gate_proj, down_proj;
  Norm output_norm;
};

// The norms of a sublayer's input and output.
struct SublayerNorms {
  Norm input, output;
};

struct LayerWeights {
  SublayerNorms mixer_norms;
  AttentionWeights mixer;
  RecurrentWeights recurrent;
  SublayerNorms mlp_norms;
  DenseMlpWeights mlp;
  MoeWeights moe;
  PerLayerInputWeights per_layer_input;
  FloatVector residual_scale;
};

// The tensors of a multi-token prediction head, apart from its layer. It shares embed_tokens and
// lm_head with the model.
struct MtpWeights {
  Norm embedding_norm, hidden_norm;
  Linear fc;  // its columns take an embedding, then a hidden state
  Norm final_norm;
};

// The tensors are views of memory that the caller keeps alive. for_each_tensor() binds them.
struct ModelWeights {
  explicit ModelWeights(ModelConfig);

  ModelConfig config;
  KvCacheLayout kv_layout;
  EmbeddingTable embed_tokens, position_embeddings, token_type_embeddings;
  PerLayerEmbeddingWeights per_layer_embedding;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  Linear lm_head;
  MtpWeights mtp;
  VisionWeights vision;
};

// One row of the tensor table.
struct TensorInfo {
  std::string role;  // such as "o_proj"; unique within a layer or an expert
  // A fused matrix has several parts, in this order. A norm is one row, as are most vectors.
  std::vector<int> part_rows;
  int columns;
  bool has_bias = false;
  bool is_gated = false;  // If so, its two parts are padded and interleaved.
  // The tensor whose output, after any activation, is this one's input. Packing estimates the
  // input's magnitudes from it. Empty if the weights do not determine them.
  std::string input_role = "";
  std::optional<int> layer_index = {};
  std::optional<int> expert_index = {};
  std::optional<int> input_expert_index = {};  // of the tensor with `input_role`
  float scale = 1;  // multiplies the rows of an embedding table, or the input of a norm

  int rows() const;
  std::string name() const;        // such as "layers.3.o_proj" or "layers.3.expert_down_proj.7"
  std::string input_name() const;  // or ""
};

using TensorRef = std::variant<Linear*, Norm*, EmbeddingTable*, FloatVector*>;
using TensorVisitor = std::function<void(const TensorInfo&, TensorRef)>;

// The tensor table: visits every tensor that the config has, each after its input. Loading,
// packing, binding, upload, LoRA and the memory plan all derive their lists from it.
void for_each_tensor(ModelWeights&, const TensorVisitor&);

// Returns the matrix with this name, other than lm_head and the routed experts. Throws
// std::invalid_argument if there is none.
const Linear& get_layer_matrix(const ModelWeights&, const std::string& name);

// Numbers of weights in all matrices but lm_head.
struct ParameterCounts {
  double dense = 0;           // outside the routed experts
  double experts = 0;         // in all routed experts
  double active_experts = 0;  // in the routed experts that one token selects
  double output_only = 0;     // of dense and active_experts, those after the last writing layer
};

ParameterCounts count_layer_parameters(const ModelWeights&);

}  // namespace tiercel
