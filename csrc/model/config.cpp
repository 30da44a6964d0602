#include "model/config.h"

namespace tiercel {
namespace {

std::optional<int> get_kv_source_layer(const MixerConfig& mixer) {
  const auto* attention = std::get_if<AttentionConfig>(&mixer);
  return attention ? attention->kv_source_layer : std::nullopt;
}

// Appends a recurrent layer to `layout`, and returns its index there.
int add_recurrent_layer(const MixerConfig& mixer, int hidden_size, StateLayout& layout) {
  if (const auto* delta_net = std::get_if<DeltaNetConfig>(&mixer)) {
    layout.add_layer(delta_net->value_heads * delta_net->head_state_size(),
                     delta_net->qkv_size() + 2 * delta_net->value_heads);
  } else {
    const int history_rows = std::get<ShortConvConfig>(mixer).kernel_size - 1;
    layout.add_layer(history_rows * hidden_size, 2 * hidden_size);
  }
  return int(layout.layers.size()) - 1;
}

}  // namespace

std::vector<const MoeConfig*> list_moe_configs(const ModelConfig& config) {
  std::vector<const MoeConfig*> configs;
  for (const LayerConfig& layer : config.layers) {
    if (const auto* moe = std::get_if<MoeConfig>(&layer.mlp)) configs.push_back(moe);
  }
  return configs;
}

int find_last_writing_layer(const ModelConfig& config) {
  int index = int(config.layers.size()) - 1;
  while (get_kv_source_layer(config.layers[index].mixer)) --index;
  return index;
}

KvCacheLayout plan_kv_layout(const ModelConfig& config) {
  std::vector<KvLayerSpec> specs;
  for (const LayerConfig& layer : config.layers) {
    const auto* attention = std::get_if<AttentionConfig>(&layer.mixer);
    if (attention && !attention->kv_source_layer) {
      specs.push_back({attention->heads, attention->sliding_window});
    }
  }
  KvCacheLayout layout =
      config.is_encoder ? plan_encoder_kv_layout(specs) : plan_decoder_kv_layout(specs);
  for (size_t index = 0; index < config.layers.size(); ++index) {
    const MixerConfig& mixer = config.layers[index].mixer;
    if (const auto source = get_kv_source_layer(mixer)) {
      layout.layers.insert(layout.layers.begin() + index, layout.layers[*source]);
    } else if (!std::holds_alternative<AttentionConfig>(mixer)) {
      const int state_index = add_recurrent_layer(mixer, config.hidden_size, layout.state);
      layout.layers.insert(layout.layers.begin() + index, {-1, state_index});
    }
  }
  return layout;
}

}  // namespace tiercel
