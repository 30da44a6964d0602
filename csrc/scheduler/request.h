// What a caller submits to the engine: one choice of a completion, or one text to pool.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backends/sampling.h"
#include "grammar/grammar_state.h"
#include "model/lora_adapter.h"
#include "scheduler/draft_trace.h"
#include "scheduler/prompt_images.h"

namespace tiercel {

// The positions whose final hidden states are averaged into the request's output vector.
enum class Pooling { kNone, kFirst, kMean, kLast };

// Tenants from this ID on are background tenants, whose requests yield to those of all the others,
// the foreground. It equals FIRST_BACKGROUND_TENANT in rpc/lease.py.
constexpr uint32_t kFirstBackgroundTenant = 1u << 31;

// While there are foreground requests, the background gets the reciprocal of this as its share.
constexpr int kBackgroundShareDivisor = 16;

inline bool is_background_tenant(uint32_t tenant) { return tenant >= kFirstBackgroundTenant; }

struct Request {
  uint64_t id = 0;  // chosen by the caller; unique among unfinished requests
  std::vector<int32_t> prompt;
  int max_tokens = 0;
  SamplingParams sampling;
  std::vector<int32_t> stop_token_ids;
  uint32_t tenant = 0;  // Tenants get equal shares of the engine, and share no cached prefix.
  bool prompt_logprobs = false;  // If so, each prompt token after the first is an output too.
  bool return_logits = false;    // If so, each output has the raw logits.
  std::shared_ptr<GrammarState> grammar_state;  // null, or used by this request alone
  Pooling pooling = Pooling::kNone;             // A request that pools generates no token.
  int second_segment_start = INT32_MAX;         // the first position whose token type ID is 1
  std::shared_ptr<const LoraAdapter> adapter;
  bool defer_output =
      false;  // If so, the pooled vector waits for another output or an idle engine.
  // Prompt positions at which a later prompt is likely to diverge, such as the end of the system
  // prompt. A model with recurrent state takes snapshots there. They never affect the output.
  std::vector<int> snapshot_hints = {};
  std::shared_ptr<DraftTrace> draft_trace = {};  // null, or used by this request alone
  PromptImages images = {};

  uint32_t adapter_serial() const { return adapter ? adapter->serial : 0; }
};

// No EngineOutput has kCancelled.
enum class FinishReason { kNone, kStop, kLength, kFailed, kCancelled };

}  // namespace tiercel
