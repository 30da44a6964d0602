#pragma once

#include <memory>
#include <vector>

#include "backends/backend.h"
#include "backends/cpu/processor.h"

namespace tiercel {

std::unique_ptr<Backend> make_cpu_backend(std::shared_ptr<cpu::Processor>, const KvCacheConfig&);

}  // namespace tiercel
