#include "backends/cuda/linear.h"

#include <utility>

#include "tensor/weight_format.h"

namespace tiercel::cuda {
namespace {

constexpr int kMaxSmallTokens = 16;  // A bf16 model uses cuBLASLt for larger batches.

constexpr size_t kUploadChunkBytes = 64 << 20;  // limits the staging buffer
constexpr int kLoraChunkTokens = kMaxTokenTiles * kTileTokens;

struct DeviceLora final : PackedLora {
  DeviceBuffer memory;
  WeightMatrix lora_a, lora_b;
};

// Every layer is sized here before a kernel reads it, so this rejects formats without kernels.
size_t get_value_bytes(WeightFormat format, int rows, int width) {
  switch (format) {
    case WeightFormat::kQ8:
      return size_t(rows) * count_depth_steps(width) * kLineBytes;
    case WeightFormat::kQ4:
    case WeightFormat::kQ4Unrotated:
    case WeightFormat::kFp4:
    case WeightFormat::kBf16:
      return size_t(rows / kStripRows) * (width / kStepColumns) * get_strip_step_bytes(format);
  }
  throw std::invalid_argument("the GPU does not support weight format " +
                              std::to_string(int(format)));
}

// Returns whether the matmul of an unrotated layer can read `in` as it is.
bool is_prepared(const MatrixView& in, const Linear& layer) {
  return in.is_bf16() && !layer.column_order;
}

int count_tiles_per_chunk(size_t tile_bytes) {
  return int(std::max<size_t>(1, kUploadChunkBytes / tile_bytes));
}

}  // namespace

WeightMatrix get_weight_matrix(const Linear& layer) {
  const int rows = pad_width(layer.rows), width = pad_width(layer.columns);
  float* scales = reinterpret_cast<float*>(const_cast<uint8_t*>(layer.packed)) + width;
  return {reinterpret_cast<uint8_t*>(scales + 2 * rows),
          scales,
          scales + rows,
          rows,
          width,
          layer.format};
}

void LinearLayers::upload_weights(Linear& layer) {
  const auto [iterator, first_use] = uploaded_layers_.try_emplace(layer.packed, layer);
  if (first_use) {
    Linear& uploaded = iterator->second;
    const int rows = pad_width(layer.rows), width = pad_width(layer.columns);
    uint8_t* block = weight_memory_.allocate(
        (width + 2 * rows) * sizeof(float) + get_value_bytes(layer.format, rows, width),
        stream_.handle());
    uploaded.packed = block;
    if (is_rotated(layer.format)) upload_twiddles(width);
    is_invariant_ |= layer.format != WeightFormat::kBf16;
    uploaded.bias = stream_.copy_to_device(layer.bias, rows);
    uploaded.column_order = stream_.copy_to_device(layer.column_order, layer.columns);
    uploaded.common = stream_.copy_to_device(layer.common, width);
    stream_.upload(block, layer.packed, width * sizeof(float));
    const size_t size = get_tile_bytes(layer.format, layer.columns);
    for (int first = 0, max_tiles = count_tiles_per_chunk(size); first < rows / kWeightTileRows;
         first += max_tiles) {
      const int tiles = std::min(max_tiles, rows / kWeightTileRows - first);
      auto* staging = upload_staging_.reserve<uint8_t>(tiles * size, stream_.handle());
      stream_.upload(staging,
                     layer.packed + get_packed_offset(layer.format, first * kWeightTileRows, width),
                     tiles * size);
      stream_.launch(get_repack_kernel(), {width / kStepColumns, tiles}, 4 * kWarpSize,
                     {staging, size, first, get_weight_matrix(uploaded)});
    }
    // The repack must complete now: with PDL, a matmul reads its weights before the preceding
    // kernel has completed.
    stream_.submit();
    stream_.wait();
  }
  layer = iterator->second;
}

std::unique_ptr<PackedLora> LinearLayers::pack_lora(const Linear& base,
                                                    const LoraWeights& lora_weights) {
  const int rows = pad_width(base.rows), width = pad_width(base.columns),
            rank = pad_width(lora_weights.rank);
  const size_t lora_a_size = size_t(rank) * width;
  std::vector<uint16_t> values(lora_a_size + size_t(rows) * rank);
  const auto round_rows = [](const float* from, int count, int columns, uint16_t* to,
                             size_t stride) {
    for (int row = 0; row < count; ++row, from += columns, to += stride) {
      std::transform(from, from + columns, to, to_bfloat16);
    }
  };
  round_rows(lora_weights.lora_a, lora_weights.rank, base.columns, values.data(), width);
  round_rows(lora_weights.lora_b, base.rows, lora_weights.rank, values.data() + lora_a_size, rank);

  auto packed = std::make_unique<DeviceLora>();
  packed->memory = allocate_device_buffer(2 * values.size(), stream_.handle());
  stream_.upload(packed->memory.get(), values.data(), 2 * values.size());
  packed->lora_a = {packed->memory.get(), nullptr, nullptr, rank, width, WeightFormat::kBf16};
  packed->lora_b = {
      packed->memory.get() + 2 * lora_a_size, nullptr, nullptr, rows, rank, WeightFormat::kBf16};
  return packed;
}

void LinearLayers::upload_twiddles(int width) {
  if (twiddles_.contains(width)) return;
  const int slice_count = count_rotation_slices(width);
  std::vector<float> values;
  for (int phase = 0; phase < slice_count; ++phase) {
    values.push_back(compute_hartley_twiddle(width, phase).cosine);
    values.push_back(compute_hartley_twiddle(width, slice_count - phase).negated_sine);
  }
  twiddles_[width] = stream_.copy_to_device(values.data(), values.size());
}

Rotation LinearLayers::get_rotation(const Linear& layer) const {
  if (!is_rotated(layer.format)) return {};
  return {reinterpret_cast<const float*>(layer.packed), twiddles_.at(pad_width(layer.columns))};
}

QuantizedRows LinearLayers::reserve_quantized_rows(int row_count, int width) {
  const size_t size = size_t(row_count) * count_depth_steps(width) * kLineBytes;
  return {prepared_.reserve<uint8_t>(size, stream_.handle()),
          token_scales_.reserve<float>(row_count, stream_.handle()), row_count, row_count};
}

QuantizedRows LinearLayers::quantize_input(MatrixView in, const Norm& norm, const Linear& layer,
                                           float* shifts) {
  const int width = pad_width(layer.columns), thread_count = count_rotation_threads(width);
  const PrepareInputArgs args{
      in,           layer.columns, norm,    get_rotation(layer),
      layer.common, shifts,        nullptr, reserve_quantized_rows(in.count, width)};
  if (const FixedWidthRotation fixed = find_fixed_width_rotation(args); fixed.kernel.function) {
    const int block_count = std::min(in.count, fixed.resident_block_count * stream_.get_sm_count());
    stream_.launch(fixed.kernel, {block_count}, thread_count, args, fixed.shared_bytes);
  } else {
    stream_.launch(get_rotate_kernel(args), {in.count}, thread_count, args,
                   get_rotation_shared_bytes(width));
  }
  return args.quantized;
}

MatmulInput LinearLayers::prepare_input(MatrixView in, const Norm& norm, const Linear& layer,
                                        float* shifts) {
  if (is_rotated(layer.format))
    return {nullptr, {}, nullptr, 0, quantize_input(in, norm, layer, shifts)};
  if (is_prepared(in, layer)) return {reinterpret_cast<const uint16_t*>(in.data), {}, nullptr, 0};
  auto* out =
      prepared_.reserve<uint16_t>(size_t(in.count) * pad_width(layer.columns), stream_.handle());
  stream_.launch(get_convert_kernel(), {in.count}, kRowThreads,
                 {in, layer.columns, norm, {}, layer.common, shifts, out, {}, layer.column_order});
  return {out, {}, nullptr, 0};
}

// Returns the LoRA output to add to each token's matmul result.
MatrixView LinearLayers::compute_lora(MatrixView in, Norm norm, const Linear& layer,
                                      std::span<const LoraRows> lora_rows) {
  std::vector<LoraChunk> chunks;
  int row = 0, rank = 0;
  const auto add_chunks = [&](const WeightMatrix& lora_a, const WeightMatrix& lora_b, int end) {
    for (; row < end; row += chunks.back().count) {
      chunks.push_back({lora_a, lora_b, row, std::min(kLoraChunkTokens, end - row)});
    }
  };
  for (const auto& [lora, first, count] : lora_rows) {
    const auto& packed = static_cast<const DeviceLora&>(*lora);
    add_chunks({}, {}, first);
    add_chunks(packed.lora_a, packed.lora_b, first + count);
    rank = std::max(rank, packed.lora_a.rows);
  }
  add_chunks({}, {}, in.count);

  norm.in_place = false;  // The base layer's matmul follows and applies the in-place norm.
  const Linear lora_a{.columns = layer.columns, .format = WeightFormat::kBf16};
  const auto* list = stream_.stage<LoraChunk>(chunks);
  const int blocks = get_bucket_size(int(chunks.size())), rows = pad_width(layer.rows);
  const MatrixView shrink_output = stream_.reserve_rows(shrink_output_, in.count, rank);
  const MatrixView addend = stream_.reserve_rows(accumulators_, in.count, rows);
  stream_.launch(get_lora_kernel(false), {blocks, rank / kStripRows}, kMatmulThreads,
                 {list, prepare_input(in, norm, lora_a, nullptr), shrink_output});
  stream_.launch(get_lora_kernel(true), {blocks, rows / kStripRows}, kMatmulThreads,
                 {list, {nullptr, shrink_output, nullptr, 0}, addend});
  return addend;
}

void LinearLayers::multiply_cublas(const WeightMatrix& matrix, const uint16_t* x,
                                   EpilogueArgs epilogue_args) {
  if (!cublas_) cublas_.emplace(cublas_path_, stream_);
  // cuBLASLt accumulates into the LoRA output if there is one. Otherwise it writes directly to the
  // output, unless an activation follows.
  const bool has_lora = epilogue_args.addend.data,
             is_linear = epilogue_args.epilogue <= Epilogue::kAccumulate;
  const MatrixView accumulators =
      has_lora    ? std::exchange(epilogue_args.addend, {})
      : is_linear ? epilogue_args.out
                  : stream_.reserve_rows(accumulators_, epilogue_args.out.count, matrix.rows);
  const bool accumulate = has_lora || epilogue_args.epilogue == Epilogue::kAccumulate;
  cublas_->multiply(reinterpret_cast<const uint16_t*>(matrix.values), matrix.rows, matrix.width, x,
                    accumulate, accumulators);
  if (is_linear && !has_lora) {
    if (!epilogue_args.bias && !epilogue_args.shifts) return;
    epilogue_args.epilogue = Epilogue::kStore;
  }
  stream_.launch(get_epilogue_kernel(),
                 {accumulators.count, ceil_div(matrix.rows, 2 * kRowThreads)}, kRowThreads,
                 {accumulators, matrix.rows, epilogue_args});
}

void LinearLayers::multiply(TensorView input, const Norm* optional_norm, const Linear& layer,
                            Epilogue epilogue, TensorView output,
                            std::span<const LoraRows> lora_rows) {
  if (input.row_count == 0) return;
  const MatrixView in = pad_to_bucket(input),
                   out = pad_to_bucket(output.slice_rows(0, input.row_count));
  const int tokens = in.count;
  const Norm norm = optional_norm ? *optional_norm : Norm{};
  const WeightMatrix matrix = get_weight_matrix(layer);
  float* shifts = layer.common ? shifts_.reserve<float>(tokens, stream_.handle()) : nullptr;
  const EpilogueArgs epilogue_args{
      layer.bias, shifts,
      lora_rows.empty() ? MatrixView{} : compute_lora(in, norm, layer, lora_rows), epilogue, out};
  if (layer.format == WeightFormat::kQ8)
    return integer_matmul_.multiply(matrix, quantize_input(in, norm, layer, shifts), epilogue_args);
  const int strip_count = matrix.rows / kStripRows;

  // Small batches are bound by launch latency, so the matmul normalizes and converts its own input.
  if (!is_invariant_ && tokens <= kTileTokens && layer.columns == matrix.width && !shifts &&
      !norm.bias && !norm.in_place && !in.is_bf16()) {
    return stream_.launch(get_direct_matmul_kernel(), {1, strip_count}, kMatmulThreads,
                          {matrix, {nullptr, in, norm.weight, norm.epsilon}, epilogue_args});
  }
  const MatmulInput x = prepare_input(in, norm, layer, shifts);
  if (!is_invariant_ && !cublas_path_.empty() && tokens > kMaxSmallTokens) {
    return multiply_cublas(matrix, x.prepared, epilogue_args);
  }
  const Grid grid{ceil_div(tokens, kBatchedTokens),
                  ceil_div(matrix.rows, get_batched_rows(layer.format))};
  if (tokens > kMaxTokenTiles * kTileTokens && 3 * grid.x * grid.y >= stream_.get_sm_count()) {
    return stream_.launch(get_batched_matmul_kernel(layer.format), grid, kBatchedThreads,
                          {matrix, x, epilogue_args});
  }
  const int tiles = tokens > 2 * kTileTokens ? kMaxTokenTiles : ceil_div(tokens, kTileTokens);
  stream_.launch(get_matmul_kernel(layer.format, tiles),
                 {ceil_div(tokens, tiles * kTileTokens), strip_count}, kMatmulThreads,
                 {matrix, x, epilogue_args});
}

void LinearLayers::multiply_grouped(MatrixView in, const Norm& norm, const Linear& example,
                                    const ExpertGroups& groups, const EpilogueArgs& epilogue_args) {
  const WeightMatrix matrix = get_weight_matrix(example);
  const Routing& routing = groups.routing;
  PrepareInputArgs input{in,      example.columns, norm,    get_rotation(example),
                         nullptr, nullptr,         nullptr, {}};

  if (is_rotated(matrix.format)) {
    input.quantized = reserve_quantized_rows(routing.row_capacity, matrix.width);
    const bool reads_tokens = groups.input_kind == RowKind::kToken;
    stream_.launch(
        reads_tokens ? get_routed_token_rotate_kernel(input) : get_grouped_rotate_kernel(input),
        {routing.row_capacity / (reads_tokens ? routing.experts_per_token : 1)},
        count_rotation_threads(matrix.width), {input, groups},
        get_rotation_shared_bytes(matrix.width));
  } else if (is_prepared(in, example)) {
    input.out = reinterpret_cast<uint16_t*>(in.data);
  } else {
    input.out =
        prepared_.reserve<uint16_t>(size_t(routing.row_capacity) * matrix.width, stream_.handle());
    stream_.launch(get_grouped_convert_kernel(), {routing.row_capacity}, kRowThreads,
                   {input, groups});
  }
  if (matrix.format == WeightFormat::kQ8)
    return integer_matmul_.multiply_grouped(matrix, input.quantized, epilogue_args, groups);

  const bool is_batched = routing.max_chunk_rows >= kBatchedTokens;
  const Grid grid{routing.chunk_capacity * ceil_div(routing.max_chunk_rows, kBatchedTokens),
                  ceil_div(matrix.rows, is_batched ? get_batched_rows(matrix.format) : kStripRows)};
  stream_.launch(get_grouped_matmul_kernel(matrix.format, routing.max_chunk_rows), grid,
                 is_batched ? kBatchedThreads : kMatmulThreads,
                 {{matrix, {input.out, {}, nullptr, 0, input.quantized}, epilogue_args}, groups});
}

}  // namespace tiercel::cuda
