#include "backends/sampling.h"

#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <string>

namespace tiercel {
namespace {

void validate_parameter(const char* name, double value, bool is_valid, const char* requirement) {
  if (is_valid && std::isfinite(value)) return;
  char message[128];
  std::snprintf(message, sizeof message, "%s must be %s, got %g", name, requirement, value);
  throw std::invalid_argument(message);
}

}  // namespace

void validate_tokens(std::span<const int32_t> tokens, int vocab_size) {
  for (const int32_t token : tokens) {
    if (token < 0 || token >= vocab_size) {
      throw std::invalid_argument("token id " + std::to_string(token) +
                                  " is outside the vocabulary of " + std::to_string(vocab_size));
    }
  }
}

void SamplingParams::validate(int vocab_size) const {
  validate_parameter("temperature", temperature, temperature >= 0, "finite and at least 0");
  validate_parameter("top_p", top_p, top_p >= 0 && top_p <= 1, "between 0 and 1");
  validate_parameter("top_k", top_k, top_k >= 0, "at least 0");
  validate_parameter("min_p", min_p, min_p >= 0 && min_p <= 1, "between 0 and 1");
  validate_parameter("presence_penalty + frequency_penalty", presence_penalty + frequency_penalty,
                     true, "finite");
  validate_parameter("repetition_penalty", repetition_penalty, repetition_penalty > 0,
                     "finite and greater than 0");
  for (const auto& [token, bias] : logit_bias) {
    validate_tokens({&token, 1}, vocab_size);
    validate_parameter("logit_bias", bias, true, "finite");
  }
}

}  // namespace tiercel
