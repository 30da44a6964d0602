// Predicts a sequence's next tokens from an earlier occurrence of its last tokens.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "speculation/acceptance_rate.h"

namespace tiercel {

// It compares its first prediction with every new token, so it learns its acceptance rates even
// while no draft is proposed.
class NgramIndex {
 public:
  // `tokens` must extend those of the previous call.
  void update(std::span<const int32_t> tokens);

  // Returns the probability that the first predicted token is accepted.
  float estimate_acceptance() const {
    return match_length_ ? rates_[get_rate_index(match_length_)].value() : 0;
  }

  // Returns up to `max_count` tokens, while the probability that all are accepted is at least
  // `min_acceptance`. The first `assumed_count` are assumed to be accepted.
  std::vector<int32_t> predict_tokens(std::span<const int32_t> tokens, float min_acceptance,
                                      int max_count, int assumed_count = 0) const;

 private:
  static size_t get_rate_index(int match_length);
  void index_tokens(std::span<const int32_t> tokens);
  void find_longest_match(std::span<const int32_t> tokens);
  void resume_broken_match(std::span<const int32_t> tokens);

  // A chained hash table from a pair of tokens to the positions that follow it, latest first.
  // Position 0 ends a chain.
  std::vector<int32_t> chain_heads_;  // by the pair's hash
  std::vector<int32_t> chain_links_;  // by position
  int indexed_count_ = 0;

  // The `match_length_` tokens before position `match_end_` equal the sequence's last tokens.
  int match_end_ = 0, match_length_ = 0;
  // The last long match broke where the tokens at these two positions differed.
  int break_source_ = 0, break_position_ = 0;

  // For match lengths of 2, 3, 4 to 5, 6 to 9, 10 to 17, and more.
  std::array<AcceptanceRate, 6> rates_{AcceptanceRate(0.2f),  AcceptanceRate(0.35f),
                                       AcceptanceRate(0.5f),  AcceptanceRate(0.75f),
                                       AcceptanceRate(0.88f), AcceptanceRate(0.95f)};
};

}  // namespace tiercel
