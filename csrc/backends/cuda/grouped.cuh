// Narrows a dense kernel's arguments to one chunk of a tensor of assignments, so that experts run
// on the same code as dense layers. The routing is a kernel's output, so a grouped kernel cannot
// prefetch its weights.
#pragma once

#include "backends/cuda/block.cuh"
#include "backends/cuda/routing_kernels.h"

namespace tiercel::cuda {

// Row `first` becomes line 0 of the swizzle.
DEVICE QuantizedRows slice_rows(const QuantizedRows& rows, int first, int count) {
  return {rows.values + first * kLineBytes, rows.scales + first, count, rows.step_lines};
}

DEVICE QuantizedRows slice_input(const QuantizedRows& rows, const ExpertChunk& chunk, int) {
  return slice_rows(rows, chunk.first, chunk.count);
}

DEVICE MatmulInput slice_input(const MatmulInput& input, const ExpertChunk& chunk, int width) {
  if (!input.prepared) return {nullptr, {}, nullptr, 0, slice_input(input.quantized, chunk, width)};
  return {input.prepared + size_t(chunk.first) * width, {}, nullptr, 0};
}

// Calls multiply(args) with the matmul arguments of one chunk, unless there is nothing to compute.
template <class Args, class Multiply>
DEVICE void multiply_chunk(const Grouped<Args>& grouped, int chunk_index, Multiply multiply) {
  synchronize_with_previous_kernel();
  const ExpertChunk chunk = grouped.groups.routing.chunks[chunk_index];
  const ExpertWeights& expert = grouped.groups.experts[chunk.expert];
  if (chunk.count == 0 || expert.matrix.format != grouped.groups.format) return;
  Args args = grouped.args;
  args.matrix.values = expert.matrix.values;
  args.matrix.scales = expert.matrix.scales;
  args.matrix.offset_scales = expert.matrix.scales + args.matrix.rows;
  args.input = slice_input(args.input, chunk, args.matrix.width);
  const MatrixView out = args.epilogue_args.out.slice(chunk.first, chunk.count);
  args.epilogue_args = {expert.bias, nullptr, {}, args.epilogue_args.epilogue, out};
  multiply(args);
}

// Calls prepare(args, input row, output row) for this block's assignment, unless it is padding.
template <class Prepare>
DEVICE void prepare_assignment(const Grouped<PrepareInputArgs>& grouped, Prepare prepare) {
  synchronize_with_previous_kernel();
  const int row = blockIdx.x;
  const AssignmentRow origin = grouped.groups.routing.rows[row];
  if (origin.chunk < 0) return;
  const ExpertChunk chunk = grouped.groups.routing.chunks[origin.chunk];
  const ExpertWeights& expert = grouped.groups.experts[chunk.expert];
  if (expert.matrix.format != grouped.groups.format) return;
  PrepareInputArgs args = grouped.args;
  args.rotation.prescale = expert.prescale;
  args.column_order = expert.column_order;
  if (args.out) {
    args.out += size_t(chunk.first) * pad_width(args.columns);
  } else {
    args.quantized = slice_input(args.quantized, chunk, 0);
  }
  prepare(args, grouped.groups.input_kind == RowKind::kToken ? origin.token : row,
          row - chunk.first);
}

}  // namespace tiercel::cuda
