// Routes tokens to experts, and adds the experts' outputs. A token's selection and weights depend
// only on its own logits. The order of one expert's rows depends on timing, but no result does.
#include "backends/cuda/block.cuh"
#include "backends/cuda/routing_kernels.h"

namespace tiercel::cuda {
namespace {

constexpr float kExcludedKey = -INFINITY;

// Returns the index of the first maximum of `keys`, and excludes it from later calls. The index is
// valid even if the keys are NaN. Every lane of the warp calls it.
DEVICE int pop_best_index(float* keys, int count) {
  unsigned long long best = 0;
  for (int i = get_lane_id(); i < count; i += kWarpSize) {
    const uint32_t bits = __float_as_uint(keys[i]);
    const unsigned long long ordered = bits >> 31 ? ~bits : bits | 1u << 31;
    best = MaxOp()(best, ordered << 32 | ~uint32_t(i));
  }
  const int index = int(~uint32_t(reduce_lanes(best, MaxOp())));
  if (get_lane_id() == index % kWarpSize) keys[index] = kExcludedKey;
  return index;
}

// Excludes the experts that are outside the best groups.
DEVICE void exclude_other_groups(const RouterParams& router, float* keys, float* group_keys) {
  const int group_size = router.expert_count / router.group_count;
  __syncwarp();
  for (int group = get_lane_id(); group < router.group_count; group += kWarpSize) {
    float first = kExcludedKey, second = kExcludedKey;
    for (int i = group * group_size; i < (group + 1) * group_size; ++i) {
      second = fmaxf(second, fminf(first, keys[i]));
      first = fmaxf(first, keys[i]);
    }
    group_keys[group] = first + second;
  }
  for (int rank = 0; rank < router.groups_per_token; ++rank) {
    pop_best_index(group_keys, router.group_count);
  }
  __syncwarp();
  for (int i = get_lane_id(); i < router.expert_count; i += kWarpSize) {
    if (group_keys[i / group_size] != kExcludedKey) keys[i] = kExcludedKey;
  }
}

// Sets the expert and the weight of one token's assignments, with one warp.
DEVICE void select_token_experts(const RouteArgs& args, int token) {
  const RouterParams& router = args.router;
  const int lane = get_lane_id(), count = router.expert_count;
  const float* const logits = args.logits[token];
  float* const keys = get_dynamic_shared<float>() + get_warp_id() * (count + router.group_count);

  float max_logit = -INFINITY, denominator = 0;
  for (int i = lane; i < count; i += kWarpSize) max_logit = fmaxf(max_logit, keys[i] = logits[i]);
  max_logit = reduce_lanes(max_logit, MaxOp());
  for (int i = lane; i < count; i += kWarpSize) denominator += expf(keys[i] - max_logit);
  denominator = reduce_lanes(denominator, SumOp());
  const auto get_score = [&](float logit) {
    return router.use_sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - max_logit) / denominator;
  };
  for (int i = lane; i < count; i += kWarpSize) {
    keys[i] = get_score(keys[i]) + (args.selection_bias ? args.selection_bias[i] : 0);
  }
  if (router.groups_per_token < router.group_count) {
    exclude_other_groups(router, keys, keys + count);
  }

  Assignment* const selected = args.routing.assignments + token * router.experts_per_token;
  float sum = 1e-20f;  // Every selected sigmoid may underflow to zero.
  for (int rank = 0; rank < router.experts_per_token; ++rank) {
    const int expert = pop_best_index(keys, count);
    const float score = get_score(logits[expert]);
    if (lane == rank % kWarpSize) selected[rank] = {expert, score, 0, 0};
    sum += score;
  }
  const float factor = router.renormalize ? router.scale / sum : router.scale;
  for (int rank = lane; rank < router.experts_per_token; rank += kWarpSize) {
    selected[rank].weight *= factor;
    if (args.expert_scales) selected[rank].weight *= args.expert_scales[selected[rank].expert];
  }
}

// Returns the sum of `value` over the preceding lanes plus `total`, to which it adds every lane's.
DEVICE int scan_lanes(int value, int& total) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int preceding = __shfl_up_sync(kFullWarpMask, sum, distance);
    if (get_lane_id() >= distance) sum += preceding;
  }
  const int result = total + sum - value;
  total += __shfl_sync(kFullWarpMask, sum, kWarpSize - 1);
  return result;
}

