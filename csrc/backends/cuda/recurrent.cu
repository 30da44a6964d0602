// Gated DeltaNet and the gated short convolution. Only the delta rule runs token by token. A
// token's arithmetic does not depend on whether it is replayed or on its index in the step, so any
// division of a sequence into steps gives the same bits.
#include "backends/cuda/block.cuh"
#include "backends/cuda/recurrent_kernels.h"

namespace tiercel::cuda {
namespace {

DEVICE float compute_silu(float x) { return x / (1 + expf(-x)); }

DEVICE float* get_slot(const RecurrentLayer& layer, int32_t slot) {
  return layer.slots + slot * layer.slot_size;
}

DEVICE int get_batch_row(const StateTask& task, int position) {
  return task.first_row + position - task.begin;
}

// Returns a token's row of inputs[index], from the batch or from the replay log.
DEVICE const float* get_input_row(const RecurrentLayer& layer, const StateTask& task, int position,
                                  int index) {
  if (position >= task.begin) return layer.inputs[index][get_batch_row(task, position)];
  return get_slot(layer, task.source_slot) + layer.state.get_log_offset(position) +
         index * layer.input_widths[0];
}

// `position` may precede the task's source_position by up to kernel_size - 1.
DEVICE float load_conv_input(const RecurrentLayer& layer, const StateTask& task, int position,
                             int channel) {
  if (position >= task.source_position) {
    const float x = get_input_row(layer, task, position, 0)[channel];
    return layer.convolves_product ? x * get_input_row(layer, task, position, 1)[channel] : x;
  }
  if (task.source_slot == kNoSlot) return 0;
  const int row = position - task.source_position + layer.kernel_size - 1;
  const float* history = get_slot(layer, task.source_slot) + layer.state.state_offset;
  return history[row * layer.input_widths[0] + channel];
}

DEVICE float convolve_channel(const RecurrentLayer& layer, const StateTask& task, int position,
                              int channel) {
  float sum = 0;
#pragma unroll 4
  for (int tap = 0; tap < layer.kernel_size; ++tap) {
    sum = fmaf(load_conv_input(layer, task, position + 1 - layer.kernel_size + tap, channel),
               layer.conv_weight[tap * layer.input_widths[0] + channel], sum);
  }
  return sum;
}

// One thread makes every access to a channel. Only the last store may overwrite the source, and it
// moves rows of the history only to lower indices, so the update is safe in place.
KERNEL(kRecurrentThreads, 1) write_history(ARGUMENTS(RecurrentLayer) layer) {
  synchronize_with_previous_kernel();
  const int channel = blockIdx.y * kRecurrentThreads + threadIdx.x, width = layer.input_widths[0];
  if (blockIdx.x >= layer.tasks->count || channel >= width) return;
  const StateTask& task = layer.tasks->items[blockIdx.x];
  for (int index = 0; index < task.store_count; ++index) {
    const StateStore store = task.stores[index];
    float* const history = get_slot(layer, store.slot) + layer.state.state_offset;
    for (int row = 0; row < layer.kernel_size - 1; ++row) {
      history[row * width + channel] =
          load_conv_input(layer, task, store.position + 1 - layer.kernel_size + row, channel);
    }
  }
  for (int position = max(task.begin, task.commit().position); position < task.end; ++position) {
    float* const logged =
        get_slot(layer, task.commit().slot) + layer.state.get_log_offset(position);
    logged[channel] = get_input_row(layer, task, position, 0)[channel];
    if (channel < layer.input_widths[1]) {
      logged[width + channel] = get_input_row(layer, task, position, 1)[channel];
    }
  }
}

KERNEL(kRecurrentThreads, 1) run_short_conv(ARGUMENTS(ShortConvArgs) args) {
  synchronize_with_previous_kernel();
  const RecurrentLayer& layer = args.layer;
  const int channel = blockIdx.y * kRecurrentThreads + threadIdx.x;
  if (blockIdx.x >= layer.tokens->count || channel >= layer.input_widths[0]) return;
  const TaskToken token = layer.tokens->items[blockIdx.x];
  const StateTask& task = layer.tasks->items[token.task];
  if (token.position < task.begin) return;
  const int row = get_batch_row(task, token.position);
  const float x =
      convolve_channel(layer, task, token.position, channel) + (args.bias ? args.bias[channel] : 0);
  store_values<1>(args.out, row, channel, {x * args.gates[row][channel]});
}

DEVICE int get_warp_head() { return blockIdx.y * (kRecurrentThreads / kWarpSize) + get_warp_id(); }

KERNEL(kRecurrentThreads, 1) prepare_delta_input(ARGUMENTS(DeltaNetArgs) args) {
  synchronize_with_previous_kernel();
  const RecurrentLayer& layer = args.layer;
  const DeltaNetShape& shape = args.params.shape;
  const int head = get_warp_head(), value_head = head - 2 * shape.key_heads;
  if (blockIdx.x >= layer.tokens->count || value_head >= shape.value_heads) return;
  const TaskToken token = layer.tokens->items[blockIdx.x];
  const StateTask& task = layer.tasks->items[token.task];
  const int size = value_head < 0 ? shape.key_head_size : shape.value_head_size;
  const int first = value_head < 0 ? head * size : 2 * shape.key_size() + value_head * size;
  float* const out = args.activations[blockIdx.x];
  float square_sum = 0;
  for (int channel = first + get_lane_id(); channel < first + size; channel += kWarpSize) {
    const float x = compute_silu(convolve_channel(layer, task, token.position, channel));
    out[channel] = x, square_sum = fmaf(x, x, square_sum);
  }
  if (value_head < 0) {
    const float factor = rsqrtf(reduce_lanes(square_sum, SumOp()) + 1e-6f) *
                         (head < shape.key_heads ? rsqrtf(float(size)) : 1);
    for (int i = first + get_lane_id(); i < first + size; i += kWarpSize) out[i] *= factor;
  } else if (get_lane_id() == 0) {
    const float* const beta_decay = get_input_row(layer, task, token.position, 1);
    const float a = beta_decay[shape.value_heads + value_head] + args.params.dt_bias[value_head];
    const float softplus = a > 20 ? a : log1pf(expf(a));
    access_as<float2>(out + shape.qkv_size() + 2 * value_head) = {
        1 / (1 + expf(-beta_decay[value_head])),
        expf(-expf(args.params.a_log[value_head]) * softplus)};
  }
}

constexpr int kColumnLanes = kRecurrentThreads / kDeltaBlockColumns;
static_assert(4 * kColumnLanes == kRecurrentBlockWidth);

// The columns of a head's matrix have independent recurrences. kColumnLanes adjacent lanes hold one
// column in registers: each has four consecutive rows of every 32. In a slot, the matrices follow
// the history, as [value column][key_head_size].
template <int kMaxQuads>
KERNEL(kRecurrentThreads, 1)
apply_delta_rule(ARGUMENTS(DeltaNetArgs) args) {
  synchronize_with_previous_kernel();
  const RecurrentLayer& layer = args.layer;
  const DeltaNetShape& shape = args.params.shape;
  if (blockIdx.x >= layer.tasks->count) return;
  const StateTask& task = layer.tasks->items[blockIdx.x];
  const int column = blockIdx.y * kDeltaBlockColumns + threadIdx.x / kColumnLanes;
  const int head = column / shape.value_head_size, first_row = threadIdx.x % kColumnLanes * 4;
  const int query_offset = head / (shape.value_heads / shape.key_heads) * shape.key_head_size;
  const int value_offset = 2 * shape.key_size() + column, gate_offset = shape.qkv_size() + 2 * head;
  const size_t state_offset = layer.state.state_offset +
                              (shape.kernel_size - 1) * shape.qkv_size() +
                              size_t(column) * shape.key_head_size + first_row;

  FloatVector<4> state[kMaxQuads] = {};
  const auto for_each_quad = [&](auto body) {
#pragma unroll
    for (int n = 0; n < kMaxQuads; ++n) {
      if (n * kRecurrentBlockWidth < shape.key_head_size) body(n, n * kRecurrentBlockWidth);
    }
  };
  const auto dot_state = [&](const FloatVector<4>(&x)[kMaxQuads]) {
    float sums[4] = {};
#pragma unroll
    for (int n = 0; n < 4 * kMaxQuads; ++n)
      sums[n % 4] = fmaf(x[n / 4][n % 4], state[n / 4][n % 4], sums[n % 4]);
    return reduce_lanes<kColumnLanes>((sums[0] + sums[1]) + (sums[2] + sums[3]), SumOp());
  };
  if (task.source_slot != kNoSlot) {
    const float* const source = get_slot(layer, task.source_slot) + state_offset;
    for_each_quad(
        [&](int n, int row) { state[n] = access_as<const FloatVector<4>>(source + row); });
  }

  constexpr int kPrefetchTokens = 6;
  float* token = args.activations[layer.first_tokens->items[blockIdx.x]];
  const int task_end = task.end;
  for (int index = 0, position = task.source_position; index <= task.store_count; ++index) {
    const int end = index < task.store_count ? task.stores[index].position : task_end;
#pragma unroll 1
    for (; position < end; ++position, token += args.activations.stride) {
      FloatVector<4> query[kMaxQuads] = {}, key[kMaxQuads] = {};
      for_each_quad([&](int n, int row) {
        const float* const from = token + query_offset + first_row + row;
        query[n] = access_as<const FloatVector<4>>(from);
        key[n] = access_as<const FloatVector<4>>(from + shape.key_size());
      });
      const float value = token[value_offset];
      const float2 beta_decay = access_as<const float2>(token + gate_offset);
      if (position + kPrefetchTokens < task_end) {
        const float* const later = token + kPrefetchTokens * args.activations.stride;
        const int row = get_lane_id() / 2 * kRecurrentBlockWidth % shape.key_head_size;
        prefetch_to_l1(later + query_offset + row + get_lane_id() % 2 * shape.key_size());
        prefetch_to_l1(later + (get_lane_id() % 2 ? value_offset : gate_offset));
      }
      const float delta = (value - beta_decay.y * dot_state(key)) * beta_decay.x;
#pragma unroll
      for (int n = 0; n < 4 * kMaxQuads; ++n) {
        float& x = state[n / 4][n % 4];
        x = fmaf(key[n / 4][n % 4], delta, x * beta_decay.y);
      }
      const float output = dot_state(query);
      if (first_row == 0) token[value_offset] = output;
    }
    if (index == task.store_count) break;
    float* const destination = get_slot(layer, task.stores[index].slot) + state_offset;
    for_each_quad([&](int n, int row) { access_as<FloatVector<4>>(destination + row) = state[n]; });
  }
}

KERNEL(kRecurrentThreads, 1) apply_gated_norm(ARGUMENTS(DeltaNetArgs) args) {
  synchronize_with_previous_kernel();
  const RecurrentLayer& layer = args.layer;
  const DeltaNetShape& shape = args.params.shape;
  const int size = shape.value_head_size, first = get_warp_head() * size;
  if (blockIdx.x >= layer.tokens->count || first >= shape.value_size()) return;
  const TaskToken token = layer.tokens->items[blockIdx.x];
  const StateTask& task = layer.tasks->items[token.task];
  if (token.position < task.begin) return;
  const int row = get_batch_row(task, token.position);
  const float* const x = args.activations[blockIdx.x] + 2 * shape.key_size() + first;
  float square_sum = 0;
  for (int i = get_lane_id(); i < size; i += kWarpSize) square_sum = fmaf(x[i], x[i], square_sum);
  const Norm& norm = args.params.gated_norm;
  const float factor = rsqrtf(reduce_lanes(square_sum, SumOp()) / float(size) + norm.epsilon);
  for (int i = get_lane_id(); i < size; i += kWarpSize) {
    store_values<1>(args.out, row, first + i,
                    {x[i] * factor * norm.weight[i] * compute_silu(args.gates[row][first + i])});
  }
}

}  // namespace

Kernel<RecurrentLayer> get_history_kernel() { return make_kernel(write_history); }
Kernel<ShortConvArgs> get_short_conv_kernel() { return make_kernel(run_short_conv); }
Kernel<DeltaNetArgs> get_delta_input_kernel() { return make_kernel(prepare_delta_input); }
Kernel<DeltaNetArgs> get_gated_norm_kernel() { return make_kernel(apply_gated_norm); }

Kernel<DeltaNetArgs> get_delta_rule_kernel(int key_head_size) {
  constexpr int kMaxQuads = kMaxDeltaNetKeySize / kRecurrentBlockWidth;
  return 2 * key_head_size <= kMaxDeltaNetKeySize ? make_kernel(apply_delta_rule<kMaxQuads / 2>)
                                                  : make_kernel(apply_delta_rule<kMaxQuads>);
}

}  // namespace tiercel::cuda
