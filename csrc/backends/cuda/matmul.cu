// bf16, q4 and fp4 matmuls. Weights are loaded from global memory into registers, and unpacked
// there. Rotated q4 runs on the int8 tensor cores, and the other formats on the bf16 ones.
//
// Floating-point sums depend on their order, so both kernels use the same one: accumulation chain c
// sums depth steps c, c + kChains, ..., and the chains are then added in order. For small batches,
// each warp of a block computes one chain. For large batches, each warp computes all chains of its
// own rows sequentially.
#include <stdexcept>
#include <string>
#include <type_traits>

#include "backends/cuda/epilogue.cuh"
#include "backends/cuda/fragments.cuh"
#include "backends/cuda/grouped.cuh"

namespace tiercel::cuda {
namespace {

constexpr int kChains = kMatmulThreads / kWarpSize;

// Eight consecutive inputs of a token, and the accumulator of their products.
template <WeightFormat kFormat>
using InputChunk = std::conditional_t<is_rotated(kFormat), uint2, uint4>;
template <WeightFormat kFormat>
using Sum = std::conditional_t<is_rotated(kFormat), int32_t, float>;

template <WeightFormat kFormat>
DEVICE const uint8_t* get_input_address(const MatmulInput& input, int width, int token,
                                        int column) {
  if (is_rotated(kFormat)) return input.quantized.get_address(token, column, 0);
  return reinterpret_cast<const uint8_t*>(input.prepared + size_t(token) * width + column);
}

template <WeightFormat kFormat>
DEVICE float get_token_scale(const MatmulInput& input, int token) {
  return is_rotated(kFormat) ? input.quantized.scales[token] : 1;
}

// Adds half a step of one strip times `x`, which has eight columns of each tile of tokens.
template <WeightFormat kFormat, int kTiles>
DEVICE void multiply_half_step(const WeightFragment<kFormat>& weights, int half,
                               const float (&offset_scales)[2],
                               const InputChunk<kFormat> (&x)[kTiles],
                               Sum<kFormat> (&sums)[kTiles][4]) {
  const auto low = weights.get_eight_values(0, half, offset_scales[0]),
             high = weights.get_eight_values(1, half, offset_scales[1]);
  if constexpr (is_rotated(kFormat)) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      mma_int8(sums[tile], {low.x, high.x, low.y, high.y}, x[tile].x, x[tile].y);
    }
  } else {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      mma_bf16(sums[tile], {low.x, high.x, low.y, high.y}, x[tile].x, x[tile].y);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      mma_bf16(sums[tile], {low.z, high.z, low.w, high.w}, x[tile].z, x[tile].w);
    }
  }
}

