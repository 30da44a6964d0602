// The host's interface to the kernels of a mixture-of-experts layer. The routing stays in device
// memory, so every grid is sized for the worst case of its batch size bucket.
#pragma once

#include "backends/cuda/kernels.h"
#include "backends/expert_ops.h"

namespace tiercel::cuda {

struct Assignment {
  int expert;
  float weight;
  int row, chunk_first_row;  // in a tensor of assignments
};

// Consecutive rows of a tensor of assignments that have one expert. `count` is 0 if it is unused.
struct ExpertChunk {
  int expert, first, count;
};

// The origin of one row of a tensor of assignments. `chunk` is -1 if the row is padding.
struct AssignmentRow {
  int token, chunk;
};

struct Routing {
  const DeviceList<void>* tokens;  // Its count excludes the padding rows, which select no expert.
  int experts_per_token;
  Assignment* assignments;  // [token][experts_per_token], best first
  AssignmentRow* rows;      // [row_capacity]
  ExpertChunk* chunks;      // [chunk_capacity]
  int row_capacity, chunk_capacity, max_chunk_rows;
};

inline constexpr int kRoutingWarps = 8, kRoutingThreads = kRoutingWarps * kWarpSize;

// Returns the shared memory of the two kernels below.
constexpr size_t get_routing_shared_bytes(const RouterParams& router) {
  return size_t(kRoutingWarps) * (router.expert_count + router.group_count) * sizeof(float);
}

struct RouteArgs {
  MatrixView logits;
  RouterParams router;
  const float *selection_bias, *expert_scales;
  Routing routing;
};

// Selects the experts, with one warp per token. A grid of one block also sorts the assignments.
Kernel<RouteArgs> get_select_kernel();

// Sorts the assignments by expert and divides them into chunks. Grid: one block.
Kernel<RouteArgs> get_sort_kernel();

inline constexpr int kAddAssignmentsThreads = 128;

// Grid: (tokens, enough blocks for four columns per thread).
struct AddAssignmentsArgs {
  Routing routing;
  MatrixView assignments, sum;
  int width;
};
Kernel<AddAssignmentsArgs> get_add_assignments_kernel();

struct ExpertWeights {
  WeightMatrix matrix;
  const float* bias;
  const float* prescale;
  const int32_t* column_order;
};

// The experts that a grouped kernel uses. It skips those whose weights do not have `format`.
struct ExpertGroups {
  Routing routing;
  const ExpertWeights* experts;
  WeightFormat format;
  RowKind input_kind;
};

// The arguments of a dense kernel, which each block narrows to one chunk and its expert's weights.
template <class Args>
struct Grouped {
  Args args;
  ExpertGroups groups;
};

// Grid: the rows of a tensor of assignments.
Kernel<Grouped<PrepareInputArgs>> get_grouped_convert_kernel();
Kernel<Grouped<PrepareInputArgs>> get_grouped_rotate_kernel(const PrepareInputArgs&);

// For RowKind::kToken. Grid: tokens.
Kernel<Grouped<PrepareInputArgs>> get_routed_token_rotate_kernel(const PrepareInputArgs&);

inline constexpr int kGroupedStrips = 2;  // of a streaming block

// The grids are those of the dense kernels, with one chunk per y.
Kernel<Grouped<StreamingMatmulArgs>> get_grouped_streaming_matmul_kernel(int max_chunk_rows);
Kernel<Grouped<TiledMatmulArgs>> get_grouped_tiled_matmul_kernel();

// The grids are those of the dense kernels, with the token blocks of all chunks in x.
Kernel<Grouped<MatmulArgs>> get_grouped_matmul_kernel(WeightFormat, int max_chunk_rows);

}  // namespace tiercel::cuda
