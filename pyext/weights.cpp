#include "weights.h"

#include <pybind11/native_enum.h>

#include <algorithm>
#include <map>

namespace tiercel::python {
namespace {

constexpr int kMaxExpertCount = 4096, kMaxDeepstackLayers = 64;
constexpr int kMaxPatchInputSize = 1 << 16, kMaxMergeSize = 16;
constexpr int kMaxPerLayerTableColumns = 1 << 24;
constexpr int kMaxDeltaNetHeads = 1024, kMaxDeltaNetHeadSize = 512, kMaxKernelSize = 16;

const std::map<std::string, Epilogue> kActivations = {{"gelu", Epilogue::kGelu},
                                                      {"gelu_tanh", Epilogue::kGeluTanh},
                                                      {"swiglu", Epilogue::kSwiGlu},
                                                      {"geglu", Epilogue::kGeGlu},
                                                      {"exact_geglu", Epilogue::kExactGeGlu},
                                                      {"clamped_swiglu", Epilogue::kClampedSwiGlu}};
const std::map<std::string, DType> kDTypes = {
    {"F32", DType::kFloat32}, {"F16", DType::kFloat16}, {"BF16", DType::kBFloat16}};
const std::map<std::string, BidirectionalLayers> kBidirectionalLayers = {
    {"none", BidirectionalLayers::kNone},
    {"sliding_window", BidirectionalLayers::kSlidingWindow},
    {"all", BidirectionalLayers::kAll}};

template <class T>
T get_field(const py::handle& object, const char* name) {
  return object.attr(name).cast<T>();
}

// Returns the index of `rope` in `ropes`, after appending it if it is new. Layers with equal
// rotations then share one table.
int intern_rope(const py::handle& rope, int head_size, std::vector<Rope>& ropes) {
  if (rope.is_none()) return -1;
  const Rope converted{get_field<std::vector<float>>(rope, "frequencies"),
                       get_field<float>(rope, "magnitude"),
                       get_field<std::vector<int32_t>>(rope, "axes")};
  require(2 * converted.frequencies.size() <= size_t(head_size),
          "RoPE has " + std::to_string(converted.frequencies.size()) +
              " frequencies, more than half of head_size (" + std::to_string(head_size) + ")");
  require(converted.axes.empty() || converted.axes.size() == converted.frequencies.size(),
          "RoPE must have one axis for each frequency, or none");
  for (const int32_t axis : converted.axes)
    require_in_range("a RoPE axis", axis, 0, kRopeAxisCount - 1);
  const auto found = std::ranges::find(ropes, converted);
  if (found != ropes.end()) return int(found - ropes.begin());
  ropes.push_back(converted);
  return int(ropes.size()) - 1;
}

PositionScale read_position_scale(const py::handle& scale) {
  if (scale.is_none()) return {};
  return {get_field<float>(scale, "beta"), get_field<int>(scale, "interval")};
}

AttentionConfig read_attention_config(const py::handle& config, bool use_16bit_keys,
                                      std::vector<Rope>& ropes) {
  HeadShape heads =
      make_head_shape(get_field<int>(config, "query_heads"), get_field<int>(config, "kv_heads"),
                      get_field<int>(config, "head_size"));
  heads.use_16bit_keys = use_16bit_keys;
  return {.heads = heads,
          .sliding_window = get_field<int>(config, "sliding_window"),
          .rope_index = intern_rope(config.attr("rope"), heads.head_size, ropes),
          .scale = get_field<float>(config, "scale"),
          .has_qk_norm = get_field<bool>(config, "has_qk_norm"),
          .has_qkv_bias = get_field<bool>(config, "has_qkv_bias"),
          .has_output_bias = get_field<bool>(config, "has_output_bias"),
          .has_sinks = get_field<bool>(config, "has_sinks"),
          .position_scale = read_position_scale(config.attr("position_scale")),
          .has_value_norm = get_field<bool>(config, "has_value_norm"),
          .uses_keys_as_values = get_field<bool>(config, "uses_keys_as_values"),
          .kv_source_layer = get_field<std::optional<int>>(config, "kv_source_layer"),
          .has_output_gate = get_field<bool>(config, "has_output_gate")};
}

// Checks the last of `model`'s layers.
void validate_last_layer(const ModelConfig& model) {
  const LayerConfig& layer = model.layers.back();
  if (const auto* moe = std::get_if<MoeConfig>(&layer.mlp)) {
    require(!model.is_post_norm, "a mixture-of-experts layer does not support is_post_norm");
    require(moe->has_branch_norms == layer.has_output_norms &&
                (moe->shared_expert || !moe->has_branch_norms),
            "a mixture-of-experts layer has output norms only with has_branch_norms and a "
            "shared_expert");
  }
  if (!std::holds_alternative<AttentionConfig>(layer.mixer)) return;
  const auto& attention = std::get<AttentionConfig>(layer.mixer);
  require(attention.has_qk_norm || !attention.has_value_norm,
          "has_value_norm requires has_qk_norm");
  if (!attention.kv_source_layer) return;
  require(!model.is_encoder, "an encoder does not support kv_source_layer");
  require_in_range("kv_source_layer", *attention.kv_source_layer, 0, int(model.layers.size()) - 2);
  const auto* source =
      std::get_if<AttentionConfig>(&model.layers[*attention.kv_source_layer].mixer);
  require(source && source->heads == attention.heads &&
              source->sliding_window == attention.sliding_window,
          "layer " + std::to_string(model.layers.size() - 1) +
              " reads the keys and values of layer " + std::to_string(*attention.kv_source_layer) +
              ", whose heads or sliding window differ");
}

int read_size(const py::handle& config, const char* name, int max) {
  const int size = get_field<int>(config, name);
  require_in_range(name, size, 1, max);
  return size;
}

void require_multiple(const std::string& name, int value, const std::string& divisor_name,
                      int divisor) {
  require(value % divisor == 0, name + " (" + std::to_string(value) + ") must be a multiple of " +
                                    divisor_name + " (" + std::to_string(divisor) + ")");
}

DeltaNetConfig read_delta_net_config(const py::handle& config) {
  const DeltaNetConfig result{
      .key_heads = read_size(config, "key_heads", kMaxDeltaNetHeads),
      .value_heads = read_size(config, "value_heads", kMaxDeltaNetHeads),
      .key_head_size = read_size(config, "key_head_size", kMaxDeltaNetHeadSize),
      .value_head_size = read_size(config, "value_head_size", kMaxDeltaNetHeadSize),
      .kernel_size = read_size(config, "kernel_size", kMaxKernelSize)};
  require_multiple("value_heads", result.value_heads, "key_heads", result.key_heads);
  require_multiple("key_head_size", result.key_head_size, "the block width", kRecurrentBlockWidth);
  require_multiple("value_head_size", result.value_head_size, "the block width",
                   kRecurrentBlockWidth);
  return result;
}

MixerConfig read_mixer_config(const py::handle& config, bool use_16bit_keys, ModelConfig& model) {
  if (py::hasattr(config, "value_heads")) return read_delta_net_config(config);
  if (!py::hasattr(config, "kernel_size")) {
    return read_attention_config(config, use_16bit_keys, model.ropes);
  }
  require_multiple("hidden_size", model.hidden_size, "the block width", kRecurrentBlockWidth);
  return ShortConvConfig{read_size(config, "kernel_size", kMaxKernelSize),
                         get_field<bool>(config, "has_bias")};
}

DenseMlpConfig read_dense_mlp_config(const py::handle& config) {
  return {.intermediate_size = get_field<int>(config, "intermediate_size"),
          .activation = kActivations.at(get_field<std::string>(config, "activation")),
          .has_bias = get_field<bool>(config, "has_bias")};
}

RouterParams read_router_params(const py::handle& config) {
  const RouterParams router{.expert_count = get_field<int>(config, "expert_count"),
                            .experts_per_token = get_field<int>(config, "experts_per_token"),
                            .use_sigmoid = get_field<bool>(config, "use_sigmoid"),
                            .renormalize = get_field<bool>(config, "renormalize"),
                            .scale = get_field<float>(config, "scale"),
                            .group_count = get_field<int>(config, "group_count"),
                            .groups_per_token = get_field<int>(config, "groups_per_token")};
  require_in_range("expert_count", router.expert_count, 1, kMaxExpertCount);
  require_in_range("group_count", router.group_count, 1, std::max(1, router.expert_count / 2));
  require_multiple("expert_count", router.expert_count, "group_count", router.group_count);
  require_in_range("groups_per_token", router.groups_per_token, 1, router.group_count);
  require_in_range("experts_per_token", router.experts_per_token, 1,
                   router.expert_count / router.group_count * router.groups_per_token);
  return router;
}

MlpConfig read_mlp_config(const py::handle& config) {
  if (!py::hasattr(config, "router")) return read_dense_mlp_config(config);
  MoeConfig moe{.router = read_router_params(config.attr("router")),
                .expert = read_dense_mlp_config(config.attr("expert")),
                .has_router_bias = get_field<bool>(config, "has_router_bias"),
                .has_selection_bias = get_field<bool>(config, "has_selection_bias"),
                .has_expert_scales = get_field<bool>(config, "has_expert_scales"),
                .has_branch_norms = get_field<bool>(config, "has_branch_norms"),
                .has_shared_expert_gate = get_field<bool>(config, "has_shared_expert_gate")};
  if (const py::object shared = config.attr("shared_expert"); !shared.is_none()) {
    moe.shared_expert = read_dense_mlp_config(shared);
  }
  return moe;
}

ImageInputConfig read_image_input_config(const py::handle& config, const ModelConfig& model) {
  const ImageInputConfig images{
      kBidirectionalLayers.at(get_field<std::string>(config, "bidirectional_layers")),
      get_field<int>(config, "deepstack_layer_count"), get_field<int>(config, "pad_token_id")};
  require_in_range("deepstack_layer_count", images.deepstack_layer_count, 0, kMaxDeepstackLayers);
  require_in_range("pad_token_id", images.pad_token_id, 0, std::max(0, model.vocab_size - 1));
  return images;
}

// `model` already has its layers.
std::optional<VisionConfig> read_vision_config(const py::handle& config, const ModelConfig& model) {
  if (config.is_none()) return {};
  const VisionConfig vision{
      .patch_input_size = read_size(config, "patch_input_size", kMaxPatchInputSize),
      .merge_size = read_size(config, "merge_size", kMaxMergeSize),
      .output_size = get_field<int>(config, "output_size"),
      .has_patch_bias = get_field<bool>(config, "has_patch_bias"),
      .has_final_norm = get_field<bool>(config, "has_final_norm"),
      .pool_scale = get_field<float>(config, "pool_scale"),
      .has_standardization = get_field<bool>(config, "has_standardization"),
      .has_merger_mlp = get_field<bool>(config, "has_merger_mlp"),
      .has_clipping = get_field<bool>(config, "has_clipping"),
      .deepstack_layers = get_field<std::vector<int>>(config, "deepstack_layers")};
  require_in_range("hidden_size", model.hidden_size, 1, INT32_MAX / 4 / vision.patches_per_token());
  for (const int layer_index : vision.deepstack_layers) {
    require_in_range("a deepstack layer's index", layer_index, 0, int(model.layers.size()) - 1);
  }
  return vision;
}

// Points each kind of tensor at its bytes.
class TensorBinder {
 public:
  TensorBinder(const ModelConfig& config, py::dict formats, py::dict tensors)
      : config_(config), formats_(std::move(formats)), tensors_(std::move(tensors)) {}

