// q8 matmuls of many tokens, which are bound by the tensor cores.
//
// One warp fills a ring of shared memory stages, and two warpgroups each multiply 64 tokens of a
// stage by its weights. Integer sums are exact, so any tiling or split gives the same bits.
#include "backends/cuda/epilogue.cuh"
#include "backends/cuda/grouped.cuh"
#include "backends/cuda/warpgroup.cuh"

namespace tiercel::cuda {
namespace {

struct WorkItem {
  int first_token, first_row;
  int first_step, end_step;
  int output_block, split;
};

template <int kRows>
class TiledMatmul {
 public:
  DEVICE TiledMatmul(const TiledMatmulArgs& args, Barrier* full, Barrier* empty)
      : args_(args),
        full_(full),
        empty_(empty),
        item_count_(args.token_block_count * args.split_count * ceil_div(args.matrix.rows, kRows)) {
  }

  DEVICE void produce() const {
    // The first stages' weights do not depend on the previous kernel.
    const WorkItem first = get_item(blockIdx.x);
    int preloaded_count = min(args_.stage_count, first.end_step - first.first_step);
    for (int i = 0; i < preloaded_count; ++i) load_weights(first, first.first_step + i, i);
    wait_for_previous_kernel();

    const QuantizedRows& input = args_.input;
    StageCursor cursor;
    for (int index = blockIdx.x; index < item_count_; index += gridDim.x) {
      const WorkItem item = get_item(index);
      const int input_bytes =
          max(0, min(args_.block_tokens, input.token_count - item.first_token)) * kLineBytes;
      for (int step = item.first_step; step < item.end_step; ++step) {
        if (preloaded_count > 0) {
          --preloaded_count;
        } else {
          wait_for_phase(empty_ + cursor.stage, cursor.parity ^ 1);
          load_weights(item, step, cursor.stage);
        }
        if (input_bytes > 0) {
          start_copy(
              get_stage(cursor.stage) + kRows * kLineBytes,
              input.values + (size_t(step) * input.step_lines + item.first_token) * kLineBytes,
              input_bytes, full_ + cursor.stage);
        }
        commit_copies(full_ + cursor.stage, input_bytes + count_tiles(item) * kTileBytes);
        cursor.advance(args_.stage_count);
      }
    }
  }

  DEVICE void consume(int warp) const {
    wait_for_previous_kernel();
    const int lane = get_lane_id();
    const int input_offset = (kRows + warp / 4 * kWarpgroupRows) * kLineBytes;
    const auto release = [&](int stage) {
      if (lane < args_.cluster_size) arrive_in_cluster(empty_ + stage, lane);
    };
    StageCursor cursor;
#pragma unroll 1
    for (int index = blockIdx.x; index < item_count_; index += gridDim.x) {
      const WorkItem item = get_item(index);
      const int token = item.first_token + 16 * warp + lane / 4, last = args_.input.token_count - 1;
      const float token_scales[] = {args_.input.scales[min(token, last)],
                                    args_.input.scales[min(token + 8, last)]};
      if (8 * lane < count_tiles(item) * kWeightTileRows) {
        prefetch_to_l1(args_.matrix.scales + item.first_row + 8 * lane);
      }
      int32_t sums[kRows / 8][4] = {};
      int previous_stage = -1;
      pin_registers(sums);
#pragma unroll 1
      for (int step = item.first_step; step < item.end_step; ++step) {
        wait_for_phase(full_ + cursor.stage, cursor.parity);
        begin_matmuls();
        multiply_int8(sums, get_stage(cursor.stage) + input_offset, get_stage(cursor.stage));
        commit_matmuls();
        wait_for_matmuls<1>();
        if (previous_stage >= 0) release(previous_stage);
        previous_stage = cursor.stage;
        cursor.advance(args_.stage_count);
      }
      wait_for_matmuls<0>();
      pin_registers(sums);
      release(previous_stage);
      if (item.first_token + 16 * warp > last) continue;
      if (args_.split_count == 1 || add_other_splits(item, warp, sums)) {
        write_outputs(item, token, token_scales, sums);
      }
    }
  }

 private:
  // Blocks that run together have the same weights, so those are read from memory once.
  DEVICE WorkItem get_item(int index) const {
    const int token_block = index % args_.token_block_count;
    const int split = index / args_.token_block_count % args_.split_count;
    const int row_block = index / args_.token_block_count / args_.split_count;
    const int step_count = count_depth_steps(args_.matrix.width);
    return {token_block * args_.block_tokens,
            row_block * kRows,
            step_count * split / args_.split_count,
            step_count * (split + 1) / args_.split_count,
            row_block * args_.token_block_count + token_block,
            split};
  }

  DEVICE int count_tiles(const WorkItem& item) const {
    return min(kRows, args_.matrix.rows - item.first_row) / kWeightTileRows;
  }

  // A stage is kRows lines of weights, then block_tokens lines of input.
  DEVICE uint8_t* get_stage(int stage) const {
    return get_dynamic_shared<uint8_t>() + stage * (kRows + args_.block_tokens) * kLineBytes;
  }

  DEVICE void load_weights(const WorkItem& item, int step, int stage) const {
    const WeightMatrix& matrix = args_.matrix;
    for (int tile = blockIdx.x & (args_.cluster_size - 1); tile < count_tiles(item);
         tile += args_.cluster_size) {
      start_copy(
          get_stage(stage) + tile * kTileBytes,
          matrix.values + get_tile_offset(matrix, item.first_row / kWeightTileRows + tile, step),
          kTileBytes, full_ + stage, args_.cluster_size);
    }
  }

