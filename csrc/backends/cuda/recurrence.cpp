#include "backends/cuda/recurrence.h"

namespace tiercel::cuda {

void Recurrence::set_state_tasks(std::span<const StateTask> tasks) {
  std::vector<TaskToken> tokens;
  std::vector<int32_t> first_tokens;
  for (int index = 0; index < int(tasks.size()); ++index) {
    first_tokens.push_back(int(tokens.size()));
    for (int position = tasks[index].source_position; position < tasks[index].end; ++position) {
      tokens.push_back({index, position});
    }
  }
  tasks_ = stream_.stage(tasks);
  tokens_ = stream_.stage<TaskToken>(tokens);
  first_tokens_ = stream_.stage<int32_t>(first_tokens);
  task_capacity_ = get_bucket_size(int(tasks.size()));
  token_capacity_ = get_bucket_size(int(tokens.size()));
}

RecurrentLayer Recurrence::make_layer(const StateLayerIndex& state, TensorView first,
                                      TensorView second, bool convolves_product, int kernel_size,
                                      const float* conv_weight) const {
  return {tasks_,
          tokens_,
          first_tokens_,
          slots_,
          slot_size_,
          state,
          {pad_to_bucket(first), pad_to_bucket(second)},
          {first.column_count, second.column_count},
          convolves_product,
          kernel_size,
          conv_weight};
}

void Recurrence::write_history(const RecurrentLayer& layer) {
  stream_.launch(get_history_kernel(),
                 {task_capacity_, ceil_div(layer.input_widths[0], kRecurrentThreads)},
                 kRecurrentThreads, layer);
}

void Recurrence::run_delta_net(const DeltaNetParams& params, TensorView qkv, TensorView beta_decay,
                               TensorView gates, TensorView out) {
  const DeltaNetShape& shape = params.shape;
  if (shape.key_head_size > kMaxDeltaNetKeySize) {
    throw std::invalid_argument("key_head_size (" + std::to_string(shape.key_head_size) +
                                ") exceeds the GPU's maximum of " +
                                std::to_string(kMaxDeltaNetKeySize));
  }
  const DeltaNetArgs args{
      make_layer(params.state, qkv, beta_decay, false, shape.kernel_size, params.conv_weight),
      params,
      stream_.reserve_rows(activations_, token_capacity_,
                           pad_width(shape.qkv_size() + 2 * shape.value_heads)),
      pad_to_bucket(gates), pad_to_bucket(out)};
  constexpr int kWarps = kRecurrentThreads / kWarpSize;
  stream_.launch(get_delta_input_kernel(),
                 {token_capacity_, ceil_div(2 * shape.key_heads + shape.value_heads, kWarps)},
                 kRecurrentThreads, args);
  stream_.launch(get_delta_rule_kernel(shape.key_head_size),
                 {task_capacity_, shape.value_size() / kDeltaBlockColumns}, kRecurrentThreads,
                 args);
  stream_.launch(get_gated_norm_kernel(), {token_capacity_, ceil_div(shape.value_heads, kWarps)},
                 kRecurrentThreads, args);
  write_history(args.layer);
}

void Recurrence::run_short_conv(const ShortConvParams& params, TensorView values,
                                TensorView input_gates, TensorView output_gates, TensorView out) {
  const RecurrentLayer layer =
      make_layer(params.state, values, input_gates, true, params.kernel_size, params.conv_weight);
  stream_.launch(get_short_conv_kernel(),
                 {token_capacity_, ceil_div(values.column_count, kRecurrentThreads)},
                 kRecurrentThreads,
                 {layer, params.conv_bias, pad_to_bucket(output_gates), pad_to_bucket(out)});
  write_history(layer);
}

}  // namespace tiercel::cuda
