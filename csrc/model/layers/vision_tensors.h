// The rows of the tensor table that only a vision encoder has.
#pragma once

#include "model/weights.h"

namespace tiercel {

// `model.vision` must be set.
void for_each_vision_tensor(const ModelConfig& model, VisionWeights&, const TensorVisitor&);

}  // namespace tiercel
