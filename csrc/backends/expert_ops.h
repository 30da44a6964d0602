// The operations of a mixture-of-experts (MoE) layer.
#pragma once

#include <span>

#include "backends/op_params.h"

namespace tiercel {

// How a token's router logits select its experts and their weights.
struct RouterParams {
  int expert_count, experts_per_token;
  bool use_sigmoid = false;  // If so, a score is the sigmoid of a logit, instead of the softmax.
  bool renormalize = true;   // If so, the selected scores are divided by their sum.
  float scale = 1;           // multiplies the resulting weights
  // The experts form equal groups, and a token selects only from its best groups_per_token. A group
  // is ranked by the sum of its two highest scores.
  int group_count = 1, groups_per_token = 1;
};

// What the rows of a grouped matmul's input correspond to.
enum class RowKind { kToken, kAssignment };

// An assignment is a token together with one expert that it selected. A tensor of assignments has
// tokens * experts_per_token rows, sorted by expert.
//
// The routing is state of the device. Every shape depends only on the token count, so the host
// never reads it. The contract of Backend applies, including batch invariance.
class ExpertOps {
 public:
  virtual ~ExpertOps() = default;

  // Selects each token's experts from `logits` [tokens, expert_count], for the operations below.
  // `selection_bias`, if it has values, is added to the scores that rank experts and groups, but
  // not to the weights. A tie selects the lower index. `expert_scales`, if it has values,
  // multiplies each selected expert's final weight.
  virtual void route_tokens(TensorView logits, const RouterParams&,
                            const FloatVector& selection_bias,
                            const FloatVector& expert_scales) = 0;

  // out[assignment] = epilogue(experts[its expert](norm(its row of `in`))). `norm` may be null. The
  // experts have one shape, and only those that a token selected are read. With kToken, they also
  // have one format and one input prescale, so a token's row can be quantized once for all of them.
  virtual void grouped_linear(TensorView in, RowKind in_kind, const Norm* norm,
                              std::span<const Linear> experts, Epilogue, TensorView out) = 0;

  // Adds each token's weighted `assignments` to its row of `sum`, in the order of their selection.
  virtual void add_assignments(TensorView assignments, TensorView sum) = 0;
};

}  // namespace tiercel