// Loads eight inputs as bf16. The RMS norm's division is deferred until after the matmul, so this
// adds their squares to `square_sums`.
DEVICE uint4 load_direct(const MatmulInput& input, int token, int column, float& square_sums) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float4 x = access_as<const float4>(input.direct[token] + column + 4 * i);
    if (input.norm_weight) {
      const float4 weight = access_as<const float4>(input.norm_weight + column + 4 * i);
      square_sums += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
      x = {x.x * weight.x, x.y * weight.y, x.z * weight.z, x.w * weight.w};
    }
    pairs[2 * i] = to_bf16_pair(x.x, x.y), pairs[2 * i + 1] = to_bf16_pair(x.z, x.w);
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Multiplies strip blockIdx.y by tokens [first, first + count).
template <WeightFormat kFormat, int kTiles, bool kDirect>
DEVICE void multiply_strip(const WeightMatrix& matrix, const MatmulInput& input,
                           const EpilogueArgs& epilogue_args, int first, int count) {
  // The number of depth steps whose loads are in flight, which the register count limits.
  constexpr int kPrefetchSteps =
      kDirect && kTiles == 1 ? 3 : (is_rotated(kFormat) ? 2 : 1) * kMaxTokenTiles / kTiles;
  const int strip = blockIdx.y, lane = get_lane_id(), warp = get_warp_id(),
            step_count = matrix.width / kStepColumns;
  WeightFragment<kFormat> weights[kPrefetchSteps] = {};
#pragma unroll
  for (int i = 0; i < kPrefetchSteps; ++i) {
    if (warp + i * kChains < step_count) weights[i].load(matrix, strip, warp + i * kChains, lane);
  }
  const float offset_scales[] = {get_offset_scale<kFormat>(matrix, get_low_row(strip, lane)),
                                 get_offset_scale<kFormat>(matrix, get_low_row(strip, lane) + 32)};
  // In the epilogue, a thread has two rows of one token.
  const int thread_token = threadIdx.x / 8, pair_index = threadIdx.x % 8,
            row = get_low_row(strip, 4 * pair_index);
  const float row_scales[] = {get_row_scale<kFormat>(matrix, row),
                              get_row_scale<kFormat>(matrix, row + 32)};
  synchronize_with_previous_kernel();
  float token_scale = get_token_scale<kFormat>(input, first + min(thread_token, count - 1));

  Sum<kFormat> sums[kTiles][4] = {};
  float square_sums[kTiles] = {};
  // The addresses of the lane's inputs advance with the loop. Otherwise the compiler would repeat
  // the swizzle computation for each load.
  const uint8_t* addresses[2][kTiles] = {};
  const size_t step_bytes = kChains * kStepColumns *
                            (is_rotated(kFormat) ? input.quantized.step_lines : sizeof(uint16_t));
#pragma unroll
  for (int n = 0; n < 2 * kTiles && !kDirect; ++n) {
    addresses[n % 2][n / 2] =
        get_input_address<kFormat>(input, matrix.width, first + n / 2 * kTileTokens + lane / 4,
                                   get_first_column(warp, n % 2, lane));
  }
#pragma unroll 1
  for (int base = warp; base < step_count; base += kPrefetchSteps * kChains) {
    InputChunk<kFormat> x[kPrefetchSteps][2][kTiles] = {};
#pragma unroll
    for (int n = 0; n < kPrefetchSteps * 2 * kTiles; ++n) {
      const int i = n / (2 * kTiles), half = n / kTiles % 2, tile = n % kTiles;
      const int step = base + i * kChains, token = tile * kTileTokens + lane / 4;
      if (step < step_count && token < count) {
        if constexpr (kDirect) {
          x[i][half][tile] = load_direct(input, first + token, get_first_column(step, half, lane),
                                         square_sums[tile]);
        } else {
          x[i][half][tile] = access_as<const InputChunk<kFormat>>(addresses[half][tile]);
        }
      }
      if constexpr (!kDirect) addresses[half][tile] += step_bytes;
    }
#pragma unroll
    for (int i = 0; i < kPrefetchSteps; ++i) {
      const int step = base + i * kChains;
      if (step >= step_count) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_half_step(weights[i], half, offset_scales, x[i][half], sums);
      }
      if (step + kPrefetchSteps * kChains < step_count)
        weights[i].load(matrix, strip, step + kPrefetchSteps * kChains, lane);
    }
  }

  __shared__ Sum<kFormat> warp_sums[kChains][kTiles * kTileTokens]
                                   [kStripRows + 1];  // last: sum of squares
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      warp_sums[warp][tile * kTileTokens + lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] =
          sums[tile][i];
    }
    if constexpr (kDirect) {
      const float total = reduce_lanes<4>(square_sums[tile], SumOp());
      if (lane % 4 == 0) warp_sums[warp][tile * kTileTokens + lane / 4][kStripRows] = total;
    }
  }
  __syncthreads();
  if (thread_token >= count) return;
  Sum<kFormat> low = 0, high = 0, total = 0;
#pragma unroll
  for (const auto& part : warp_sums) {
    low += part[thread_token][pair_index], high += part[thread_token][pair_index + 8];
    if (kDirect) total += part[thread_token][kStripRows];
  }
  if (kDirect && input.norm_weight)
    token_scale = rsqrtf(total / float(matrix.width) + input.epsilon);
  apply_epilogue<1>(epilogue_args, first + thread_token, row, {float(low) * row_scales[0]},
                    {float(high) * row_scales[1]}, token_scale);
}

template <WeightFormat kFormat, int kTiles, bool kDirect = false>
KERNEL(kMatmulThreads, 2)
multiply_strips(ARGUMENTS(MatmulArgs) args) {
  const int first = blockIdx.x * kTiles * kTileTokens;
  multiply_strip<kFormat, kTiles, kDirect>(
      args.matrix, args.input, args.epilogue_args, first,
      min(kTiles * kTileTokens, args.epilogue_args.out.count - first));
}

template <WeightFormat kFormat, int kTiles>
KERNEL(kMatmulThreads, kFormat == WeightFormat::kBf16 ? 1 : 2)  // bf16 needs more registers.
multiply_expert_strips(ARGUMENTS(Grouped<MatmulArgs>) grouped) {
  multiply_chunk(grouped, blockIdx.x, [](const MatmulArgs& args) {
    multiply_strip<kFormat, kTiles, false>(args.matrix, args.input, args.epilogue_args, 0,
                                           args.epilogue_args.out.count);
  });
}