  void bind_tensor(const TensorInfo& info, Linear& matrix) const {
    matrix = read_matrix(info.name(), info);
  }

  void bind_tensor(const TensorInfo& info, Norm& norm) const {
    // Scaling a norm's input is equivalent to dividing its epsilon by the scale's square.
    norm = {read_vector(info.name(), info.columns),
            config_.norm_epsilon / (info.scale * info.scale),
            info.has_bias ? read_vector(info.name() + ".bias", info.columns) : nullptr,
            config_.is_post_norm ||
                (config_.has_embedding_norm && info.name() == "layers.0.mixer_norm")};
  }

  void bind_tensor(const TensorInfo& info, FloatVector& vector) const {
    const int size = info.rows() * info.columns;
    vector = {read_vector(info.name(), size), size};
  }

  void bind_tensor(const TensorInfo& info, EmbeddingTable& table) const {
    const bool is_token_table = info.role == "embed_tokens";
    // Tied embeddings that are quantized have no tensor of their own.
    const std::string name =
        is_token_table && !tensors_.contains(info.name()) ? "lm_head" : info.name();
    table = {.rows = info.rows(), .columns = info.columns, .factor = info.scale};
    if (const auto dtype = kDTypes.find(get_format(name)); dtype != kDTypes.end()) {
      table.type = dtype->second;
      table.data =
          read_bytes(name, size_t(table.rows) * table.columns * get_element_size(table.type));
    } else {
      table.packed = read_matrix(name, info);
    }
  }

