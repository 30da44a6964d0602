#include "model/layers/routed_experts.h"

#include <algorithm>
#include <mutex>

namespace tiercel {

RoutedExperts::RoutedExperts(Backend& backend, const ModelConfig& config, int max_tokens)
    : ops_(backend.get_expert_ops()) {
  const std::vector<const MoeConfig*> layers = list_moe_configs(config);
  int max_assignments = 0;
  for (const MoeConfig* moe : layers) {
    max_assignments = std::max(max_assignments, max_tokens * moe->router.experts_per_token);
  }
  for (const MoeConfig* moe : layers) {
    activations_.reserve_width(backend, max_assignments, moe->expert.intermediate_size);
  }
  output_buffer_ = backend.allocate(max_assignments, config.hidden_size);
}

void RoutedExperts::compute_outputs(const MoeConfig& config, const MoeWeights& weights,
                                    TensorView logits, TensorView in, const Norm& norm) {
  ops_.route_tokens(logits, config.router, weights.selection_bias, weights.expert_scales);

  // [rows, hidden_size] -> [assignments, intermediate_size] -> [assignments, hidden_size]
  const int assignment_count = logits.row_count * config.router.experts_per_token;
  const TensorView activations =
      activations_.get_buffer(config.expert.intermediate_size).slice_rows(0, assignment_count);
  outputs_ = output_buffer_.slice_rows(0, assignment_count);
  ops_.grouped_linear(in, RowKind::kToken, &norm, weights.gate_up_projs, config.expert.activation,
                      activations);
  ops_.grouped_linear(activations, RowKind::kAssignment, nullptr, weights.down_projs,
                      Epilogue::kStore, outputs_);
}

void RoutedExperts::add_outputs(TensorView sum) { ops_.add_assignments(outputs_, sum); }

OffloadedExperts::OffloadedExperts(Backend& device, const ModelConfig& config, int max_tokens,
                                   int max_expert_count)
    : RoutedExperts(*device.host_backend, config, max_tokens),
      device_(device),
      host_(*device.host_backend),
      logits_(host_.allocate(max_tokens, max_expert_count)),
      rows_(host_.allocate(max_tokens, config.hidden_size)) {}

TensorView OffloadedExperts::download_tensor(TensorView tensor, TensorView buffer) const {
  const TensorView copy =
      buffer.slice_rows(0, tensor.row_count).slice_columns(0, tensor.column_count);
  device_.download_rows(tensor, copy);
  return copy;
}

void OffloadedExperts::compute_outputs(const MoeConfig& config, const MoeWeights& weights,
                                       TensorView logits, TensorView in, const Norm& norm) {
  logits = download_tensor(logits, logits_);
  in = download_tensor(in, rows_);
  const std::lock_guard lock(host_);
  RoutedExperts::compute_outputs(config, weights, logits, in, norm);
}

void OffloadedExperts::add_outputs(TensorView sum) {
  const TensorView host_sum = download_tensor(sum, rows_);
  {
    const std::lock_guard lock(host_);
    RoutedExperts::add_outputs(host_sum);
  }
  device_.upload_rows(host_sum, sum);
}

}  // namespace tiercel
