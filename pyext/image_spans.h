// Passes NumPy arrays of image embeddings to the engine without copying them.
#pragma once

#include <memory>
#include <vector>

#include "bindings.h"
#include "scheduler/prompt_images.h"

namespace tiercel::python {

// The Python class ImageSpan.
struct ArrayImageSpan {
  ArrayImageSpan(int start, Array<float> embeddings, const py::bytes& digest, int rows, int columns)
      : array(std::move(embeddings)), span{start, rows, columns, digest, nullptr, 0} {
    require(!span.digest.empty(), "digest is empty");
    require_in_range("rows", rows, 1, INT32_MAX);
    require_in_range("columns", columns, 1, INT32_MAX / rows);
    require(
        array.ndim() == 2 && array.shape(0) == span.token_count() && array.shape(1) <= INT32_MAX,
        "embeddings has shape " + format_shape(array) + "; expected [rows * columns (" +
            std::to_string(span.token_count()) + "), width]");
    span.width = int(array.shape(1));
  }

  Array<float> array;
  ImageSpan span;  // without its embeddings
};

// Releasing an array needs the GIL, which the step thread never takes. This class therefore holds
// the last reference to each array that the engine reads. Its caller must hold the GIL.
class RetainedArrays {
 public:
  std::vector<ImageSpan> retain_spans(const std::vector<ArrayImageSpan>& images) {
    std::vector<ImageSpan> spans;
    for (const ArrayImageSpan& image : images) {
      const auto& owner = arrays_.emplace_back(std::make_shared<Array<float>>(image.array));
      spans.emplace_back(image.span).embeddings = {owner, owner->data()};
    }
    return spans;
  }

  void release_unused() {
    std::erase_if(arrays_, [](const auto& owner) { return owner.use_count() == 1; });
  }

 private:
  std::vector<std::shared_ptr<Array<float>>> arrays_;
};

}  // namespace tiercel::python
