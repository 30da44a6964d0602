// Runs recurrent layers on the GPU, and owns their state slots.
#pragma once

#include "backends/cuda/recurrent_kernels.h"
#include "backends/cuda/stream.h"

namespace tiercel::cuda {

class Recurrence final : public RecurrentOps {
 public:
  // `slot_size` counts floats.
  Recurrence(Stream& stream, size_t slot_size, int slot_count)
      : stream_(stream),
        slot_size_(slot_size),
        slots_(stream.allocate<float>(slot_size * slot_count)) {}

  void set_state_tasks(std::span<const StateTask>) override;
  void run_delta_net(const DeltaNetParams&, TensorView qkv, TensorView beta_decay, TensorView gates,
                     TensorView out) override;
  void run_short_conv(const ShortConvParams&, TensorView values, TensorView input_gates,
                      TensorView output_gates, TensorView out) override;

  // Appends what the launches take from the current state tasks.
  void append_shape(Stream::Shape& shape) const {
    shape.insert(shape.end(),
                 {uint64_t(tasks_), uint64_t(task_capacity_), uint64_t(token_capacity_)});
  }

 private:
  RecurrentLayer make_layer(const StateLayerIndex&, TensorView first, TensorView second,
                            bool convolves_product, int kernel_size,
                            const float* conv_weight) const;
  void write_history(const RecurrentLayer&);

  Stream& stream_;
  const size_t slot_size_;
  float* const slots_;
  ScratchBuffer activations_;

  const DeviceList<StateTask>* tasks_ = nullptr;
  const DeviceList<TaskToken>* tokens_ = nullptr;
  const DeviceList<int32_t>* first_tokens_ = nullptr;
  int task_capacity_ = 0, token_capacity_ = 0;  // the lists' bucket sizes
};

}  // namespace tiercel::cuda
