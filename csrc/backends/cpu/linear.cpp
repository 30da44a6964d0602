#include "backends/cpu/linear.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "backends/cpu/matmul_plan.h"
#include "backends/cpu/quantized_lora.h"

namespace tiercel::cpu {
namespace {

constexpr int kMaxQuantizeTokens = 4;  // in one task

const QuantizedLora& get_lora(const LoraRows& rows) {
  return static_cast<const QuantizedLora&>(*rows.lora);
}

size_t get_input_row_bytes(const Kernels& kernels, WeightFormat format, int width) {
  switch (format) {
    case WeightFormat::kQ8:
    case WeightFormat::kQ4:
      return width + pad_width(int(kernels.get_input_extension_bytes(format, width)));
    case WeightFormat::kQ4Unrotated:
      return width + pad_width(width / kQ4GroupSize * sizeof(GroupScale));
    case WeightFormat::kFp4:
      return width + pad_width(width / kFp4GroupSize * sizeof(GroupScale));
    case WeightFormat::kBf16:
      return width * sizeof(float);
  }
  __builtin_trap();
}

// Returns the input of quantize_row(): `row` itself if possible, or else its normalized and padded
// copy in `x`.
float* prepare_row(const Processor& cpu, float* row, const Norm* norm, const Linear& layer,
                   float* x) {
  const bool is_padded = layer.columns == pad_width(layer.columns);
  if (!norm && is_padded && is_rotated(layer.format)) return row;
  load_row(cpu, row, layer.columns, norm, x);
  return x;
}

// Writes `x` [width] to `out` as an input row of `layer`. Only rotated formats set `scale`, and
// only unrotated q4 overwrites `x`. Uses `scratch` [2 * width].
void quantize_row(const Kernels& kernels, const Linear& layer, const Rotation& rotation, float* x,
                  float* scratch, int8_t* out, RowScale& scale) {
  switch (layer.format) {
    case WeightFormat::kQ8:
    case WeightFormat::kQ4:
      scale = kernels.quantize(rotation, x, scratch, out);
      kernels.extend_input(layer.format, rotation.width, out);
      break;
    case WeightFormat::kQ4Unrotated:
      if (layer.column_order) {
        for (int k = 0; k < layer.columns; ++k) scratch[k] = x[layer.column_order[k]];
        std::copy_n(scratch, layer.columns, x);
      }
      kernels.quantize_q4_input(x, rotation.width, out);
      break;
    case WeightFormat::kFp4:
      kernels.quantize_fp4_input(x, rotation.width, out);
      break;
    case WeightFormat::kBf16:
      kernels.convert_bf16_input(x, rotation.width, out);
      break;
  }
}

// `rows` is a layer's input, and `lora_input` is lora_a x for the rows that have an adapter. If the
// layer has a `common` vector, the scales of `lora_input` hold each row's dot product with it.
struct QuantizedInput {
  QuantizedRows rows, lora_input;
};

QuantizedInput quantize_input(Processor& cpu, MatrixView in, const Norm* norm, const Linear& layer,
                              std::span<const LoraRows> lora_rows) {
  const Kernels& kernels = cpu.kernels;
  const int width = pad_width(layer.columns);
  int max_rank = 0;
  for (const LoraRows& rows : lora_rows)
    max_rank = std::max(max_rank, get_lora(rows).get_padded_rank());
  const Rotation rotation = get_input_rotation(cpu, layer);
  const size_t row_bytes = get_input_row_bytes(cpu.kernels, layer.format, width);
  // An odd number of cache lines maps consecutive rows to different cache sets.
  static_assert(kWidthAlignment % kCacheLineBytes == 0);
  const size_t stride = (row_bytes + pad_width(max_rank)) | kCacheLineBytes;
  int8_t* values = cpu.reserve_quantized_values(in.row_count * stride);
  RowScale* scales = cpu.reserve_quantized_scales(2 * in.row_count);
  cpu.reserve_scratch(std::max(4 * width + max_rank, kMaxBlockTokens * kWeightTileRows));
  const int task_tokens = std::clamp(in.row_count / cpu.pool.size(), 1, kMaxQuantizeTokens);
  cpu.pool.run("quantize", ceil_div(in.row_count, task_tokens), [&](int task, int thread) {
    float *x = cpu.get_scratch(thread), *scratch = x + width;
    auto lora_range = lora_rows.begin();
    for (int row = task * task_tokens; row < std::min(in.row_count, (task + 1) * task_tokens);
         ++row) {
      while (lora_range != lora_rows.end() && lora_range->first + lora_range->count <= row)
        ++lora_range;
      const bool has_lora = lora_range != lora_rows.end() && lora_range->first <= row;
      int8_t *out = values + row * stride, *q8_row = out;
      float* source = prepare_row(cpu, in[row], norm, layer, x);
      if (layer.common)
        scales[in.row_count + row].scale =
            std::inner_product(source, source + width, layer.common, 0.0f);
      // lora_a multiplies a q8 input, whatever the format of the layer.
      if (has_lora && !is_rotated(layer.format)) {
        q8_row = reinterpret_cast<int8_t*>(x + 3 * width + max_rank);
        scales[row] = kernels.quantize(rotation, x, scratch, q8_row);
      }
      quantize_row(kernels, layer, rotation, source, scratch, out, scales[row]);
      if (has_lora) {
        scales[in.row_count + row] =
            get_lora(*lora_range).shrink(kernels, q8_row, scales[row], x, out + row_bytes);
      }
    }
  });
  return {{values, scales, stride, in.row_count},
          {values + row_bytes, scales + in.row_count, stride, in.row_count}};
}

QuantizedRows slice_rows(const QuantizedRows& x, int first, int end) {
  return {x.values + first * x.stride, x.scales + first, x.stride, end - first};
}

// Writes the LoRA term of one tile for rows [first, end) to `addend`, and returns `addend`. Returns
// null if none of those rows has an adapter.
const float* expand_lora(const Kernels& kernels, std::span<const LoraRows> lora_rows,
                         const QuantizedRows& lora_input, int tile_index, int first, int end,
                         float* addend) {
  int written_end = first;
  for (const LoraRows& rows : lora_rows) {
    const int range_first = std::max(first, rows.first);
    const int range_end = std::min(end, rows.first + rows.count);
    if (range_first >= range_end) continue;
    float* out = addend + (range_first - first) * kWeightTileRows;
    // Rows without an adapter get -0, because x + -0 has the bits of x for every x.
    std::fill(addend + (written_end - first) * kWeightTileRows, out, -0.0f);
    kernels.expand_lora(get_lora(rows).get_tile(tile_index),
                        slice_rows(lora_input, range_first, range_end), out);
    written_end = range_end;
  }
  if (written_end == first) return nullptr;
  std::fill(addend + (written_end - first) * kWeightTileRows,
            addend + (end - first) * kWeightTileRows, -0.0f);
  return addend;
}

// The rows of one group that a task quantizes, or multiplies by one tile.
struct RowBlock {
  const Linear* layer;
  int first, end;
};

std::vector<RowBlock> split_groups(std::span<const Linear> layers, std::span<const RowGroup> groups,
                                   int max_rows, int row_multiple) {
  std::vector<RowBlock> blocks;
  for (const auto [layer_index, first, end] : groups) {
    validate_weight_format(layers[layer_index].format);
    const int block_count = ceil_div(end - first, max_rows);
    const int block_rows = ceil_div(end - first, block_count * row_multiple) * row_multiple;
    for (int row = first; row < end; row += block_rows) {
      blocks.push_back({&layers[layer_index], row, std::min(row + block_rows, end)});
    }
  }
  return blocks;
}

// Returns quantize_blocks()'s result, for layers that all transform their input as `layer` does.
// Each row of `in` is quantized once, and then copied.
QuantizedRows quantize_shared_rows(Processor& cpu, MatrixView in, std::span<const int> input_rows,
                                   const Norm* norm, const Linear& layer) {
  const int row_count = int(input_rows.size()), width = pad_width(layer.columns);
  const size_t row_bytes = get_input_row_bytes(cpu.kernels, layer.format, width);
  const size_t stride = row_bytes | kCacheLineBytes;
  // For each input row, a linked list of the output rows that read it. -1 ends a list.
  std::vector<int> first_rows(in.row_count, -1), next_rows(row_count);
  for (int row = 0; row < row_count; ++row) {
    next_rows[row] = std::exchange(first_rows[input_rows[row]], row);
  }
  int8_t* values = cpu.reserve_quantized_values(row_count * stride);
  RowScale* scales = cpu.reserve_quantized_scales(row_count);
  cpu.reserve_scratch(3 * width);
  const Rotation rotation = get_input_rotation(cpu, layer);
  cpu.pool.run("quantize", in.row_count, [&](int input_row, int thread) {
    float* x = cpu.get_scratch(thread);
    const int first = first_rows[input_row];
    quantize_row(cpu.kernels, layer, rotation, prepare_row(cpu, in[input_row], norm, layer, x),
                 x + width, values + first * stride, scales[first]);
    for (int row = next_rows[first]; row >= 0; row = next_rows[row]) {
      std::memcpy(values + row * stride, values + first * stride, row_bytes);
      scales[row] = scales[first];
    }
  });
  return {values, scales, stride, row_count};
}

// Quantizes an input row once for each layer that reads it, with that layer's prescale and order.
QuantizedRows quantize_blocks(Processor& cpu, MatrixView in, std::span<const int> input_rows,
                              const Norm* norm, std::span<const RowBlock> blocks) {
  const int row_count = blocks.back().end, width = pad_width(blocks[0].layer->columns);
  size_t stride = 0;
  for (const RowBlock& block : blocks) {
    stride = std::max(
        stride, get_input_row_bytes(cpu.kernels, block.layer->format, width) | kCacheLineBytes);
  }
  int8_t* values = cpu.reserve_quantized_values(row_count * stride);
  RowScale* scales = cpu.reserve_quantized_scales(row_count);
  cpu.reserve_scratch(3 * width);
  const Rotation first_rotation = get_input_rotation(cpu, *blocks[0].layer);
  cpu.pool.run("quantize", int(blocks.size()), [&](int task, int thread) {
    const auto [layer, first, end] = blocks[task];
    Rotation rotation = first_rotation;
    rotation.prescale = get_input_prescale(*layer);
    float* x = cpu.get_scratch(thread);
    for (int row = first; row < end; ++row) {
      float* source =
          prepare_row(cpu, in[input_rows.empty() ? row : input_rows[row]], norm, *layer, x);
      quantize_row(cpu.kernels, *layer, rotation, source, x + width, values + row * stride,
                   scales[row]);
    }
  });
  return {values, scales, stride, row_count};
}

}  // namespace

void load_row(const Processor& cpu, float* row, int width, const Norm* norm, float* out) {
  std::fill(std::copy_n(row, width, out), out + pad_width(width), 0.0f);
  if (!norm) return;
  cpu.kernels.normalize(*norm, width, pad_width(width), out);
  if (norm->in_place) std::copy_n(out, width, row);
}

void linear(Processor& cpu, MatrixView in, const Norm* norm, const Linear& layer, Epilogue epilogue,
            MatrixView out, std::span<const LoraRows> lora_rows, const Linear* next_layer) {
  validate_weight_format(layer.format);
  if (in.row_count == 0) return;
  const QuantizedInput input = quantize_input(cpu, in, norm, layer, lora_rows);
  const QuantizedRows& x = input.rows;
  const MatmulPlan plan(cpu, layer, x.row_count);
  const MatmulPlan next_plan(cpu, next_layer ? *next_layer : layer, x.row_count);
  const int tile_columns = is_gated(epilogue) ? kWeightTileRows / 2 : kWeightTileRows;

  next_plan.set_idle_prefetch(cpu.pool);
  cpu.pool.run("matmul", plan.count_tasks(), [&](int task, int thread) {
    const auto [tile_index, first, end] = plan.get_task(task);
    const WeightTile tile = get_weight_tile(layer, tile_index);
    const QuantizedRows tokens = slice_rows(x, first, end);
    const float* addend = expand_lora(cpu.kernels, lora_rows, input.lora_input, tile_index, first,
                                      end, cpu.get_scratch(thread));
    for (int row = first; layer.common && row < end; ++row) {
      addend = cpu.get_scratch(thread);
      std::fill_n(cpu.get_scratch(thread) + (row - first) * kWeightTileRows, kWeightTileRows,
                  input.lora_input.scales[row].scale);
    }
    cpu.kernels.matmul(tile, tokens, addend, epilogue, out[first] + tile_index * tile_columns,
                       out.stride, plan.get_prefetch_range(task, thread, next_plan));
  });
}

void grouped_linear(Processor& cpu, MatrixView in, std::span<const int> input_rows,
                    const Norm* norm, std::span<const Linear> layers,
                    std::span<const RowGroup> groups, Epilogue epilogue, MatrixView out) {
  const std::vector<RowBlock> blocks =
      split_groups(layers, groups, kMaxBlockTokens, cpu.kernels.matmul_row_multiple);
  if (blocks.empty()) return;
  const bool is_input_shared =
      !input_rows.empty() &&
      std::ranges::none_of(blocks, [](const RowBlock& block) { return block.layer->column_order; });
  const QuantizedRows x =
      is_input_shared ? quantize_shared_rows(cpu, in, input_rows, norm, *blocks[0].layer)
                      : quantize_blocks(cpu, in, input_rows, norm,
                                        split_groups(layers, groups, kMaxQuantizeTokens, 1));
  const int tile_count = ceil_div(layers[0].rows, kWeightTileRows);
  const int tile_columns = is_gated(epilogue) ? kWeightTileRows / 2 : kWeightTileRows;
  const int task_count = tile_count * int(blocks.size());
  const auto get_tile = [&](int task) {
    return get_weight_tile(*blocks[task / tile_count].layer, task % tile_count);
  };

  // A thread runs consecutive tasks, so it reads each matrix sequentially.
  cpu.pool.run("grouped matmul", task_count, [&](int task, int) {
    const auto [layer, first, end] = blocks[task / tile_count];
    const WeightTile tile = get_tile(task);
    const bool is_streaming = end - first <= cpu.kernels.get_max_streaming_rows(layer->format);
    const float* prefetched_tile =
        is_streaming ? tile.scales : get_tile(std::min(task + 1, task_count - 1)).scales;
    cpu.kernels.matmul(tile, slice_rows(x, first, end), nullptr, epilogue,
                       out[first] + task % tile_count * tile_columns, out.stride,
                       {reinterpret_cast<const uint8_t*>(prefetched_tile) +
                            (is_streaming ? cpu.kernels.streaming_prefetch_bytes : 0),
                        get_tile_bytes(layer->format, layer->columns)});
  });
}

}  // namespace tiercel::cpu
