// The parameters and the result of sampling one row of logits.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "tensor/token.h"

namespace tiercel {

using TokenScore = std::pair<int32_t, float>;

// Orders by descending score, then by ascending token.
inline constexpr auto is_more_likely = [](const TokenScore& a, const TokenScore& b) {
  return a.second != b.second ? a.second > b.second : a.first < b.first;
};

// Applied in this order: penalties, logit_bias, temperature, top_k, top_p, min_p.
struct SamplingParams {
  float temperature = 1;  // 0 is greedy
  float top_p = 1;
  int top_k = 0;  // 0 keeps every token
  float min_p = 0;
  float presence_penalty = 0;    // on generated tokens
  float frequency_penalty = 0;   // on generated tokens
  float repetition_penalty = 1;  // on prompt and generated tokens
  std::vector<TokenScore> logit_bias;
  uint64_t seed = 0;
  uint32_t choice_index = 0;  // gives each choice of one request its own random stream
  int top_logprobs = -1;      // -1 for no logprobs, 0 for only the sampled token's

  bool is_greedy() const { return temperature < 1e-5f; }
  bool has_repetition_penalty() const { return repetition_penalty != 1; }
  bool has_count_penalty() const { return presence_penalty != 0 || frequency_penalty != 0; }

  // Throws std::invalid_argument naming the first value out of range.
  void validate(int vocab_size) const;
};

// Throws std::invalid_argument if a token is not in [0, vocab_size).
void validate_tokens(std::span<const int32_t> tokens, int vocab_size);

struct SampleTask {
  const SamplingParams* params;
  std::span<const int32_t> history;  // every earlier token; its size is the sampled position
  int prompt_length;
  int32_t target_token = kNoToken;  // If set, this token is scored and none is sampled.
  std::span<const uint32_t> token_bitmask = {};  // a set bit allows a token; empty allows all
};

// Logprobs are those of the raw logits, before any SamplingParams is applied.
struct Sample {
  int32_t token = kNoToken;  // kNoToken if the logits are not finite
  float logprob = 0;
  std::vector<TokenScore> top;  // most likely first
};

}  // namespace tiercel
