#include "engine/batch_builder.h"

#include <algorithm>
#include <utility>

namespace tiercel {

ModelInput BatchBuilder::build_input(SchedulerOutput& step) const {
  // The outputs that need logits come first, so that they are one range of rows. Within that, each
  // adapter's rows are contiguous.
  std::ranges::stable_sort(step.chunks, {}, [](const ScheduledChunk& chunk) {
    const Request& request = chunk.sequence->request;
    return std::pair(request.pooling != Pooling::kNone, request.adapter_serial());
  });
  ModelInput input;
  input.batch.slots.resize(step.chunks.front().sequence->kv.tables.size());
  const ScopedDraftTokens drafts(step);
  for (int index = 0; ScheduledChunk& chunk : step.chunks) append_chunk(chunk, index++, input);
  return input;
}

void BatchBuilder::append_chunk(ScheduledChunk& chunk, int chunk_index, ModelInput& input) const {
  Sequence& sequence = *chunk.sequence;
  const Request& request = sequence.request;
  Batch& batch = input.batch;
  const int first_output = int(batch.output_rows.size());
  const int known_count = sequence.length() - int(chunk.draft_tokens.size());
  if (chunk.state_task) {
    batch.state_tasks.emplace_back(*chunk.state_task).first_row = int(batch.token_ids.size());
  }
  for (int position = chunk.begin; position < chunk.end; ++position) {
    const int32_t token = sequence.tokens[position];
    if (position >= sequence.next_output_position && position < sequence.get_output_end()) {
      batch.output_rows.push_back(int(batch.token_ids.size()));
      if (request.pooling == Pooling::kNone) {
        chunk.last_logit_row = int(input.logit_rows.size());
        input.logit_rows.push_back(
            {chunk_index, position, token, position + 1 < known_count,
             std::vector<float>(request.return_logits ? config_.vocab_size : 0)});
      }
    }
    const ImageSpan* image = request.images.find_span(position);
    batch.token_ids.push_back(image ? config_.images.pad_token_id : token);
    if (image) override_last_row(batch, *image, position);
    batch.adapters.push_back(request.adapter.get());
    batch.positions.push_back(position);
    batch.token_type_ids.push_back(position >= request.second_segment_start);
    const int visible_count = config_.is_encoder ? chunk.end : position + 1;
    const RopeOffsets rope_offsets = request.images.get_rope_offsets(position);
    for (size_t group = 0; group < batch.slots.size(); ++group) {
      const bool sees_image = image && config_.images.is_bidirectional_in(kv_groups_[group]);
      batch.slots[group].push_back({sequence.kv.tables[group].pages.data(), position,
                                    sees_image ? image->end() : visible_count, rope_offsets});
    }
  }
  if (request.pooling != Pooling::kNone) {
    sequence.pooled_sum.resize(config_.hidden_size);
    input.pool_tasks.push_back(
        {first_output, int(batch.output_rows.size()) - first_output, sequence.pooled_sum.data()});
  }
}

ScopedDraftTokens::ScopedDraftTokens(const SchedulerOutput& step) : step_(step) {
  for (const ScheduledChunk& chunk : step_.chunks) {
    if (!chunk.sequence) continue;
    std::vector<int32_t>& tokens = chunk.sequence->tokens;
    tokens.insert(tokens.end(), chunk.draft_tokens.begin(), chunk.draft_tokens.end());
  }
}

ScopedDraftTokens::~ScopedDraftTokens() {
  for (const ScheduledChunk& chunk : step_.chunks) {
    if (!chunk.sequence) continue;
    chunk.sequence->tokens.resize(chunk.sequence->length() - chunk.draft_tokens.size());
  }
}

std::vector<SampleTask> ScopedDraftTokens::build_sample_tasks(
    std::span<const LogitRow> rows) const {
  static const SamplingParams kDiscardedRowParams = [] {
    SamplingParams params;
    params.temperature = 0;
    return params;
  }();
  std::vector<SampleTask> tasks;
  for (const LogitRow& row : rows) {
    const Sequence* sequence = step_.chunks[row.chunk_index].sequence;
    const int next_position = row.position + 1;
    tasks.push_back(sequence
                        ? SampleTask{&sequence->request.sampling,
                                     sequence->get_prefix(next_position), sequence->prompt_length(),
                                     row.scores_prompt ? sequence->tokens[next_position] : kNoToken}
                        : SampleTask{&kDiscardedRowParams, {}, 0});
  }
  return tasks;
}

}  // namespace tiercel
