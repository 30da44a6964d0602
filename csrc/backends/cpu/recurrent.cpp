#include "backends/cpu/recurrent.h"

#include <algorithm>

#include "backends/cpu/matrix_view.h"

namespace tiercel::cpu {
namespace {

constexpr int kConvTaskChannels = 128;

int count_window_floats(int kernel_size, int width) {
  return (kernel_size - 1 + kMaxRecurrentRows) * width;
}

}  // namespace

// The arguments of one operation.
struct Recurrence::Layer {
  Layer(const StateLayerIndex& index, TensorView first, TensorView second, TensorView gate_tensor,
        TensorView output)
      : state(index),
        inputs{MatrixView(first), MatrixView(second)},
        input_widths{first.column_count, second.column_count},
        gates(gate_tensor),
        out(output) {}

  StateLayerIndex state;
  MatrixView inputs[2];
  int input_widths[2];
  MatrixView gates, out;
};

RecurrentRow Recurrence::get_row(const StateTask& task, const Layer& layer, int position) const {
  if (position < task.begin) {
    const float* logged = get_slot(task.source_slot) + layer.state.get_log_offset(position);
    return {{logged, logged + layer.input_widths[0]}, nullptr, nullptr};
  }
  const int row = task.first_row + position - task.begin;
  return {{layer.inputs[0][row], layer.inputs[1][row]}, layer.gates[row], layer.out[row]};
}

// Runs `task` on the `size` floats at `offset` in the layer's state, which advance(chunk) updates.
// `scratch` holds a copy of them, followed by the kernel's scratch.
template <class Advance>
void Recurrence::run_task(const StateTask& task, const Layer& layer, size_t offset, int size,
                          float* scratch, const Advance& advance) const {
  offset += layer.state.state_offset;
  if (task.source_slot == kNoSlot) std::fill_n(scratch, size, 0.0f);
  const float* state = task.source_slot == kNoSlot ? scratch : get_slot(task.source_slot) + offset;
  int position = task.source_position;
  const auto advance_to = [&](int end, float* destination) {
    while (position < end) {
      RecurrentRow rows[kMaxRecurrentRows];
      const int row_count = std::min(end - position, kMaxRecurrentRows);
      for (int row = 0; row < row_count; ++row) rows[row] = get_row(task, layer, position++);
      advance(RecurrentChunk{rows, row_count, state, destination, scratch + size});
      state = destination;
    }
  };
  for (const StateStore& store : task.get_stores()) {
    float* destination = get_slot(store.slot) + offset;
    advance_to(store.position, destination);
    if (state != destination) std::copy_n(state, size, destination);
  }
  advance_to(task.end, scratch);
}

// This follows the layer's parallel loop, in which several threads replay from the same log rows.
void Recurrence::write_replay_logs(const Layer& layer) const {
  const auto has_log_rows = [](const StateTask& task) { return task.commit().position < task.end; };
  if (std::ranges::none_of(tasks_, has_log_rows)) return;
  cpu_.pool.run("replay log", int(tasks_.size()), [&](int index, int) {
    const StateTask& task = tasks_[index];
    const auto [commit_position, slot] = task.commit();
    for (int position = std::max(task.begin, commit_position); position < task.end; ++position) {
      const RecurrentRow row = get_row(task, layer, position);
      float* logged = get_slot(slot) + layer.state.get_log_offset(position);
      logged = std::copy_n(row.inputs[0], layer.input_widths[0], logged);
      std::copy_n(row.inputs[1], layer.input_widths[1], logged);
    }
  });
}

void Recurrence::run_delta_net(const DeltaNetParams& params, TensorView qkv, TensorView beta_decay,
                               TensorView gates, TensorView out) {
  const Layer layer(params.state, qkv, beta_decay, gates, out);
  const int head_count = params.shape.value_heads, size = params.shape.head_state_size();
  cpu_.reserve_scratch(size +
                       count_window_floats(params.shape.kernel_size, params.shape.head_qkv_size()));
  cpu_.pool.run("delta net", int(tasks_.size()) * head_count, [&](int index, int thread) {
    const int head = index % head_count;
    run_task(
        tasks_[index / head_count], layer, size_t(head) * size, size, cpu_.get_scratch(thread),
        [&](const RecurrentChunk& chunk) { cpu_.kernels.advance_delta_net(params, head, chunk); });
  });
  write_replay_logs(layer);
}

void Recurrence::run_short_conv(const ShortConvParams& params, TensorView values,
                                TensorView input_gates, TensorView output_gates, TensorView out) {
  const Layer layer(params.state, values, input_gates, output_gates, out);
  const int channel_count = values.column_count, history_rows = params.kernel_size - 1;
  const int block_count = ceil_div(channel_count, kConvTaskChannels);
  cpu_.reserve_scratch(history_rows * kConvTaskChannels +
                       count_window_floats(params.kernel_size, kConvTaskChannels));
  cpu_.pool.run("short conv", int(tasks_.size()) * block_count, [&](int index, int thread) {
    const int first = index % block_count * kConvTaskChannels;
    const int width = std::min(kConvTaskChannels, channel_count - first);
    run_task(tasks_[index / block_count], layer, size_t(first) * history_rows, width * history_rows,
             cpu_.get_scratch(thread), [&](const RecurrentChunk& chunk) {
               cpu_.kernels.advance_short_conv(params, channel_count, first, width, chunk);
             });
  });
  write_replay_logs(layer);
}

}  // namespace tiercel::cpu
