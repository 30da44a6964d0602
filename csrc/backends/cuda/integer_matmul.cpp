#include "backends/cuda/integer_matmul.h"

#include <cmath>

namespace tiercel::cuda {
namespace {

// The shared memory of a streaming block. On an H200, a dense matmul gains more from deep rings
// than from sharing a multiprocessor with the next one. Two blocks of a grouped matmul fit on one.
constexpr int kDenseRingBytes = 200 << 10, kGroupedRingBytes = 104 << 10;
constexpr int kStreamingStaticBytes = 12 << 10;

// Returns the relative time of a tiled matmul whose blocks take `round_count` work items each.
float estimate_tiled_time(int block_rows, int step_count, int split_count, int round_count) {
  const float step_time = block_rows == kTiledBlockSize ? 1.3f : 2;
  // Split-K exchanges partial sums through global memory.
  const int item_overhead =
      block_rows / kTiledBlockSize * (3 + (split_count > 1 ? 6 + 2 * split_count : 0));
  return float(round_count) *
         (float(ceil_div(step_count, split_count)) * step_time + float(item_overhead));
}

// Experts have unequal work, so a grouped matmul has several blocks per multiprocessor.
constexpr int kGroupedBlocksPerSm = 4;

}  // namespace

// A matmul is split only if it has fewer output blocks than the device has multiprocessors.
IntegerMatmul::IntegerMatmul(Stream& stream)
    : stream_(stream),
      arrival_counts_(stream.allocate<int>(stream.get_sm_count() * kConsumerWarps)) {}

void IntegerMatmul::multiply(const WeightMatrix& matrix, QuantizedRows input,
                             const EpilogueArgs& epilogue_args) {
  if (input.token_count <= kMaxStreamingTokens)
    return launch_streaming(matrix, input, epilogue_args);
  launch_tiled(matrix, input, epilogue_args);
}

void IntegerMatmul::multiply_grouped(const WeightMatrix& example, QuantizedRows input,
                                     const EpilogueArgs& epilogue_args,
                                     const ExpertGroups& groups) {
  const int chunk_count = groups.routing.chunk_capacity, chunk_rows = groups.routing.max_chunk_rows;
  const bool is_streaming = chunk_rows <= kMaxStreamingTokens;
  const int item_count =
      ceil_div(example.rows, is_streaming ? kGroupedStrips * kStripRows : kTiledBlockSize);
  // A block loads its next item while it finishes one, so it takes several if that leaves enough
  // blocks.
  const int pass_count = std::clamp(
      item_count * chunk_count / (kGroupedBlocksPerSm * stream_.get_sm_count()), 1, item_count);
  const Grid grid{ceil_div(item_count, pass_count), chunk_count};
  if (!is_streaming) {
    const int stage_bytes = 2 * kTiledBlockSize * kLineBytes,
              stage_count = count_tiled_stages(stage_bytes);
    return stream_.launch(
        get_grouped_tiled_matmul_kernel(), grid, kTiledThreads,
        {{example, input, epilogue_args, kTiledBlockSize, 1, 1, stage_count, 1, nullptr, nullptr},
         groups},
        stage_count * stage_bytes);
  }
  const int stage_bytes = kStreamingWarps * get_streaming_stage_bytes(kGroupedStrips, chunk_rows);
  const int stage_count =
      count_streaming_stages(example, stage_bytes, pass_count, kGroupedRingBytes);
  stream_.launch(get_grouped_streaming_matmul_kernel(chunk_rows), grid, kStreamingWarps * kWarpSize,
                 {{example, input, epilogue_args, stage_count}, groups}, stage_count * stage_bytes);
}

int IntegerMatmul::count_streaming_stages(const WeightMatrix& matrix, int stage_bytes,
                                          int pass_count, int max_ring_bytes) const {
  const int budget =
      std::min(max_ring_bytes, stream_.get_max_dynamic_shared_bytes() - kStreamingStaticBytes);
  const int load_count = pass_count * ceil_div(count_depth_steps(matrix.width), kStreamingWarps);
  return std::clamp(budget / stage_bytes, 1, std::min(kMaxStages, load_count));
}

int IntegerMatmul::count_tiled_stages(int stage_bytes) const {
  return std::min(kMaxStages, stream_.get_max_dynamic_shared_bytes() / stage_bytes);
}

void IntegerMatmul::launch_streaming(const WeightMatrix& matrix, QuantizedRows input,
                                     const EpilogueArgs& epilogue_args) {
  const int sm_count = stream_.get_sm_count();
  // Two strips share their loads of the input, unless that would leave multiprocessors idle.
  const int strip_count = matrix.rows / (2 * kStripRows) >= sm_count * 3 / 4 ? 2 : 1;
  const int group_count = matrix.rows / (strip_count * kStripRows);
  const int pass_count = ceil_div(group_count, sm_count);
  const int stage_bytes =
      kStreamingWarps * get_streaming_stage_bytes(strip_count, input.token_count);
  const int stage_count = count_streaming_stages(matrix, stage_bytes, pass_count, kDenseRingBytes);
  stream_.launch(get_streaming_matmul_kernel(strip_count, input.token_count),
                 {ceil_div(group_count, pass_count)}, kStreamingWarps * kWarpSize,
                 {matrix, input, epilogue_args, stage_count}, stage_count * stage_bytes);
}

void IntegerMatmul::launch_tiled(const WeightMatrix& matrix, QuantizedRows input,
                                 const EpilogueArgs& epilogue_args) {
  const int sm_count = stream_.get_sm_count();
  const int block_tokens = input.token_count <= kWarpgroupRows ? kWarpgroupRows : kTiledBlockSize;
  const int token_block_count = ceil_div(input.token_count, block_tokens);
  const int step_count = count_depth_steps(matrix.width);

  int block_rows = 0, split_count = 0;
  float best_time = INFINITY;
  for (int rows = kTiledBlockSize; rows <= (1 + stream_.has_wgmma()) * kTiledBlockSize; rows *= 2) {
    const int block_count = token_block_count * ceil_div(matrix.rows, rows);
    for (int splits = 1; splits <= std::clamp(sm_count / block_count, 1, step_count); ++splits) {
      const float time =
          estimate_tiled_time(rows, step_count, splits, ceil_div(block_count * splits, sm_count));
      if (time < best_time) best_time = time, block_rows = rows, split_count = splits;
    }
  }

  const int cluster_size = stream_.has_wgmma() && token_block_count % 2 == 0 ? 2 : 1;
  const int item_count = token_block_count * ceil_div(matrix.rows, block_rows) * split_count;
  const int stage_bytes = (block_rows + block_tokens) * kLineBytes;
  const int stage_count = count_tiled_stages(stage_bytes);
  const size_t partial_count =
      split_count > 1 ? size_t(item_count) * kTiledBlockSize * block_rows : 0;
  stream_.launch(get_tiled_matmul_kernel(block_rows),
                 {std::min(item_count, sm_count / cluster_size * cluster_size), 1, cluster_size},
                 kTiledThreads,
                 {matrix, input, epilogue_args, block_tokens, token_block_count, split_count,
                  stage_count, cluster_size,
                  partial_sums_.reserve<int32_t>(partial_count, stream_.handle()), arrival_counts_},
                 stage_count * stage_bytes);
}

}  // namespace tiercel::cuda
