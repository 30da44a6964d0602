#include "backends/cuda/experts.h"

namespace tiercel::cuda {
namespace {

// Returns the rows of a chunk, which select the matmul kernel. A chunk reads all of its expert's
// weights, so a typical expert should have one chunk.
int choose_chunk_rows(int token_count, const RouterParams& router) {
  const int mean_rows = ceil_div(token_count * router.experts_per_token, router.expert_count);
  const int typical_rows = std::min(token_count, 2 * mean_rows);
  return typical_rows <= kTileTokens               ? kTileTokens
         : typical_rows <= 2 * kMaxStreamingTokens ? kMaxStreamingTokens
                                                   : kTiledBlockSize;
}

// Returns `tensor` as a kernel argument. Kernels take the row count from the routing.
MatrixView to_routed_view(const TensorView& tensor) {
  return to_matrix_view(tensor.slice_rows(0, 0));
}

}  // namespace

void Experts::route_tokens(TensorView logits, const RouterParams& router,
                           const tiercel::FloatVector& selection_bias,
                           const tiercel::FloatVector& expert_scales) {
  const int token_count = get_bucket_size(logits.row_count);
  const int row_count = token_count * router.experts_per_token;
  const int chunk_rows = choose_chunk_rows(token_count, router);
  const int chunk_count = std::min(row_count, router.expert_count + row_count / chunk_rows);
  routing_ = {stream_.stage_count(logits.row_count),
              router.experts_per_token,
              assignments_.reserve<Assignment>(row_count, stream_.handle()),
              rows_.reserve<AssignmentRow>(row_count, stream_.handle()),
              chunks_.reserve<ExpertChunk>(chunk_count, stream_.handle()),
              row_count,
              chunk_count,
              chunk_rows};
  const RouteArgs args{to_routed_view(logits), router, selection_bias.values, expert_scales.values,
                       routing_};
  const int block_count = ceil_div(token_count, kRoutingWarps);
  const size_t shared_bytes = get_routing_shared_bytes(router);
  stream_.launch(get_select_kernel(), {block_count}, kRoutingThreads, args, shared_bytes);
  if (block_count > 1) stream_.launch(get_sort_kernel(), {1}, kRoutingThreads, args, shared_bytes);
}

const Experts::ExpertTable& Experts::get_table(std::span<const Linear> experts) {
  if (const auto entry = tables_.find(experts[0].packed); entry != tables_.end()) {
    return entry->second;
  }
  ExpertTable table;
  std::vector<ExpertWeights> weights;
  for (const Linear& expert : experts) {
    weights.push_back({get_weight_matrix(expert), expert.bias,
                       linear_layers_.get_rotation(expert).prescale, expert.column_order});
    if (Linear& example = table.examples[expert.format]; !example.column_order) example = expert;
  }
  table.weights = stream_.copy_to_device(weights.data(), weights.size());
  return tables_[experts[0].packed] = std::move(table);
}

void Experts::grouped_linear(TensorView in, RowKind in_kind, const Norm* norm,
                             std::span<const Linear> experts, Epilogue epilogue, TensorView out) {
  if (routing_.row_capacity == 0) return;
  const ExpertTable& table = get_table(experts);
  for (const auto& [format, example] : table.examples) {
    linear_layers_.multiply_grouped(to_routed_view(in), norm ? *norm : Norm{}, example,
                                    {routing_, table.weights, format, in_kind},
                                    {nullptr, nullptr, {}, epilogue, to_routed_view(out)});
  }
}

void Experts::add_assignments(TensorView assignments, TensorView sum) {
  const int width = pad_width(sum.column_count);
  stream_.launch(get_add_assignments_kernel(),
                 {get_bucket_size(sum.row_count), ceil_div(width, 4 * kAddAssignmentsThreads)},
                 kAddAssignmentsThreads,
                 {routing_, to_routed_view(assignments), to_routed_view(sum), width});
}

}  // namespace tiercel::cuda