 private:
  Linear read_matrix(const std::string& name, const TensorInfo& info) const {
    Linear matrix = make_linear_view(get_tensor(name), parse_weight_format(get_format(name)),
                                     info.rows(), info.columns);
    if (info.has_bias) matrix.bias = read_vector(name + ".bias", info.rows());
    if (tensors_.contains(name + ".common")) {
      matrix.common = read_vector(name + ".common", info.columns);
    }
    if (tensors_.contains(name + ".column_order")) {
      matrix.column_order = read_column_order(name + ".column_order", matrix);
    }
    return matrix;
  }

  const int32_t* read_column_order(const std::string& name, const Linear& matrix) const {
    require(matrix.format == WeightFormat::kQ4Unrotated, name + " requires format q4_unrotated");
    const auto* order =
        reinterpret_cast<const int32_t*>(read_bytes(name, matrix.columns * sizeof(int32_t)));
    const auto [min, max] = std::ranges::minmax(std::span(order, matrix.columns));
    require(min >= 0 && max < matrix.columns, name + " has an index outside the matrix");
    return order;
  }

  const float* read_vector(const std::string& name, int length) const {
    return reinterpret_cast<const float*>(read_bytes(name, pad_width(length) * sizeof(float)));
  }

  const uint8_t* read_bytes(const std::string& name, size_t expected_size) const {
    const std::span bytes = get_tensor(name);
    require(bytes.size() == expected_size, "tensor " + name + " has " +
                                               std::to_string(bytes.size()) + " bytes; expected " +
                                               std::to_string(expected_size));
    return bytes.data();
  }

