// Linear layers on the GPU: uploads their weights and selects the matmul kernels.
#pragma once

#include <optional>

#include "backends/cuda/cublas.h"
#include "backends/cuda/integer_matmul.h"

namespace tiercel::cuda {

// Returns the device matrix of an uploaded layer. `packed` points to its prescale vector.
WeightMatrix get_weight_matrix(const Linear&);

class LinearLayers {
 public:
  // If `cublas_path` is empty, a bf16 model's large matmuls use the built-in kernels.
  LinearLayers(Stream& stream, std::string cublas_path)
      : stream_(stream), cublas_path_(std::move(cublas_path)), integer_matmul_(stream) {}

  void upload_weights(Linear&);
  std::unique_ptr<PackedLora> pack_lora(const Linear& base, const LoraWeights&);

  // Returns the input rotation of an uploaded layer, which is empty for an unrotated format.
  Rotation get_rotation(const Linear&) const;

  // Also computes the padding rows of the batch size bucket, whose contents are arbitrary.
  void multiply(TensorView input, const Norm*, const Linear&, Epilogue, TensorView output,
                std::span<const LoraRows>);

  // `example` has the shape and the format of the experts in `groups`.
  void multiply_grouped(MatrixView in, const Norm&, const Linear& example,
                        const ExpertGroups& groups, const EpilogueArgs&);

 private:
  QuantizedRows reserve_quantized_rows(int row_count, int width);
  void upload_twiddles(int width);
  QuantizedRows quantize_input(MatrixView in, const Norm&, const Linear&, float* shifts);
  MatmulInput prepare_input(MatrixView in, const Norm&, const Linear&, float* shifts);
  MatrixView compute_lora(MatrixView in, Norm, const Linear&, std::span<const LoraRows>);
  void multiply_cublas(const WeightMatrix&, const uint16_t* x, EpilogueArgs);

  Stream& stream_;
  const std::string cublas_path_;
  IntegerMatmul integer_matmul_;
  DeviceArena weight_memory_;
  // Set if any layer is quantized. The model's bf16 layers then avoid the faster kernels whose
  // summation order depends on the batch size.
  bool is_invariant_ = false;
  std::map<int, const float*> twiddles_;              // by width
  std::optional<Cublas> cublas_;                      // created on first use
  std::map<const uint8_t*, Linear> uploaded_layers_;  // by host address; tied embeddings share one
  ScratchBuffer prepared_, token_scales_, shifts_, shrink_output_, accumulators_, upload_staging_;
};

}  // namespace tiercel::cuda
