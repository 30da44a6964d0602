// Uploads SampleTasks to the sampling kernel and downloads the Samples.
#pragma once

#include "backends/cuda/stream.h"
#include "backends/sampling.h"

namespace tiercel {

class CudaSampler {
 public:
  explicit CudaSampler(cuda::Stream&);

  // `out` is filled when the stream's step is awaited.
  void sample(TensorView logits, std::span<const SampleTask>, std::span<Sample> out);

  // Appends `tokens` to `to`, remapping each pending token to its index in get_sampled_tokens().
  void append_tokens(std::span<const int32_t> tokens, std::vector<int32_t>& to) const;
  const int32_t* get_sampled_tokens() const { return sampled_tokens_; }

 private:
  cuda::Stream& stream_;
  // [2][kMaxSampleRows]. Double-buffered, because a call may read the previous call's tokens.
  int32_t* const sampled_tokens_;
  int last_buffer_ = 0;
  cuda::ScratchBuffer processed_logits_, logprobs_;
};

}  // namespace tiercel
