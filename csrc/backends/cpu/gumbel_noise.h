// The noise for sampling with the Gumbel-max trick, in its exponential form: each token has an
// independent Exp(1) variate, and the token with the lowest variate / weight is selected.
//
// A token's variate does not depend on any weight. Two similar distributions therefore usually
// select the same token, which makes a draft model's tokens likely to be accepted.
#pragma once

#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/random.h"

namespace tiercel::cpu {

// The variates of one block of N = kLogitBlockSize tokens. Their minimum is drawn first, as
// Exp(1) / N at a uniform index, so a sampler can skip most blocks after one hash. The exponential
// distribution is memoryless, so each other variate is that minimum plus Exp(1).
class BlockNoise {
 public:
  BlockNoise(uint64_t key, int block) : bits_(hash_index(key, block)) {}

  double get_lower_bound() const { return to_uniform(bits_) / kLogitBlockSize; }
  double get_minimum() const { return to_exponential(bits_) / kLogitBlockSize; }

  // Returns the amount by which the variate at `index` of the block exceeds get_minimum().
  double get_excess(int index) const {
    return index == int(bits_ % kLogitBlockSize) ? 0 : to_exponential(hash_index(bits_, index));
  }

 private:
  static uint64_t hash_index(uint64_t key, int index) {
    return splitmix64(key + index * kSplitMixIncrement);
  }
  static double to_uniform(uint64_t bits) { return double(bits >> 11) * 0x1p-53; }
  static double to_exponential(uint64_t bits) { return -std::log(1 - to_uniform(bits)); }

  const uint64_t bits_;
};

}  // namespace tiercel::cpu
