// Routes tokens to experts, and runs the experts on the GPU.
#pragma once

#include "backends/cuda/linear.h"

namespace tiercel::cuda {

class Experts final : public ExpertOps {
 public:
  Experts(Stream& stream, LinearLayers& linear_layers)
      : stream_(stream), linear_layers_(linear_layers) {}

  void route_tokens(TensorView logits, const RouterParams&,
                    const tiercel::FloatVector& selection_bias,
                    const tiercel::FloatVector& expert_scales) override;
  void grouped_linear(TensorView in, RowKind in_kind, const Norm*, std::span<const Linear> experts,
                      Epilogue, TensorView out) override;
  void add_assignments(TensorView assignments, TensorView sum) override;

 private:
  // The experts of one matrix, in device memory.
  struct ExpertTable {
    const ExpertWeights* weights;
    std::map<WeightFormat, Linear> examples;  // one of each format, with a column_order if any has
  };

  const ExpertTable& get_table(std::span<const Linear> experts);

  Stream& stream_;
  LinearLayers& linear_layers_;
  Routing routing_ = {};
  std::map<const uint8_t*, ExpertTable> tables_;  // by the first expert's device address
  ScratchBuffer assignments_, rows_, chunks_;
};

}  // namespace tiercel::cuda
