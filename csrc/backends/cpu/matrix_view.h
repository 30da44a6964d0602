#pragma once

#include <stdexcept>

#include "tensor/tensor_view.h"

namespace tiercel::cpu {

// A float32 TensorView, as the CPU kernels index it.
struct MatrixView {
  // Throws std::invalid_argument if the tensor has another dtype.
  explicit MatrixView(const TensorView& tensor)
      : data(static_cast<float*>(tensor.data)), row_count(tensor.row_count), stride(tensor.stride) {
    if (tensor.dtype != DType::kFloat32) {
      throw std::invalid_argument("the CPU backend requires float32 tensors, got a 16-bit dtype");
    }
  }

  float* operator[](int row) const { return data + row * stride; }

  float* data;
  int row_count;
  size_t stride;  // floats from the start of one row to the start of the next
};

}  // namespace tiercel::cpu