  // Publishes the warp's sums. If it is the last of its splits, adds the others' and returns true.
  DEVICE bool add_other_splits(const WorkItem& item, int warp,
                               int32_t (&sums)[kRows / 8][4]) const {
    const int warp_index = item.output_block * kConsumerWarps + warp;
    const auto get_partial = [&](int split) {
      return reinterpret_cast<int4*>(args_.partial_sums) +
             size_t(warp_index * args_.split_count + split) * (kRows / 8 * kWarpSize) +
             get_lane_id();
    };
    int4* const own_partial = get_partial(item.split);
#pragma unroll
    for (int n = 0; n < kRows / 8; ++n) {
      own_partial[n * kWarpSize] = {sums[n][0], sums[n][1], sums[n][2], sums[n][3]};
    }
    __threadfence();
    __syncwarp();
    int* const arrival_count = args_.arrival_counts + warp_index;
    const int previous_count = get_lane_id() == 0 ? atomicAdd(arrival_count, 1) : 0;
    if (__shfl_sync(kFullWarpMask, previous_count, 0) != args_.split_count - 1) return false;
    __threadfence();
    if (get_lane_id() == 0) *arrival_count = 0;
#pragma unroll 1
    for (int split = 0; split < args_.split_count; ++split) {
      if (split == item.split) continue;
      const int4* const other = get_partial(split);
#pragma unroll
      for (int n = 0; n < kRows / 8; ++n) {
        const int4 part = __ldcg(other + n * kWarpSize);
        sums[n][0] += part.x, sums[n][1] += part.y, sums[n][2] += part.z, sums[n][3] += part.w;
      }
    }
    return true;
  }

  // Four blocks of eight lines give a thread four consecutive rows, and the four that are 32 later.
  DEVICE void write_outputs(const WorkItem& item, int token, const float (&token_scales)[2],
                            const int32_t (&sums)[kRows / 8][4]) const {
    const int tile_count = count_tiles(item);
#pragma unroll
    for (int block = 0; block < kRows / 8; block += 4) {
      if (block / 8 >= tile_count) break;
      const int row =
          item.first_row + block / 8 * kWeightTileRows + block % 8 * 4 + get_lane_id() % 4 * 4;
      const auto scale_sums = [&](int half, int pair) {
        const float4 scales =
            __ldg(&access_as<const float4>(args_.matrix.scales + row + 32 * half));
        const int32_t *a = sums[block + half] + 2 * pair, *b = sums[block + half + 2] + 2 * pair;
        return FloatVector<4>{{float(a[0]) * scales.x, float(a[1]) * scales.y,
                               float(b[0]) * scales.z, float(b[1]) * scales.w}};
      };
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        if (token + 8 * pair >= args_.input.token_count) break;
        apply_epilogue(args_.epilogue_args, token + 8 * pair, row, scale_sums(0, pair),
                       scale_sums(1, pair), token_scales[pair]);
      }
    }
  }

  const TiledMatmulArgs& args_;
  Barrier* const full_;
  Barrier* const empty_;
  const int item_count_;
};

template <int kRows>
DEVICE void multiply_tiles(const TiledMatmulArgs& args) {
  __shared__ Barrier full[kMaxStages], empty[kMaxStages];
  if (kRows > 128 && !kHasWgmma) return;  // Never launched: its sums would spill.
  release_next_kernel();
  const int warp = get_uniform_warp(), consumer_count = args.block_tokens / 16;
  if (int(threadIdx.x) < args.stage_count) {
    init_barrier(full + threadIdx.x, kCopyArrivals);
    init_barrier(empty + threadIdx.x, consumer_count * args.cluster_size);
  }
  fence_async_proxy();
  synchronize_cluster();
  const TiledMatmul<kRows> matmul(args, full, empty);
  // The cluster's other blocks arrive at this one's barriers, so it synchronizes before it exits.
  // Branches with different register counts cannot rejoin for that. Only a cluster's barrier may be
  // in divergent branches: without a cluster, the same instruction runs as a block's barrier.
  const bool synchronizes_in_branches = kRows > 128 && args.cluster_size > 1;
  if (warp >= kConsumerWarps) {
    if (kRows > 128) shrink_registers<56>();
    if (warp == kConsumerWarps) matmul.produce();
    if (synchronizes_in_branches) synchronize_cluster();
  } else {
    if (kRows > 128) grow_registers<224>();
    if (warp < consumer_count) matmul.consume(warp);
    if (synchronizes_in_branches) synchronize_cluster();
  }
  if (kRows == 128) synchronize_cluster();
}

template <int kRows>
KERNEL(kTiledThreads, 1)
multiply_tiled(ARGUMENTS(TiledMatmulArgs) args) {
  multiply_tiles<kRows>(args);
}

KERNEL(kTiledThreads, 1) multiply_experts_tiled(ARGUMENTS(Grouped<TiledMatmulArgs>) grouped) {
  multiply_chunk(grouped, blockIdx.y,
                 [](const TiledMatmulArgs& args) { multiply_tiles<kTiledBlockSize>(args); });
}

KERNEL(kHasWgmma ? kWarpgroupThreads : kWarpSize, 1) probe_wgmma(ARGUMENTS(int)) {}

}  // namespace

Kernel<Grouped<TiledMatmulArgs>> get_grouped_tiled_matmul_kernel() {
  return make_kernel(multiply_experts_tiled);
}

const void* get_wgmma_probe() { return make_kernel(probe_wgmma).function; }

Kernel<TiledMatmulArgs> get_tiled_matmul_kernel(int block_rows) {
  return block_rows == 128 ? make_kernel(multiply_tiled<128>) : make_kernel(multiply_tiled<256>);
}

}  // namespace tiercel::cuda
