#include "model/layers/moe.h"

#include <algorithm>

namespace tiercel {

Moe::Moe(Backend& backend, const ModelConfig& config, int max_tokens, const DenseMlp& dense_mlp)
    : dense_mlp_(dense_mlp) {
  const std::vector<const MoeConfig*> layers = list_moe_configs(config);
  if (layers.empty()) return;
  int max_expert_count = 0;
  for (const MoeConfig* moe : layers)
    max_expert_count = std::max(max_expert_count, moe->router.expert_count);
  router_logits_ = backend.allocate(max_tokens, max_expert_count + 1);
  if (!std::ranges::all_of(layers, &MoeConfig::is_offloaded)) {
    experts_[false] = std::make_unique<RoutedExperts>(backend, config, max_tokens);
  }
  if (std::ranges::any_of(layers, &MoeConfig::is_offloaded)) {
    experts_[true] =
        std::make_unique<OffloadedExperts>(backend, config, max_tokens, max_expert_count);
  }
  if (std::ranges::any_of(layers, &MoeConfig::has_branch_norms)) {
    branch_ = backend.allocate(max_tokens, config.hidden_size);
    branch_sum_ = backend.allocate(max_tokens, config.hidden_size);
  }
}

void Moe::forward(ForwardContext& context, const MoeConfig& config, const MoeWeights& weights,
                  const SublayerNorms& norms) const {
  RoutedExperts& experts = *experts_[config.is_offloaded];
  const Norm& router_norm = config.has_branch_norms ? weights.router_norm : norms.input;
  const Norm& expert_norm = weights.expert_norm.weight ? weights.expert_norm : norms.input;

  // [rows, hidden_size] -> [rows, expert_count], and a column for any gate of the shared expert
  const int expert_count = config.router.expert_count;
  const TensorView logits =
      context.slice_active_rows(router_logits_).slice_columns(0, weights.router.rows);
  context.project_residual(router_norm, weights.router, Epilogue::kStore, logits);
  experts.compute_outputs(config, weights, logits.slice_columns(0, expert_count),
                          context.residual(), expert_norm);

  if (config.has_branch_norms)
    return add_normalized_branches(context, config, weights, norms, experts);

  // The shared expert reads the residual, so it runs before the other experts are added to it.
  if (config.shared_expert) {
    dense_mlp_.forward(
        context, *config.shared_expert, weights.shared_expert, norms,
        config.has_shared_expert_gate ? logits.slice_columns(expert_count, 1) : TensorView{});
  }
  experts.add_outputs(context.residual());
}

// residual += norms.output(shared_output_norm(shared expert) + expert_output_norm(routed experts)).
void Moe::add_normalized_branches(ForwardContext& context, const MoeConfig& config,
                                  const MoeWeights& weights, const SublayerNorms& norms,
                                  RoutedExperts& experts) const {
  Backend& backend = context.backend();
  const TensorView branch = context.slice_active_rows(branch_);
  const TensorView sum = context.slice_active_rows(branch_sum_);
  backend.transform_rows({RowTransform::Kind::kClear}, sum);

  const TensorView activations = dense_mlp_.compute_activations(context, *config.shared_expert,
                                                                weights.shared_expert, norms.input);
  context.apply_linear(activations, nullptr, weights.shared_expert.down_proj, Epilogue::kStore,
                       branch);
  backend.add_normalized(branch, weights.shared_output_norm, sum);

  backend.transform_rows({RowTransform::Kind::kClear}, branch);
  experts.add_outputs(branch);
  backend.add_normalized(branch, weights.expert_output_norm, sum);
  context.add_to_residual(sum, norms.output);
}

}  // namespace tiercel
