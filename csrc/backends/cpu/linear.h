// Multithreaded matmul with a packed linear layer.
#pragma once

#include <span>

#include "backends/cpu/matrix_view.h"
#include "backends/cpu/packing.h"

namespace tiercel::cpu {

// Writes norm(row) to `out` [pad_width(width)], padded with zeros. `norm` may be null.
void load_row(const Processor&, float* row, int width, const Norm* norm, float* out);

// out = epilogue(layer(norm(in))). `norm` may be null, and `lora_rows` is sorted by row.
// `next_layer` is expected to run next, and may be null. Its weights are only prefetched.
void linear(Processor&, MatrixView in, const Norm* norm, const Linear& layer, Epilogue,
            MatrixView out, std::span<const LoraRows> lora_rows = {},
            const Linear* next_layer = nullptr);

// Rows [first, end) of a grouped matmul's output use the layer at `layer_index`.
struct RowGroup {
  int layer_index, first, end;
};

// out[row] = epilogue(the group's layer(norm(in[input_rows[row]]))), with the bits of linear(). If
// `input_rows` is empty, the input row is in[row]. The layers have one shape, `groups` partitions
// the rows of `out` in order, and `norm` may be null but not in_place. With `input_rows`, the
// layers also have one format and one input prescale, and every row of `in` is used.
void grouped_linear(Processor&, MatrixView in, std::span<const int> input_rows, const Norm* norm,
                    std::span<const Linear> layers, std::span<const RowGroup> groups, Epilogue,
                    MatrixView out);

}  // namespace tiercel::cpu
