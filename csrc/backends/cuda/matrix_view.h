// The form in which a kernel's arguments hold a TensorView.
#pragma once

#include "tensor/tensor_view.h"

namespace tiercel::cuda {

// `stride` counts floats, also if `type` is bf16.
struct MatrixView {
  float* data = nullptr;
  size_t stride = 0;
  int count = 0;
  DType type = DType::kFloat32;

  constexpr float* operator[](int row) const { return data + row * stride; }
  constexpr bool is_bf16() const { return type == DType::kBFloat16; }
  constexpr MatrixView slice(int first, int rows) const {
    return {(*this)[first], stride, rows, type};
  }
  MatrixView from_column(int column) const { return {data + column, stride, count}; }
};

inline MatrixView to_matrix_view(const TensorView& tensor) {
  return {static_cast<float*>(tensor.data),
          tensor.stride * get_element_size(tensor.dtype) / sizeof(float), tensor.row_count,
          tensor.dtype};
}

}  // namespace tiercel::cuda
