// Runs a backend operation on NumPy arrays, a block of rows at a time.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "bindings.h"

namespace tiercel::python {

inline constexpr int kTransferBlockRows = 256;

// A backend's tensor of kTransferBlockRows rows, and the array that it is copied from or to.
struct RowTransfer {
  TensorView tensor;
  float* array_data;
  size_t row_width;

  RowTransfer(TensorView block, const Array<float>& array)
      : tensor(block),
        array_data(const_cast<float*>(array.data())),
        row_width(array.size() / std::max<py::ssize_t>(1, array.shape(0))) {}

  std::span<float> get_array_row(int row) const {
    return {array_data + row * row_width, row_width};
  }
};

// For each block of rows, copies `inputs` to the backend, calls operation(first, count), and copies
// `outputs` back.
inline void run_in_row_blocks(Backend& backend, py::ssize_t row_count,
                              const std::vector<RowTransfer>& inputs,
                              const std::vector<RowTransfer>& outputs,
                              const std::function<void(int, int)>& operation) {
  const GilReleasingLock lock(backend);
  for (int first = 0; first < row_count; first += kTransferBlockRows) {
    const int count = int(std::min<py::ssize_t>(kTransferBlockRows, row_count - first));
    for (const RowTransfer& in : inputs) {
      for (int row = 0; row < count; ++row) {
        backend.write_row(in.tensor, row, in.get_array_row(first + row));
      }
    }
    operation(first, count);
    for (const RowTransfer& out : outputs) {
      for (int row = 0; row < count; ++row) {
        backend.read_row(out.tensor, row, out.get_array_row(first + row));
      }
    }
    backend.synchronize();
  }
}

}  // namespace tiercel::python