// A counting sort by expert, with one block.
DEVICE void sort_by_expert(const RouteArgs& args) {
  const Routing& routing = args.routing;
  const int expert_count = args.router.expert_count, chunk_rows = routing.max_chunk_rows;
  const int row_count = int(routing.tokens->count) * routing.experts_per_token;
  int* const row_counts = get_dynamic_shared<int>();
  int *const first_rows = row_counts + expert_count, *const first_chunks =
                                                         first_rows + expert_count;
  for (int i = threadIdx.x; i < expert_count; i += kRoutingThreads) row_counts[i] = 0;
  for (int i = threadIdx.x; i < routing.chunk_capacity; i += kRoutingThreads)
    routing.chunks[i] = {};
  __syncthreads();
  for (int i = threadIdx.x; i < row_count; i += kRoutingThreads) {
    routing.assignments[i].row = atomicAdd(row_counts + routing.assignments[i].expert, 1);
  }
  __syncthreads();
  if (get_warp_id() == 0) {
    for (int base = 0, row_total = 0, chunk_total = 0; base < expert_count; base += kWarpSize) {
      const int expert = base + get_lane_id();
      const int count = expert < expert_count ? row_counts[expert] : 0;
      const int first_row = scan_lanes(count, row_total);
      const int first_chunk = scan_lanes(ceil_div(count, chunk_rows), chunk_total);
      if (count > 0) first_rows[expert] = first_row, first_chunks[expert] = first_chunk;
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < routing.row_capacity; i += kRoutingThreads) {
    if (i >= row_count) {
      routing.rows[i] = {0, -1};
      continue;
    }
    Assignment& assignment = routing.assignments[i];
    const int expert = assignment.expert, index = assignment.row;
    const int row = first_rows[expert] + index, chunk = first_chunks[expert] + index / chunk_rows;
    assignment.row = row, assignment.chunk_first_row = row - index % chunk_rows;
    routing.rows[row] = {i / routing.experts_per_token, chunk};
    if (index % chunk_rows == 0) {
      routing.chunks[chunk] = {expert, row, min(chunk_rows, row_counts[expert] - index)};
    }
  }
}

KERNEL(kRoutingThreads, 1) select_experts(ARGUMENTS(RouteArgs) args) {
  synchronize_with_previous_kernel();
  const int token = blockIdx.x * kRoutingWarps + get_warp_id();
  if (token < args.routing.tokens->count) select_token_experts(args, token);
  if (gridDim.x > 1) return;
  __syncthreads();
  sort_by_expert(args);
}

KERNEL(kRoutingThreads, 1) sort_assignments(ARGUMENTS(RouteArgs) args) {
  synchronize_with_previous_kernel();
  sort_by_expert(args);
}

KERNEL(kAddAssignmentsThreads, 1) add_assignments(ARGUMENTS(AddAssignmentsArgs) args) {
  synchronize_with_previous_kernel();
  const Routing& routing = args.routing;
  const int token = blockIdx.x, column = 4 * (blockIdx.y * kAddAssignmentsThreads + threadIdx.x);
  if (token >= routing.tokens->count || column >= args.width) return;
  FloatVector<4> sum = access_as<FloatVector<4>>(args.sum[token] + column);
#pragma unroll 4
  for (int rank = 0; rank < routing.experts_per_token; ++rank) {
    const Assignment assignment = routing.assignments[token * routing.experts_per_token + rank];
    const FloatVector<4> x = access_as<FloatVector<4>>(args.assignments[assignment.row] + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += assignment.weight * x[i];
  }
  access_as<FloatVector<4>>(args.sum[token] + column) = sum;
}

}  // namespace

Kernel<RouteArgs> get_select_kernel() { return make_kernel(select_experts); }
Kernel<RouteArgs> get_sort_kernel() { return make_kernel(sort_assignments); }
Kernel<AddAssignmentsArgs> get_add_assignments_kernel() { return make_kernel(add_assignments); }

}  // namespace tiercel::cuda