  std::span<const uint8_t> get_tensor(const std::string& name) const {
    require(tensors_.contains(name), "tensor " + name + " is missing");
    return get_byte_span(tensors_[name.c_str()]);
  }

  std::string get_format(const std::string& name) const {
    return formats_[name.c_str()].cast<std::string>();
  }

  const ModelConfig& config_;
  const py::dict formats_, tensors_;
};

// In the order of TensorRef's alternatives.
enum class TensorKind { kMatrix, kNorm, kEmbedding, kVector };

struct TypedTensorInfo : TensorInfo {
  TensorKind kind;
};

std::vector<TypedTensorInfo> list_tensors(const py::handle& config) {
  ModelWeights unbound(read_model_config(config));
  std::vector<TypedTensorInfo> infos;
  for_each_tensor(unbound, [&](const TensorInfo& info, TensorRef ref) {
    infos.push_back({info, TensorKind(ref.index())});
  });
  return infos;
}

}  // namespace

ModelConfig read_model_config(const py::handle& config) {
  ModelConfig result{.hidden_size = get_field<int>(config, "hidden_size"),
                     .vocab_size = get_field<int>(config, "vocab_size"),
                     .layers = {},
                     .norm_epsilon = get_field<float>(config, "norm_epsilon"),
                     .embedding_scale = get_field<float>(config, "embedding_scale"),
                     .position_count = get_field<int>(config, "position_count"),
                     .token_type_count = get_field<int>(config, "token_type_count"),
                     .is_encoder = get_field<bool>(config, "is_encoder"),
                     .use_layer_norm = get_field<bool>(config, "use_layer_norm"),
                     .is_post_norm = get_field<bool>(config, "is_post_norm"),
                     .has_embedding_norm = get_field<bool>(config, "has_embedding_norm"),
                     .has_lm_head = get_field<bool>(config, "has_lm_head"),
                     .per_layer_input_size = get_field<int>(config, "per_layer_input_size"),
                     .logit_softcap = get_field<float>(config, "logit_softcap")};
  const bool use_16bit_keys = get_field<bool>(config, "use_16bit_keys");
  for (const py::handle layer : config.attr("layers")) {
    result.layers.push_back(
        {.mixer = read_mixer_config(layer.attr("mixer"), use_16bit_keys, result),
         .mlp = read_mlp_config(layer.attr("mlp")),
         .has_output_norms = get_field<bool>(layer, "has_output_norms"),
         .has_residual_scale = get_field<bool>(layer, "has_residual_scale")});
    validate_last_layer(result);
  }
  const auto has_attention = [](const LayerConfig& layer) {
    return std::holds_alternative<AttentionConfig>(layer.mixer);
  };
  require(std::ranges::any_of(result.layers, has_attention), "the model has no attention layers");
  result.vision = read_vision_config(config.attr("vision"), result);
  require_in_range("per_layer_input_size", result.per_layer_input_size, 0,
                   kMaxPerLayerTableColumns / int(result.layers.size()));
  result.images = read_image_input_config(config.attr("images"), result);
  result.has_mtp_head = get_field<bool>(config, "has_mtp_head");
  require(
      !result.has_mtp_head || (result.has_lm_head && result.layers.size() > 1 &&
                               std::holds_alternative<AttentionConfig>(result.layers.back().mixer)),
      "has_mtp_head needs an lm_head, and an attention layer after the model's own layers");
  return result;
}

ModelWeights read_weights(const py::handle& config, const py::dict& tensors) {
  ModelWeights weights(read_model_config(config));
  const TensorBinder binder(weights.config, get_field<py::dict>(config, "formats"), tensors);
  for_each_tensor(weights, [&](const TensorInfo& info, TensorRef ref) {
    std::visit([&](auto* tensor) { binder.bind_tensor(info, *tensor); }, ref);
  });
  return weights;
}

void bind_weights(py::module_& module) {
  py::native_enum<TensorKind>(module, "TensorKind", "enum.Enum")
      .value("MATRIX", TensorKind::kMatrix)
      .value("NORM", TensorKind::kNorm)
      .value("EMBEDDING", TensorKind::kEmbedding)
      .value("VECTOR", TensorKind::kVector)
      .finalize();
  py::class_<TypedTensorInfo>(module, "TensorInfo")
      .def_property_readonly("name", &TensorInfo::name)
      .def_readonly("role", &TensorInfo::role)
      .def_readonly("layer_index", &TensorInfo::layer_index)
      .def_readonly("expert_index", &TensorInfo::expert_index)
      .def_readonly("kind", &TypedTensorInfo::kind)
      .def_property_readonly("rows", &TensorInfo::rows)
      .def_readonly("part_rows", &TensorInfo::part_rows)
      .def_readonly("columns", &TensorInfo::columns)
      .def_readonly("has_bias", &TensorInfo::has_bias)
      .def_readonly("is_gated", &TensorInfo::is_gated)
      .def_property_readonly("input_name", &TensorInfo::input_name);
  module.def("list_tensors", &list_tensors, py::arg("config"));
}

}  // namespace tiercel::python
