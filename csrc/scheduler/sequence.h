// The state of one request, from its submission to its last token.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kv/kv_cache_manager.h"
#include "scheduler/request.h"

namespace tiercel {

// The base of what a DraftProposer stores for one sequence. The scheduler never reads it.
struct DraftState {
  virtual ~DraftState() = default;
};

struct Sequence {
  Request request;
  std::vector<int32_t> tokens;  // the prompt, then the generated tokens
  // A copy of `tokens` with ImageKeyTable's keys instead of placeholders; empty without images.
  std::vector<int32_t> cache_keys;
  SequenceKv kv;
  uint64_t arrival_index = 0;
  int num_computed_tokens = 0;   // leading tokens whose KV has been written
  int next_output_position = 0;  // the first position whose output is still needed
  int num_cached_tokens = -1;    // prompt tokens from the prefix cache; -1 until first admitted
  int num_grammar_tokens = 0;    // generated tokens that were submitted to its GrammarMatcher
  bool is_waiting_for_bitmask = false;  // If so, it is not scheduled until its grammar is ready.
  std::vector<float> pooled_sum;        // [hidden_size]: the sum of its outputs so far, if it pools
  FinishReason finish_reason = FinishReason::kNone;
  std::unique_ptr<DraftState> draft_state;

  int length() const { return int(tokens.size()); }
  int prompt_length() const { return int(request.prompt.size()); }
  bool is_finished() const { return finish_reason != FinishReason::kNone; }
  int count_remaining_tokens() const { return request.max_tokens - (length() - prompt_length()); }
  int get_output_end() const { return request.pooling == Pooling::kFirst ? 1 : length(); }
  std::span<const int32_t> get_prefix(int count) const { return std::span(tokens).first(count); }

  // Returns what identifies the first `count` tokens in the prefix cache.
  std::span<const int32_t> get_cache_prefix(int count) const {
    return std::span(cache_keys.empty() ? tokens : cache_keys).first(count);
  }
};

}  // namespace tiercel
