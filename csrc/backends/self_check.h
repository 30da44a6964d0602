// Compares each of a backend's operations with the CPU's, on small inputs.
#pragma once

#include <functional>

#include "backends/backend.h"
#include "backends/cpu/processor.h"

namespace tiercel {

using MakeBackend = std::function<std::unique_ptr<Backend>(const KvCacheConfig&)>;

// Throws std::runtime_error naming the first operation that differs. `kv_bits` is the backend's.
void check_against_cpu(const std::shared_ptr<cpu::Processor>&, const MakeBackend&, int kv_bits);

}  // namespace tiercel
