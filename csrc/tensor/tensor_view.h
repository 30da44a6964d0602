// A view of activations. It does not own its memory, which may be on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tensor/alignment.h"

namespace tiercel {

enum class DType { kFloat32, kFloat16, kBFloat16 };

constexpr size_t get_element_size(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// [row_count, column_count], one token per row. An allocated row has memory for
// pad_width(column_count) elements.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int row_count = 0, column_count = 0;
  size_t stride = 0;  // elements from the start of one row to the start of the next

  TensorView slice_rows(int first, int count) const {
    return {get_address(first, 0), dtype, count, column_count, stride};
  }
  TensorView slice_columns(int first, int count) const {
    return {get_address(0, first), dtype, row_count, count, stride};
  }

 private:
  void* get_address(int row, int column) const {
    return static_cast<uint8_t*>(data) + (row * stride + column) * get_element_size(dtype);
  }
};

}  // namespace tiercel
