// A LoRA adapter, packed for one model.
#pragma once

#include <map>
#include <memory>

#include "tensor/weight_views.h"

namespace tiercel {

struct LoraAdapter {
  uint32_t serial = 0;  // nonzero and never reused; part of the prefix cache's key
  std::map<const Linear*, std::unique_ptr<PackedLora>> weights;  // by the matrix that they change
};

}  // namespace tiercel
