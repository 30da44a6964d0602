// The mixture-of-experts (MoE) sublayer.
#pragma once

#include "model/layers/mlp.h"
#include "model/layers/routed_experts.h"

namespace tiercel {

// One instance runs every MoE layer of a model, and owns the buffers that they share.
class Moe {
 public:
  Moe(Backend&, const ModelConfig&, int max_tokens, const DenseMlp& dense_mlp);

  // Adds the sublayer's output to the residual of the active rows.
  void forward(ForwardContext&, const MoeConfig&, const MoeWeights&, const SublayerNorms&) const;

 private:
  void add_normalized_branches(ForwardContext&, const MoeConfig&, const MoeWeights&,
                               const SublayerNorms&, RoutedExperts&) const;

  const DenseMlp& dense_mlp_;                  // runs the shared experts
  TensorView router_logits_;                   // [max_tokens, the largest expert_count + 1]
  std::unique_ptr<RoutedExperts> experts_[2];  // by is_offloaded; null if no layer uses it
  TensorView branch_, branch_sum_;  // [max_tokens, hidden_size], if a layer has branch norms
};

}  // namespace tiercel
