// The state that the layers of a forward pass share.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "model/batch.h"
#include "model/config.h"

namespace tiercel {

// Owns the residual stream, and tracks the active rows and their LoRA adapters. Except for routed
// experts, a layer accesses the residual only through the project and add methods, so it does not
// depend on the residual's width or on how outputs are combined with it.
class ForwardContext {
 public:
  ForwardContext(Backend&, const ModelConfig&, int max_tokens);

  Backend& backend() const { return backend_; }
  TensorView residual() const { return slice_active_rows(residual_); }  // [rows, hidden_size]

  // Allocates [max_tokens, width] for values that later layers read. Like the residual, the tensor
  // always starts with the active rows.
  TensorView allocate_step_tensor(int width);

  // Makes every row of `batch` active. `batch` must outlive the forward pass.
  void begin_step(const Batch& batch);

  // Deactivates the rows that are not outputs, and moves the others to the front of the residual,
  // of the step tensors and of any `live_tensor`.
  void drop_non_output_rows(TensorView live_tensor = {});

  TensorView slice_active_rows(TensorView tensor) const { return tensor.slice_rows(0, row_count_); }

  // out = epilogue(matrix(norm(in))), with each active row's adapter. `norm` may be null.
  void apply_linear(TensorView in, const Norm* norm, const Linear& matrix, Epilogue,
                    TensorView out);

  // out = epilogue(matrix(norm(residual))). The norm is skipped if it has no weight.
  void project_residual(const Norm&, const Linear& matrix, Epilogue, TensorView out);

  // residual += output_norm(matrix(in)). The norm is skipped if it has no weight.
  void add_to_residual(TensorView in, const Linear& matrix, const Norm& output_norm);

  // residual += output_norm(output).
  void add_to_residual(TensorView output, const Norm& output_norm);

  // residual += values.
  void add_to_residual(TensorView values);

  // residual *= scalar.values[0].
  void scale_residual(const FloatVector& scalar);

 private:
  // Consecutive active rows that have the same adapter.
  struct AdapterRun {
    const LoraAdapter* adapter;
    int first, count;
  };

  void activate_rows(std::span<const int> rows);

  Backend& backend_;
  const TensorView residual_;
  const TensorView sublayer_output_;  // before its output norm; empty if no layer has one
  std::vector<TensorView> step_tensors_;
  const Batch* batch_ = nullptr;
  int row_count_ = 0;
  std::vector<AdapterRun> adapter_runs_;
};

// Tensors from Backend::allocate_operand(), one for each distinct width. Layers cannot share a
// slice of the widest: a GPU reads an operand as a dense matrix whose padding is zero.
class OperandBuffers {
 public:
  void reserve_width(Backend& backend, int max_tokens, int width) {
    if (!buffers_.contains(width)) buffers_[width] = backend.allocate_operand(max_tokens, width);
  }
  TensorView get_buffer(int width) const { return buffers_.at(width); }

 private:
  std::map<int, TensorView> buffers_;
};

}  // namespace tiercel
