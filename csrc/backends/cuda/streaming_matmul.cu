// q8 matmuls for small batches, which are bound by memory bandwidth.
//
// A block's warps split the depth dimension, and each streams its part through its own ring buffer
// in shared memory. A matmul fills its ring buffers while the small kernels before it run, so
// memory stays busy.
#include "backends/cuda/epilogue.cuh"
#include "backends/cuda/grouped.cuh"

namespace tiercel::cuda {
namespace {

constexpr int kThreads = kStreamingWarps * kWarpSize;

template <int kStrips, int kTokenTiles>
DEVICE void stream_weights(const StreamingMatmulArgs& args) {
  constexpr int kLines = kStrips * kStripRows, kWeightBytes = kLines * kLineBytes;
  constexpr int kTokens = kTokenTiles * kTileTokens;
  __shared__ Barrier all_barriers[kStreamingWarps][kMaxStages];
  __shared__ int32_t totals[2][kTokens][kLines + 4];  // double-buffered by pass
  release_next_kernel();
  const WeightMatrix& matrix = args.matrix;
  const int lane = get_lane_id(), warp = get_uniform_warp(), token_count = args.input.token_count;
  const int step_count = count_depth_steps(matrix.width), input_bytes = token_count * kLineBytes;
  const int stage_bytes = kWeightBytes + input_bytes;
  uint8_t* const ring = get_dynamic_shared<uint8_t>() + warp * args.stage_count * stage_bytes;
  Barrier* const barriers = all_barriers[warp];
  if (lane < args.stage_count) init_barrier(barriers + lane, kCopyArrivals);
  fence_async_proxy();
  __syncwarp();

  // Iterates over the warp's loads. `first_line` is an index into the whole matrix.
  struct Load {
    int first_line, step;
  };
  const Load first_load{warp < step_count ? int(blockIdx.x) * kLines : matrix.rows, warp};
  const auto advance = [&](Load& load) {
    load.step += kStreamingWarps;
    if (load.step >= step_count) load = {load.first_line + int(gridDim.x) * kLines, warp};
  };
  const auto get_weights = [&](Load load) {
    return matrix.values + get_tile_offset(matrix, load.first_line / kWeightTileRows, load.step) +
           load.first_line % kWeightTileRows * kLineBytes;
  };
  const auto load_weights = [&](Load load, int stage) {
    start_copy(ring + stage * stage_bytes, get_weights(load), kWeightBytes, barriers + stage);
  };
  const auto load_input = [&](Load load, int stage) {
    start_copy(ring + stage * stage_bytes + kWeightBytes,
               args.input.values + size_t(load.step) * args.input.step_lines * kLineBytes,
               input_bytes, barriers + stage);
    commit_copies(barriers + stage, stage_bytes);
  };

  Load next = first_load;
  for (int i = 0; i < args.stage_count && next.first_line < matrix.rows; ++i, advance(next)) {
    load_weights(next, i);
  }
  for (int i = threadIdx.x; i < 2 * kTokens * (kLines + 4); i += kThreads)
    (&totals[0][0][0])[i] = 0;
  __syncthreads();

  // In the epilogue, a thread handles thread_line, in the first half of a strip, and thread_line +
  // 8.
  constexpr int kPairs = kLines / 2;
  const int thread_line = threadIdx.x % kPairs / 8 * kStripRows + threadIdx.x % 8;
  const int thread_token = threadIdx.x / kPairs;
  const auto get_row = [&](int first_line) {
    return (first_line & -kWeightTileRows) +
           get_line_row(first_line % kWeightTileRows + thread_line);
  };
  const auto load_scales = [&](int first_line) {
    const float* scales = matrix.scales + get_row(min(first_line, matrix.rows - kLines));
    return float2{__ldg(scales), __ldg(scales + 32)};
  };
  float2 next_scales = load_scales(blockIdx.x * kLines);

  wait_for_previous_kernel();
  next = first_load;
  for (int i = 0; i < args.stage_count && next.first_line < matrix.rows; ++i, advance(next)) {
    load_input(next, i);
  }
  constexpr int kRounds = ceil_div(kTokens * kPairs, kThreads);
  float token_scales[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    token_scales[i] = args.input.scales[min(thread_token + i * kThreads / kPairs, token_count - 1)];
  }

  StageCursor cursor;
#pragma unroll 1
  for (int first_line = blockIdx.x * kLines, pass = 0; first_line < matrix.rows;
       first_line += gridDim.x * kLines, pass ^= 1) {
    const float2 scales = next_scales;
    next_scales = load_scales(first_line + gridDim.x * kLines);
    int32_t sums[kStrips][kTokenTiles][4] = {};
#pragma unroll 1
    for (int step = warp; step < step_count; step += kStreamingWarps) {
      wait_for_phase(barriers + cursor.stage, cursor.parity);
      const uint8_t *weights = ring + cursor.stage * stage_bytes, *input = weights + kWeightBytes;
#pragma unroll
      for (int byte = 0; byte < kLineBytes; byte += 64) {
        uint4 x[kTokenTiles];
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
          const int token = min(tile * kTileTokens + lane % 8, token_count - 1);
          x[tile] = load_matrices<false>(input + get_swizzled_offset(token, byte + lane / 8 * 16));
        }
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) {
          const int half = i / kStrips, strip = i % kStrips;
          const uint4 a = load_matrices<false>(
              weights + get_swizzled_offset(strip * kStripRows + lane % 16,
                                            byte + half * 32 + lane / 16 * 16));
#pragma unroll
          for (int tile = 0; tile < kTokenTiles; ++tile) {
            mma_int8(sums[strip][tile], a, half ? x[tile].z : x[tile].x,
                     half ? x[tile].w : x[tile].y);
          }
        }
      }
      __syncwarp();
      if (next.first_line < matrix.rows) {
        load_weights(next, cursor.stage);
        load_input(next, cursor.stage);
        advance(next);
      }
      cursor.advance(args.stage_count);
    }

#pragma unroll
    for (int n = 0; n < kStrips * kTokenTiles * 4; ++n) {
      const int strip = n / (4 * kTokenTiles), tile = n / 4 % kTokenTiles, i = n % 4;
      const int token = tile * kTileTokens + lane % 4 * 2 + i % 2;
      if (token >= token_count) continue;
      atomicAdd(&totals[pass][token][strip * kStripRows + i / 2 * 8 + lane / 4],
                sums[strip][tile][i]);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int token = thread_token + i * kThreads / kPairs;
      if (token >= token_count) break;
      int32_t* const total = &totals[pass][token][thread_line];
      apply_epilogue<1>(args.epilogue_args, token, get_row(first_line),
                        {float(total[0]) * scales.x}, {float(total[8]) * scales.y},
                        token_scales[i]);
      total[0] = total[8] = 0;
    }
  }
}

