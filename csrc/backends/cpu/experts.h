// Routes tokens to experts, and runs the experts on the CPU.
#pragma once

#include <vector>

#include "backends/cpu/linear.h"
#include "backends/expert_ops.h"

namespace tiercel::cpu {

class Experts final : public ExpertOps {
 public:
  explicit Experts(Processor& cpu) : cpu_(cpu) {}

  void route_tokens(TensorView logits, const RouterParams&, const FloatVector& selection_bias,
                    const FloatVector& expert_scales) override;
  void grouped_linear(TensorView in, RowKind in_kind, const Norm*, std::span<const Linear> experts,
                      Epilogue, TensorView out) override;
  void add_assignments(TensorView assignments, TensorView sum) override;

  struct Assignment {
    int expert;
    float weight;
    int row;  // in a tensor of assignments
  };

 private:
  void sort_assignments(int expert_count);

  Processor& cpu_;
  int experts_per_token_ = 0;
  std::vector<Assignment> assignments_;  // [token][experts_per_token], best first
  std::vector<int> row_tokens_;          // the token of each row of a tensor of assignments
  std::vector<RowGroup> groups_;         // the rows of each selected expert
};

}  // namespace tiercel::cpu
