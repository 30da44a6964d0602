// The images of a prompt, as a vision encoder has embedded them.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "model/batch.h"

namespace tiercel {

// Consecutive placeholder tokens that stand for one image, or for one tile of it, row by row.
struct ImageSpan {
  int start;           // the position of its first token
  int rows, columns;   // of its grid of tokens
  std::string digest;  // Spans with equal digests and grids must have equal embeddings.
  std::shared_ptr<const float> embeddings;  // [token_count(), width]; see ImageRows
  int width;

  int token_count() const { return rows * columns; }
  int end() const { return start + token_count(); }
};

class PromptImages {
 public:
  PromptImages() = default;

  // Throws std::invalid_argument unless the spans ascend without overlap within the prompt.
  PromptImages(std::vector<ImageSpan> spans, int prompt_length);

  std::span<const ImageSpan> spans() const { return spans_; }

  // Returns the span that contains `position`, or null.
  const ImageSpan* find_span(int position) const;

  // Returns the span that has tokens on both sides of a chunk's `end`, or null.
  const ImageSpan* find_split_span(int end) const;

  // An image's tokens share one time position, and add their row and column to it on the other
  // axes. The text after the image continues from the largest of those positions.
  RopeOffsets get_rope_offsets(int position) const;

 private:
  // Returns the number of spans that end at or before `position`.
  size_t count_preceding_spans(int position) const;

  std::vector<ImageSpan> spans_;
  std::vector<int> text_offsets_;  // by span: the rotary offset of the text that follows it
};

// Replaces the embedding of the batch's last row with that of the span's token at `position`.
void override_last_row(Batch&, const ImageSpan&, int position);

}  // namespace tiercel
