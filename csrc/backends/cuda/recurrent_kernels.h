// The host's interface to the kernels of recurrent layers.
#pragma once

#include "backends/cuda/kernels.h"
#include "backends/recurrent_ops.h"

namespace tiercel::cuda {

inline constexpr int kRecurrentThreads = 128;
inline constexpr int kMaxDeltaNetKeySize = 256;
inline constexpr int kDeltaBlockColumns = 16;  // of one head's matrix, in each block

// A token that a task replays or computes.
struct TaskToken {
  int task, position;
};

// One layer's state and inputs. The state starts with the convolution's history, which is
// [kernel_size - 1][input_widths[0]].
struct RecurrentLayer {
  const DeviceList<StateTask>* tasks;
  const DeviceList<TaskToken>* tokens;      // of all tasks, in order
  const DeviceList<int32_t>* first_tokens;  // each task's first index in `tokens`
  float* slots;
  size_t slot_size;
  StateLayerIndex state;
  MatrixView inputs[2];
  int input_widths[2];
  bool convolves_product;  // If so, the convolution reads inputs[0] * inputs[1], not inputs[0].
  int kernel_size;
  const float* conv_weight;
};

// Writes the history of each store, then the replay log. It must follow every kernel that reads
// them. Grid: (tasks, blocks of channels).
Kernel<RecurrentLayer> get_history_kernel();

// Grid: (tokens, blocks of channels).
struct ShortConvArgs {
  RecurrentLayer layer;
  const float* bias;
  MatrixView gates, out;
};
Kernel<ShortConvArgs> get_short_conv_kernel();

// A row of `activations` is one TaskToken's queries, keys and values, then each value head's beta
// and decay. The delta rule replaces the values with its output.
struct DeltaNetArgs {
  RecurrentLayer layer;
  DeltaNetParams params;
  MatrixView activations, gates, out;
};

// Grid: (tokens, enough blocks for one warp per query, key and value head).
Kernel<DeltaNetArgs> get_delta_input_kernel();

// Grid: (tasks, blocks of kDeltaBlockColumns values).
Kernel<DeltaNetArgs> get_delta_rule_kernel(int key_head_size);

// Grid: (tokens, enough blocks for one warp per value head).
Kernel<DeltaNetArgs> get_gated_norm_kernel();

}  // namespace tiercel::cuda