// Multiplies row block blockIdx.y by up to kBatchedTokens tokens.
template <WeightFormat kFormat>
DEVICE void multiply_block(const MatmulArgs& args, int first_token) {
  constexpr int kBlockStrips = get_batched_rows(kFormat) / kStripRows;
  constexpr int kStrips = kBlockStrips / (kBatchedThreads / kWarpSize);  // of each warp
  constexpr int kTiles = kBatchedTokens / kTileTokens;
  constexpr int kChunks = kStepColumns / 8, kLoads = kBatchedTokens * kChunks / kBatchedThreads;
  // One step of the input, in two stages. To avoid bank conflicts, the tokens in every second line
  // of 128 bytes swap their halves.
  using Chunk = InputChunk<kFormat>;
  __shared__ Chunk inputs[2][kBatchedTokens][kChunks];
  const auto get_swap = [](int token) {
    return token / (kLineBytes / int(sizeof inputs[0][0])) % 2 * 4;
  };
  const WeightMatrix& matrix = args.matrix;
  const int lane = get_lane_id(), step_count = matrix.width / kStepColumns;
  const int token_count = args.epilogue_args.out.count;
  const int warp_strip = blockIdx.y * kBlockStrips + get_warp_id() * kStrips;
  const int first_strip = min(warp_strip, matrix.rows / kStripRows - kStrips);
  float offset_scales[kStrips][2];
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    offset_scales[i / 2][i % 2] =
        get_offset_scale<kFormat>(matrix, get_low_row(first_strip + i / 2, lane) + i % 2 * 32);
  }
  synchronize_with_previous_kernel();

  WeightFragment<kFormat> next_weights[kStrips];
  Chunk next_inputs[kLoads];
  const auto get_load_token = [](int load) {
    return (load * kBatchedThreads + int(threadIdx.x)) / kChunks;
  };
  const auto load_step = [&](int step) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) next_weights[i].load(matrix, first_strip + i, step, lane);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int token = min(first_token + get_load_token(i), token_count - 1);
      next_inputs[i] = access_as<const Chunk>(get_input_address<kFormat>(
          args.input, matrix.width, token, step * kStepColumns + lane % kChunks * 8));
    }
  };
  load_step(0);

  Sum<kFormat> totals[kStrips][kTiles][4] = {};
  int stage = 0;
#pragma unroll 1
  for (int chain = 0; chain < min(kChains, step_count); ++chain) {
    Sum<kFormat> sums[kStrips][kTiles][4] = {};
#pragma unroll 1
    for (int step = chain; step < step_count; step += kChains, stage ^= 1) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        inputs[stage][get_load_token(i)][lane % kChunks ^ get_swap(get_load_token(i))] =
            next_inputs[i];
      }
      const WeightFragment<kFormat> weights[] = {next_weights[0], next_weights[kStrips - 1]};
      load_step(step + kChains < step_count ? step + kChains : min(chain + 1, step_count - 1));
      __syncthreads();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Chunk x[kTiles];
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          x[tile] = inputs[stage][tile * kTileTokens + lane / 4]
                          [(half * 4 ^ get_swap(lane / 4)) + lane % 4];
        }
#pragma unroll
        for (int i = 0; i < kStrips; ++i)
          multiply_half_step(weights[i], half, offset_scales[i], x, sums[i]);
      }
    }
#pragma unroll
    for (int n = 0; n < kStrips * kTiles * 4; ++n) {
      totals[n / 4 / kTiles][n / 4 % kTiles][n % 4] += sums[n / 4 / kTiles][n / 4 % kTiles][n % 4];
    }
  }

  if (warp_strip != first_strip) return;
#pragma unroll
  for (int n = 0; n < kStrips * kTiles * 2; ++n) {
    const int strip = n / 2 / kTiles, tile = n / 2 % kTiles, i = n % 2;
    const int token = first_token + tile * kTileTokens + lane % 4 * 2 + i;
    const int row = get_low_row(first_strip + strip, lane);
    if (token >= token_count) continue;
    apply_epilogue<1>(
        args.epilogue_args, token, row,
        {float(totals[strip][tile][i]) * get_row_scale<kFormat>(matrix, row)},
        {float(totals[strip][tile][i + 2]) * get_row_scale<kFormat>(matrix, row + 32)},
        get_token_scale<kFormat>(args.input, token));
  }
}

template <WeightFormat kFormat>
KERNEL(kBatchedThreads, 2)
multiply_batched(ARGUMENTS(MatmulArgs) args) {
  multiply_block<kFormat>(args, blockIdx.x * kBatchedTokens);
}

