#include "speculation/mtp_draft_model.h"

#include <algorithm>
#include <utility>

namespace tiercel {
namespace {

// Returns the position of the row that predicts the token after the sequence's last.
int get_row_position(const DraftSequence& sequence) { return int(sequence.tokens.size()) - 2; }

}  // namespace

const std::vector<int32_t>& MtpDraftModel::get_pages(const Sequence& sequence) const {
  return sequence.kv.tables[target_.weights().kv_layout.layers.back().group].pages;
}

// A row's sampled token is its next token if the row is kept, and irrelevant otherwise.
void MtpDraftModel::write_step_kv(const SchedulerOutput& step,
                                  std::span<const int32_t> sampled_tokens) {
  ranges_.clear();
  Batch batch;
  std::vector<int> hidden_rows;
  for (int end_row = 0; const ScheduledChunk& chunk : step.chunks) {
    const int first_row = std::exchange(end_row, end_row + chunk.token_count());
    if (!chunk.sequence) continue;
    const Sequence& sequence = *chunk.sequence;
    const int first_page = chunk.begin / kPageSize;
    const auto pages = std::span(get_pages(sequence)).first(ceil_div(chunk.end, kPageSize));
    ranges_[sequence.arrival_index] = {chunk.begin,
                                       chunk.end,
                                       int(hidden_rows.size()),
                                       {pages.begin() + first_page, pages.end()},
                                       first_page};
    for (int position = chunk.begin; position < chunk.end; ++position) {
      int32_t next_token = 0;  // after the last token of a request that pools
      if (position + 1 < sequence.length()) {
        next_token = sequence.tokens[position + 1];
      } else if (chunk.last_logit_row >= 0) {
        next_token = sampled_tokens[chunk.last_logit_row - (chunk.end - 1 - position)];
      }
      const PromptImages& images = sequence.request.images;
      append_draft_row(batch, next_token, position, sequence.kv, images.get_rope_offsets(position));
      if (const ImageSpan* image = images.find_span(position + 1))
        override_last_row(batch, *image, position + 1);
      hidden_rows.push_back(first_row + position - chunk.begin);
    }
  }
  if (!hidden_rows.empty()) target_.forward_mtp_head(batch, hidden_rows);
}

// A page that the sequence got after the last step may be the source of a copy that has not been
// made yet, so the head does not draft into it.
int MtpDraftModel::count_pending_rows(DraftSequence& sequence) {
  const auto entry = ranges_.find(sequence.target->arrival_index);
  if (entry == ranges_.end()) return 0;
  const HiddenRange& range = entry->second;
  const int position = get_row_position(sequence);
  if (position < range.begin || position >= range.end) return 0;
  const size_t page_index = position / kPageSize, offset = page_index - range.first_page;
  const std::vector<int32_t>& pages = get_pages(*sequence.target);
  return offset < range.pages.size() && page_index < pages.size() &&
         pages[page_index] == range.pages[offset];
}

int MtpDraftModel::get_hidden_row(const DraftSequence& sequence) const {
  const HiddenRange& range = ranges_.at(sequence.target->arrival_index);
  return range.first_row + get_row_position(sequence) - range.begin;
}

TensorView MtpDraftModel::run_pass(std::span<DraftChunk> chunks) {
  std::ranges::sort(chunks, {},
                    [&](const DraftChunk& chunk) { return get_hidden_row(*chunk.sequence); });
  Batch batch;
  std::vector<int> hidden_rows;
  std::unordered_map<uint64_t, HiddenRange> next_ranges;
  for (int row = 0; const DraftChunk& chunk : chunks) {
    const Sequence& target = *chunk.sequence->target;
    const int position = get_row_position(*chunk.sequence);
    append_draft_row(batch, chunk.sequence->tokens.back(), position, target.kv,
                     target.request.images.get_rope_offsets(position));
    batch.output_rows.push_back(row);
    hidden_rows.push_back(get_hidden_row(*chunk.sequence));
    HiddenRange& range = ranges_.at(target.arrival_index);
    next_ranges[target.arrival_index] = {position + 1, position + 2, row++, std::move(range.pages),
                                         range.first_page};
  }
  ranges_ = std::move(next_ranges);
  target_.forward_mtp_head(batch, hidden_rows);
  return target_.compute_mtp_logits();
}

}  // namespace tiercel
