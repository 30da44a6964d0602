#include "speculation/ngram_index.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backends/random.h"

namespace tiercel {
namespace {

constexpr int kMaxMatchLength = 32;  // A longer match is no more reliable.
constexpr int kMaxMatchCandidates = 32;

// A match of kMinResumableLength that breaks may resume within kMaxEditLength tokens. The resumed
// match is then rated as one of kMinResumableLength.
constexpr int kMinResumableLength = 10, kMaxEditLength = 8;

size_t hash_preceding_pair(std::span<const int32_t> tokens, int position) {
  return splitmix64(uint64_t(tokens[position - 2]) << 32 | uint32_t(tokens[position - 1]));
}

}  // namespace

size_t NgramIndex::get_rate_index(int match_length) {
  return std::min<size_t>(5, std::bit_width(unsigned(match_length - 2)));
}

void NgramIndex::update(std::span<const int32_t> tokens) {
  const int length = int(tokens.size());
  if (length == indexed_count_) return;
  for (int position = indexed_count_; match_length_ && position < length; ++position) {
    const bool is_predicted = tokens[position] == tokens[match_end_++];
    rates_[get_rate_index(match_length_)].record_outcome(is_predicted);
    if (!is_predicted && match_length_ >= kMinResumableLength) {
      break_source_ = match_end_ - 1;
      break_position_ = position;
    }
    match_length_ = is_predicted ? match_length_ + 1 : 0;
  }
  index_tokens(tokens);
  if (match_length_ < kMaxMatchLength) find_longest_match(tokens);
  if (break_position_ && length - break_position_ <= kMaxEditLength &&
      match_length_ < kMinResumableLength) {
    resume_broken_match(tokens);
  }
}

// When a model copies a text with an edit, the copy usually continues just after the edited tokens.
void NgramIndex::resume_broken_match(std::span<const int32_t> tokens) {
  const int end = std::min(break_source_ + kMaxEditLength, break_position_);
  for (int position = break_source_; position < end; ++position) {
    if (tokens[position] != tokens.back()) continue;
    match_end_ = position + 1;
    match_length_ = kMinResumableLength;
    break_position_ = 0;
    return;
  }
}

void NgramIndex::index_tokens(std::span<const int32_t> tokens) {
  if (tokens.size() > chain_heads_.size()) {
    chain_heads_.assign(std::bit_ceil(tokens.size() + 256), 0);
    indexed_count_ = 0;
  }
  chain_links_.resize(tokens.size());
  for (int position = std::max(2, indexed_count_); position < int(tokens.size()); ++position) {
    int32_t& head = chain_heads_[hash_preceding_pair(tokens, position) & (chain_heads_.size() - 1)];
    chain_links_[position] = std::exchange(head, position);
  }
  indexed_count_ = int(tokens.size());
}

// Among matches of equal length, it keeps the current one, or else takes the latest.
void NgramIndex::find_longest_match(std::span<const int32_t> tokens) {
  const int length = int(tokens.size());
  if (length < 3) return;
  int position = chain_heads_[hash_preceding_pair(tokens, length) & (chain_heads_.size() - 1)];
  for (int attempt = 0; position && attempt < kMaxMatchCandidates; ++attempt) {
    int common_length = 0;
    while (common_length < std::min(position, kMaxMatchLength) &&
           tokens[position - 1 - common_length] == tokens[length - 1 - common_length]) {
      ++common_length;
    }
    if (common_length > std::max(1, match_length_)) {
      match_end_ = position;
      match_length_ = common_length;
    }
    position = chain_links_[position];
  }
}

std::vector<int32_t> NgramIndex::predict_tokens(std::span<const int32_t> tokens,
                                                float min_acceptance, int max_count,
                                                int assumed_count) const {
  std::vector<int32_t> predicted;
  float acceptance = 1;
  for (int count = 0; match_length_ && count < max_count; ++count) {
    if (count >= assumed_count) acceptance *= rates_[get_rate_index(match_length_ + count)].value();
    if (acceptance < min_acceptance) break;
    // A match near the end of the sequence continues into the predicted tokens.
    const size_t position = match_end_ + count;
    predicted.push_back(position < tokens.size() ? tokens[position]
                                                 : predicted[position - tokens.size()]);
  }
  return predicted;
}

}  // namespace tiercel