template <WeightFormat kFormat>
KERNEL(kBatchedThreads, 2)
multiply_experts_batched(ARGUMENTS(Grouped<MatmulArgs>) grouped) {
  constexpr int kChunkBlocks = kTiledBlockSize / kBatchedTokens;
  multiply_chunk(grouped, blockIdx.x / kChunkBlocks, [](const MatmulArgs& args) {
    const int first_token = blockIdx.x % kChunkBlocks * kBatchedTokens;
    if (first_token < args.epilogue_args.out.count) multiply_block<kFormat>(args, first_token);
  });
}

template <bool kExpand>
KERNEL(kMatmulThreads, 1)
multiply_lora(ARGUMENTS(LoraArgs) args) {
  if (blockIdx.x >= args.chunks->count) return synchronize_with_previous_kernel();
  const LoraChunk& chunk = args.chunks->items[blockIdx.x];
  const WeightMatrix matrix = kExpand ? chunk.lora_b : chunk.lora_a;
  if (!kExpand && int(blockIdx.y) * kStripRows >= matrix.rows)
    return synchronize_with_previous_kernel();
  multiply_strip<WeightFormat::kBf16, kMaxTokenTiles, kExpand>(
      matrix, args.input, {nullptr, nullptr, {}, Epilogue::kStore, args.out}, chunk.first,
      chunk.count);
}

KERNEL(kRowThreads, 1) run_epilogue(ARGUMENTS(EpilogueKernelArgs) args) {
  synchronize_with_previous_kernel();
  const int token = blockIdx.x, pair = blockIdx.y * kRowThreads + threadIdx.x;
  const int row = pair / 32 * kWeightTileRows + pair % 32;
  if (row >= args.rows) return;
  apply_epilogue<1>(args.epilogue_args, token, row, {args.accumulators[token][row]},
                    {args.accumulators[token][row + 32]}, 1);
}

template <WeightFormat kFormat>
Kernel<MatmulArgs> select_token_tiles(int tiles) {
  return tiles == 1   ? make_kernel(multiply_strips<kFormat, 1>)
         : tiles == 2 ? make_kernel(multiply_strips<kFormat, 2>)
                      : make_kernel(multiply_strips<kFormat, kMaxTokenTiles>);
}

// Returns select(format), passing the format's register layout as a compile-time constant.
template <class Select>
auto dispatch_format(WeightFormat format, Select select) {
  using enum WeightFormat;
  if (format == kQ4) return select(std::integral_constant<WeightFormat, kQ4>());
  if (format == kQ4Unrotated) return select(std::integral_constant<WeightFormat, kQ4Unrotated>());
  if (format == kFp4) return select(std::integral_constant<WeightFormat, kFp4>());
  if (format == kBf16) return select(std::integral_constant<WeightFormat, kBf16>());
  throw std::invalid_argument("there is no bf16 or 4-bit matmul for weight format " +
                              std::to_string(int(format)));
}

}  // namespace

Kernel<MatmulArgs> get_matmul_kernel(WeightFormat format, int tiles) {
  return dispatch_format(format,
                         [&](auto f) { return select_token_tiles<decltype(f)::value>(tiles); });
}

Kernel<MatmulArgs> get_batched_matmul_kernel(WeightFormat format) {
  return dispatch_format(format,
                         [](auto f) { return make_kernel(multiply_batched<decltype(f)::value>); });
}

Kernel<Grouped<MatmulArgs>> get_grouped_matmul_kernel(WeightFormat format, int max_chunk_rows) {
  return dispatch_format(format, [&](auto f) {
    constexpr WeightFormat kFormat = decltype(f)::value;
    return max_chunk_rows <= kTileTokens ? make_kernel(multiply_expert_strips<kFormat, 1>)
           : max_chunk_rows < kBatchedTokens
               ? make_kernel(multiply_expert_strips<kFormat, kMaxTokenTiles>)
               : make_kernel(multiply_experts_batched<kFormat>);
  });
}

Kernel<MatmulArgs> get_direct_matmul_kernel() {
  return make_kernel(multiply_strips<WeightFormat::kBf16, 1, true>);
}
Kernel<LoraArgs> get_lora_kernel(bool expand) {
  return expand ? make_kernel(multiply_lora<true>) : make_kernel(multiply_lora<false>);
}
Kernel<EpilogueKernelArgs> get_epilogue_kernel() { return make_kernel(run_epilogue); }

}  // namespace tiercel::cuda
