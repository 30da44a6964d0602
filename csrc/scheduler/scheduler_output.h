// The work of one step.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "scheduler/sequence.h"

namespace tiercel {

// Positions [begin, end) of a sequence. Those from its next_output_position on produce outputs.
struct ScheduledChunk {
  Sequence* sequence;  // null if schedule_next_step() made it on an assumption that proved false
  int begin, end;
  // The tokens from the sequence's length() to `end`. While the previous step is in flight, these
  // start with that step's drafts and the pending token at `begin`.
  std::vector<int32_t> draft_tokens = {};
  int last_logit_row = -1;  // set by the caller that executes the step, for schedule_next_step()
  std::optional<StateTask> state_task = {};  // set by plan_state_tasks(), except its first_row

  int token_count() const { return end - begin; }
  bool is_decode() const {
    return !sequence ||
           (begin >= sequence->prompt_length() && token_count() <= 1 + int(draft_tokens.size()));
  }
};

struct SchedulerOutput {
  std::vector<ScheduledChunk> chunks;

  int count_tokens() const {
    int count = 0;
    for (const ScheduledChunk& chunk : chunks) count += chunk.token_count();
    return count;
  }
  bool is_decode_only() const { return std::ranges::all_of(chunks, &ScheduledChunk::is_decode); }
};

}  // namespace tiercel