template <int kStrips, int kTokenTiles>
KERNEL(kThreads, 2)
multiply_streaming(ARGUMENTS(StreamingMatmulArgs) args) {
  stream_weights<kStrips, kTokenTiles>(args);
}

template <int kTokenTiles>
KERNEL(kThreads, 2)
multiply_experts_streaming(ARGUMENTS(Grouped<StreamingMatmulArgs>) grouped) {
  multiply_chunk(grouped, blockIdx.y, [](const StreamingMatmulArgs& args) {
    stream_weights<kGroupedStrips, kTokenTiles>(args);
  });
}

template <int kStrips>
Kernel<StreamingMatmulArgs> select_token_tiles(int token_count) {
  return token_count <= kTileTokens ? make_kernel(multiply_streaming<kStrips, 1>)
         : token_count <= 2 * kTileTokens
             ? make_kernel(multiply_streaming<kStrips, 2>)
             : make_kernel(multiply_streaming<kStrips, kMaxStreamingTokens / kTileTokens>);
}

}  // namespace

Kernel<StreamingMatmulArgs> get_streaming_matmul_kernel(int strip_count, int token_count) {
  return strip_count == 1 ? select_token_tiles<1>(token_count) : select_token_tiles<2>(token_count);
}

Kernel<Grouped<StreamingMatmulArgs>> get_grouped_streaming_matmul_kernel(int max_chunk_rows) {
  return max_chunk_rows <= kTileTokens
             ? make_kernel(multiply_experts_streaming<1>)
             : make_kernel(multiply_experts_streaming<kMaxStreamingTokens / kTileTokens>);
}

}  // namespace tiercel::cuda
