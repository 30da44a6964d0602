// What the engine reports about a request.
#pragma once

#include <vector>

#include "scheduler/request.h"

namespace tiercel {

// When the engine wakes the reader of its outputs. Each wake-up takes a core from the step briefly.
enum class FlushPolicy { kWithNextFlush, kCoalesced, kImmediate };

// A request's outputs arrive in order, and only the last has a finish_reason. A cancelled request
// has no last output.
struct EngineOutput {
  uint64_t request_id;
  Sample sample;  // Its token is kNoToken if the request ends without one.
  bool is_prompt_token;
  FinishReason finish_reason;
  int num_cached_tokens;
  std::vector<float> values;  // the pooled vector, or the logits if return_logits is set
  FlushPolicy flush_policy = FlushPolicy::kImmediate;
};

}  // namespace tiercel
