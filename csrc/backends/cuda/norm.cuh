// Computes a row's mean and inverse standard deviation with one block.
#pragma once

#include "backends/cuda/block.cuh"

namespace tiercel::cuda {

struct RowStatistics {
  float mean = 0, inverse_stddev = 1;
};

DEVICE float get_inverse_stddev(float square_sum, int columns, const Norm& norm) {
  return rsqrtf(square_sum / float(columns) + norm.epsilon);
}

DEVICE RowStatistics compute_row_statistics(const float* row, int columns, const Norm& norm) {
  RowStatistics result;
  const auto sum_row = [&](auto term) {
    float sum = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < columns; i += blockDim.x) sum += term(row[i] - result.mean);
    return reduce_block(sum, SumOp());
  };
  if (norm.bias) result.mean = sum_row([](float x) { return x; }) / float(columns);
  const float square_sum = sum_row([](float x) { return x * x; });
  result.inverse_stddev = get_inverse_stddev(square_sum, columns, norm);
  return result;
}

}  // namespace tiercel::cuda
