// The routed experts of a mixture-of-experts layer, on the model's device or offloaded to the CPU.
#pragma once

#include "model/forward_context.h"
#include "model/weights.h"

namespace tiercel {

// One instance runs the routed experts of every layer on one backend, and owns their buffers.
class RoutedExperts {
 public:
  RoutedExperts(Backend&, const ModelConfig&, int max_tokens);
  virtual ~RoutedExperts() = default;

  // Runs the experts that `logits` [rows, expert_count] select on norm(in).
  virtual void compute_outputs(const MoeConfig&, const MoeWeights&, TensorView logits,
                               TensorView in, const Norm&);

  // Adds each row's weighted outputs from the latest compute_outputs() to `sum`.
  virtual void add_outputs(TensorView sum);

 private:
  ExpertOps& ops_;
  OperandBuffers activations_;
  TensorView output_buffer_;  // [max_tokens * the largest experts_per_token, hidden_size]
  TensorView outputs_;        // its rows that are in use
};

// Runs the experts on device.host_backend, with weights in host memory. The tensors that the
// methods take are the device's.
class OffloadedExperts final : public RoutedExperts {
 public:
  OffloadedExperts(Backend& device, const ModelConfig&, int max_tokens, int max_expert_count);

  void compute_outputs(const MoeConfig&, const MoeWeights&, TensorView logits, TensorView in,
                       const Norm&) override;
  void add_outputs(TensorView sum) override;

 private:
  // Copies `tensor` to the start of `buffer`, and returns that part.
  TensorView download_tensor(TensorView tensor, TensorView buffer) const;

  Backend &device_, &host_;
  const TensorView logits_, rows_;  // on the host
};

}  // namespace tiercel
