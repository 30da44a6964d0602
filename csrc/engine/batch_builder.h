// Converts a SchedulerOutput into the inputs of the model and the sampler.
#pragma once

#include <vector>

#include "backends/backend.h"
#include "model/batch.h"
#include "model/weights.h"
#include "scheduler/scheduler_output.h"

namespace tiercel {

// A row of the batch whose logits are computed.
struct LogitRow {
  int chunk_index, position;
  int32_t input_token;  // at `position`; it may be a draft or a pending token
  bool scores_prompt;   // If so, the next token is in the prompt, and is scored instead of sampled.
  std::vector<float> logits;  // [vocab_size] if return_logits is set, or else empty
};

struct ModelInput {
  Batch batch;
  std::vector<LogitRow> logit_rows;  // the first of the batch's outputs
  std::vector<PoolTask> pool_tasks;  // over the rest of them
};

// What it returns points into the step's sequences.
class BatchBuilder {
 public:
  explicit BatchBuilder(const ModelWeights& weights)
      : config_(weights.config), kv_groups_(weights.kv_layout.groups) {}

  // Reorders the step's chunks, of which there must be at least one, and sets their last_logit_row.
  ModelInput build_input(SchedulerOutput&) const;

 private:
  void append_chunk(ScheduledChunk&, int chunk_index, ModelInput&) const;

  const ModelConfig& config_;
  const std::vector<KvGroupSpec>& kv_groups_;
};

// While it exists, each chunk's draft tokens are appended to its sequence's tokens.
class ScopedDraftTokens {
 public:
  explicit ScopedDraftTokens(const SchedulerOutput&);
  ScopedDraftTokens(const ScopedDraftTokens&) = delete;
  ~ScopedDraftTokens();

  // Returns a task for each row, without a bitmask. The tasks are valid while this object exists.
  std::vector<SampleTask> build_sample_tasks(std::span<const LogitRow>) const;

 private:
  const SchedulerOutput& step_;
};

}  // namespace tiercel
