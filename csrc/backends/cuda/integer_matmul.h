// Selects the kernel and tiling of a q8 matmul. All choices give bit-identical results.
#pragma once

#include "backends/cuda/routing_kernels.h"
#include "backends/cuda/stream.h"

namespace tiercel::cuda {

class IntegerMatmul {
 public:
  explicit IntegerMatmul(Stream&);

  void multiply(const WeightMatrix&, QuantizedRows input, const EpilogueArgs&);

  // `example` has the shape of the experts.
  void multiply_grouped(const WeightMatrix& example, QuantizedRows input, const EpilogueArgs&,
                        const ExpertGroups&);

 private:
  int count_streaming_stages(const WeightMatrix&, int stage_bytes, int pass_count,
                             int max_ring_bytes) const;
  int count_tiled_stages(int stage_bytes) const;
  void launch_streaming(const WeightMatrix&, QuantizedRows input, const EpilogueArgs&);
  void launch_tiled(const WeightMatrix&, QuantizedRows input, const EpilogueArgs&);

  Stream& stream_;
  int* const arrival_counts_;
  ScratchBuffer partial_sums_;
};

}  // namespace tiercel::cuda
