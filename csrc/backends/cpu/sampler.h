// Sampling on the CPU, in time linear in the vocabulary size.
#pragma once

#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/thread_pool.h"
#include "backends/sampling.h"

namespace tiercel {

// Holds scratch for one row at a time, so each thread needs its own.
class alignas(cpu::kFalseSharingBytes) CpuSampler {
 public:
  CpuSampler(const cpu::Kernels&, int vocab_size);

  // `logits` is [pad_width(vocab_size)]. The padding is overwritten. If `pool` is not null, its
  // threads share the passes over the vocabulary, and the caller must not be one of its tasks.
  Sample sample(float* logits, const SampleTask&, cpu::ThreadPool* pool);

 private:
  template <class Body>
  void for_each_block_range(Body);
  float compute_maxima(const float* scores);
  double compute_weights(const float* scores, float max_score, float temperature);
  void select_top_k(const float* scores, int count);
  double sum_weights_above(const float* scores, TokenScore cutoff) const;
  int32_t sample_above(const float* scores, TokenScore cutoff, float min_weight,
                       uint64_t key) const;
  const float* apply_logit_processors(const float* logits, const SampleTask&);
  int32_t sample_token(const float* scores, float max_score, const SampleTask&);

  const cpu::Kernels& kernels_;
  const int vocab_size_, block_count_;
  cpu::ThreadPool* pool_ = nullptr;                // of the current call
  std::vector<float> processed_logits_, weights_;  // by token
  std::vector<int32_t> token_counts_;              // by token; all zero between calls
  std::vector<float> block_maxima_, block_sums_;   // by block of kLogitBlockSize tokens
  std::vector<float> partitioned_maxima_;          // scratch for select_top_k()
  std::vector<TokenScore> candidates_;
};

}  // namespace tiercel
