#include "scheduler/prompt_images.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tiercel {

PromptImages::PromptImages(std::vector<ImageSpan> spans, int prompt_length)
    : spans_(std::move(spans)) {
  for (int previous_end = 0, offset = 0; const ImageSpan& span : spans_) {
    if (span.start < previous_end || span.start > prompt_length - span.token_count()) {
      throw std::invalid_argument("images[" + std::to_string(text_offsets_.size()) + "] has " +
                                  std::to_string(span.token_count()) + " tokens from position " +
                                  std::to_string(span.start) + ", but must be within positions " +
                                  std::to_string(previous_end) + " to " +
                                  std::to_string(prompt_length - 1));
    }
    previous_end = span.end();
    offset += std::max(span.rows, span.columns) - span.token_count();
    text_offsets_.push_back(offset);
  }
}

size_t PromptImages::count_preceding_spans(int position) const {
  return std::ranges::upper_bound(spans_, position, {}, &ImageSpan::end) - spans_.begin();
}

const ImageSpan* PromptImages::find_span(int position) const {
  const size_t index = count_preceding_spans(position);
  return index < spans_.size() && spans_[index].start <= position ? &spans_[index] : nullptr;
}

const ImageSpan* PromptImages::find_split_span(int end) const {
  const ImageSpan* span = find_span(end);
  return span && span->start < end ? span : nullptr;
}

RopeOffsets PromptImages::get_rope_offsets(int position) const {
  const size_t preceding_count = count_preceding_spans(position);
  const int text_offset = preceding_count > 0 ? text_offsets_[preceding_count - 1] : 0;
  const ImageSpan* span = find_span(position);
  if (!span) return {text_offset, text_offset, text_offset};
  const int index = position - span->start, time_offset = text_offset - index;
  return {time_offset, time_offset + index / span->columns, time_offset + index % span->columns};
}

void override_last_row(Batch& batch, const ImageSpan& span, int position) {
  const int row = int(batch.token_ids.size()) - 1;
  const float* values = span.embeddings.get() + size_t(position - span.start) * span.width;
  if (!batch.image_rows.empty()) {
    auto& [first_row, embeddings] = batch.image_rows.back();
    const int count = embeddings.row_count;
    if (first_row + count == row && embeddings.slice_rows(count, 0).data == values) {
      ++embeddings.row_count;
      return;
    }
  }
  batch.image_rows.push_back(
      {row, {const_cast<float*>(values), DType::kFloat32, 1, span.width, size_t(span.width)}});
}

}  // namespace tiercel
