// Runs recurrent layers on the CPU, and owns their state slots.
#pragma once

#include <vector>

#include "backends/cpu/processor.h"
#include "backends/recurrent_ops.h"

namespace tiercel::cpu {

class Recurrence final : public RecurrentOps {
 public:
  // `slot_size` counts floats.
  Recurrence(Processor& cpu, size_t slot_size, int slot_count)
      : cpu_(cpu), slot_size_(slot_size), slots_(slot_size * slot_count) {}

  void set_state_tasks(std::span<const StateTask> tasks) override {
    tasks_.assign(tasks.begin(), tasks.end());
  }
  void run_delta_net(const DeltaNetParams&, TensorView qkv, TensorView beta_decay, TensorView gates,
                     TensorView out) override;
  void run_short_conv(const ShortConvParams&, TensorView values, TensorView input_gates,
                      TensorView output_gates, TensorView out) override;

 private:
  struct Layer;

  template <class Advance>
  void run_task(const StateTask&, const Layer&, size_t offset, int size, float* scratch,
                const Advance&) const;
  RecurrentRow get_row(const StateTask&, const Layer&, int position) const;
  void write_replay_logs(const Layer&) const;
  float* get_slot(int32_t slot) const { return slots_.data() + slot * slot_size_; }

  Processor& cpu_;
  const size_t slot_size_;
  const Buffer<float> slots_;
  std::vector<StateTask> tasks_;
};

}  // namespace tiercel::cpu
