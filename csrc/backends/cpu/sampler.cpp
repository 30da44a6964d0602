#include "backends/cpu/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>
#include <utility>

#include "backends/cpu/gumbel_noise.h"

namespace tiercel {
namespace {

using cpu::kLogitBlockSize;
static_assert(kLogitBlockSize == kWidthAlignment, "a padded row of logits must be whole blocks");

// Most words of a bitmask are zero or have few zero bits.
void apply_token_bitmask(std::span<const uint32_t> bitmask, float* scores) {
  constexpr float kMaskedScore = -std::numeric_limits<float>::infinity();
  for (const uint32_t word : bitmask) {
    if (word == 0) {
      std::fill_n(scores, 32, kMaskedScore);
    } else {
      for (uint32_t masked_bits = ~word; masked_bits; masked_bits &= masked_bits - 1)
        scores[std::countr_zero(masked_bits)] = kMaskedScore;
    }
    scores += 32;
  }
}

}  // namespace

CpuSampler::CpuSampler(const cpu::Kernels& kernels, int vocab_size)
    : kernels_(kernels),
      vocab_size_(vocab_size),
      block_count_(ceil_div(vocab_size, kLogitBlockSize)),
      weights_(pad_width(vocab_size)),
      block_maxima_(block_count_),
      block_sums_(block_count_) {}

Sample CpuSampler::sample(float* logits, const SampleTask& task, cpu::ThreadPool* pool) {
  pool_ = pool;
  std::fill(logits + vocab_size_, logits + pad_width(vocab_size_),
            -std::numeric_limits<float>::infinity());
  const float max_score = compute_maxima(logits);
  // A NaN in the forward pass propagates to every logit, so checking one is sufficient.
  if (std::isnan(logits[0]) || !std::isfinite(max_score)) return {};

  Sample result;
  const int top_logprobs = task.params->top_logprobs;
  const float log_sum =
      top_logprobs < 0 ? 0 : float(std::log(compute_weights(logits, max_score, 1)));
  if (top_logprobs > 0) {
    select_top_k(logits, top_logprobs);
    std::ranges::sort(candidates_, is_more_likely);
    for (const auto& [token, logit] : candidates_) {
      result.top.emplace_back(token, logit - max_score - log_sum);
    }
  }
  result.token = task.target_token;
  if (task.target_token == kNoToken) {
    const float* scores = apply_logit_processors(logits, task);
    const float max_adjusted_score = scores == logits ? max_score : compute_maxima(scores);
    if (!std::isfinite(max_adjusted_score)) return {};
    result.token = sample_token(scores, max_adjusted_score, task);
  }
  if (top_logprobs >= 0) result.logprob = logits[result.token] - max_score - log_sum;
  return result;
}

// Calls body(first block, block count) for ranges that partition the blocks. A block's result does
// not depend on its range.
template <class Body>
void CpuSampler::for_each_block_range(Body body) {
  constexpr int kTaskBlocks = 32;
  if (!pool_) return body(0, block_count_);
  pool_->run("sample", ceil_div(block_count_, kTaskBlocks), [&](int task, int) {
    body(task * kTaskBlocks, std::min(kTaskBlocks, block_count_ - task * kTaskBlocks));
  });
}

// Fills block_maxima_, and returns the maximum score.
float CpuSampler::compute_maxima(const float* scores) {
  for_each_block_range([&](int first, int count) {
    kernels_.compute_block_maxima(scores + first * kLogitBlockSize, count, &block_maxima_[first]);
  });
  return std::ranges::max(block_maxima_);
}

// Fills weights_ and block_sums_ with the unnormalized softmax, in which the maximum score has
// weight 1. Returns the sum of the weights.
double CpuSampler::compute_weights(const float* scores, float max_score, float temperature) {
  for_each_block_range([&](int first, int count) {
    kernels_.compute_block_exp2(scores + first * kLogitBlockSize, count, max_score,
                                std::numbers::log2e_v<float> / temperature,
                                &weights_[first * kLogitBlockSize], &block_sums_[first]);
  });
  return std::accumulate(block_sums_.begin(), block_sums_.end(), 0.0);
}

// Sets candidates_ to the `count` highest scores, unordered. Requires block_maxima_.
void CpuSampler::select_top_k(const float* scores, int count) {
  // At least `count` scores are as high as the count-th highest block maximum.
  float threshold = std::numeric_limits<float>::lowest();
  if (count <= block_count_) {
    partitioned_maxima_ = block_maxima_;
    std::ranges::nth_element(partitioned_maxima_, partitioned_maxima_.begin() + count - 1,
                             std::greater{});
    threshold = std::max(threshold, partitioned_maxima_[count - 1]);
  }
  candidates_.clear();
  for (int block = 0; block < block_count_; ++block) {
    if (block_maxima_[block] < threshold) continue;
    for (int token = block * kLogitBlockSize; token < (block + 1) * kLogitBlockSize; ++token) {
      if (scores[token] >= threshold) candidates_.emplace_back(token, scores[token]);
    }
  }
  if (int(candidates_.size()) > count) {
    std::ranges::nth_element(candidates_, candidates_.begin() + count, is_more_likely);
    candidates_.resize(count);
  }
}

// Returns the total weight of the tokens that are more likely than `cutoff`.
double CpuSampler::sum_weights_above(const float* scores, TokenScore cutoff) const {
  double total = 0;
  for (int block = 0; block < block_count_; ++block) {
    if (block_maxima_[block] < cutoff.second) continue;
    for (int token = block * kLogitBlockSize; token < (block + 1) * kLogitBlockSize; ++token)
      total += weights_[token] * float(is_more_likely({token, scores[token]}, cutoff));
  }
  return total;
}

// Samples among the tokens that are more likely than `cutoff` and have at least `min_weight`.
int32_t CpuSampler::sample_above(const float* scores, TokenScore cutoff, float min_weight,
                                 uint64_t key) const {
  // Starting at the maximum gives a ratio that excludes most blocks.
  const int first_block = int(std::ranges::max_element(block_maxima_) - block_maxima_.begin());
  int32_t best_token = kNoToken;
  double best_ratio = std::numeric_limits<float>::max();
  const auto visit_block = [&](int block) {
    if (block_maxima_[block] < cutoff.second) return;
    const cpu::BlockNoise noise(key, block);
    if (noise.get_lower_bound() >= best_ratio * block_sums_[block]) return;
    const double minimum = noise.get_minimum();
    for (int index = 0; index < kLogitBlockSize; ++index) {
      const int token = block * kLogitBlockSize + index;
      const float weight = weights_[token];
      if (minimum >= best_ratio * weight || weight < min_weight ||
          !is_more_likely({token, scores[token]}, cutoff))
        continue;
      const double ratio = (minimum + noise.get_excess(index)) / weight;
      if (ratio < best_ratio) best_ratio = ratio, best_token = token;
    }
  };
  for (int block = first_block; block < block_count_; ++block) visit_block(block);
  for (int block = 0; block < first_block; ++block) visit_block(block);
  return best_token;
}

// Returns the logits after penalties, biases and the bitmask, or `logits` itself if none applies.
const float* CpuSampler::apply_logit_processors(const float* logits, const SampleTask& task) {
  const SamplingParams& params = *task.params;
  const bool has_repetition_penalty = params.has_repetition_penalty();
  const bool has_count_penalty = params.has_count_penalty();
  if (!has_repetition_penalty && !has_count_penalty && params.logit_bias.empty() &&
      task.token_bitmask.empty())
    return logits;

  processed_logits_.assign(logits, logits + pad_width(vocab_size_));
  if (has_repetition_penalty) {
    const float penalty = params.repetition_penalty;
    for (const int32_t token : task.history) {
      processed_logits_[token] =
          logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty;
    }
  }
  if (has_count_penalty) {
    token_counts_.resize(vocab_size_);
    const auto generated = task.history.subspan(task.prompt_length);
    for (const int32_t token : generated) ++token_counts_[token];
    for (const int32_t token : generated) {
      if (const int count = std::exchange(token_counts_[token], 0)) {
        processed_logits_[token] -=
            params.presence_penalty + params.frequency_penalty * float(count);
      }
    }
  }
  for (const auto& [token, bias] : params.logit_bias) processed_logits_[token] += bias;
  apply_token_bitmask(task.token_bitmask, processed_logits_.data());
  return processed_logits_.data();
}

// Requires block_maxima_.
int32_t CpuSampler::sample_token(const float* scores, float max_score, const SampleTask& task) {
  const SamplingParams& params = *task.params;
  if (params.is_greedy()) {
    const float* block =
        scores +
        (std::ranges::find(block_maxima_, max_score) - block_maxima_.begin()) * kLogitBlockSize;
    return int32_t(std::find(block, block + kLogitBlockSize, max_score) - scores);
  }

  double total = compute_weights(scores, max_score, params.temperature);
  TokenScore cutoff{0, -std::numeric_limits<float>::infinity()};
  if (params.top_k > 0 && params.top_k < vocab_size_) {
    select_top_k(scores, params.top_k);
    cutoff = std::ranges::max(candidates_, is_more_likely);
    ++cutoff.first;  // includes the last candidate
    if (params.top_p < 1) total = sum_weights_above(scores, cutoff);
  }
  // A token outside the nucleus shows that the nucleus lies above it. The noise is the same in
  // each iteration, so the result is the token that sampling from the nucleus alone would select.
  const uint64_t key = get_random_bits(params.seed, params.choice_index, task.history.size());
  for (;;) {
    const int32_t token = sample_above(scores, cutoff, params.min_p, key);
    if (params.top_p >= 1) return token;
    cutoff = {token, scores[token]};
    const double preceding_weight = sum_weights_above(scores, cutoff);
    // A NaN weight must end the loop too.
    if (!(preceding_weight > 0 && preceding_weight >= params.top_p * total)) return token;
  }
}

}  // namespace tiercel
