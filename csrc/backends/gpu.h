// A handle to one GPU. The CUDA backend is loaded from a library that only CUDA builds have.
#pragma once

#include <string>

#include "backends/backend.h"
#include "backends/cpu/processor.h"

namespace tiercel {

class Gpu {
 public:
  using BackendFactory = Backend*(int device, const std::string& cublas_path, const KvCacheConfig&);

  static bool is_built();

  // Throws std::runtime_error if the GPU cannot be used, or if an operation differs from the CPU's.
  // `cublas_path` may be empty. `kv_bits` is 8 or 16.
  Gpu(std::shared_ptr<cpu::Processor>, int index, std::string cublas_path, int kv_bits);

  std::unique_ptr<Backend> make_backend(const KvCacheConfig&) const;

  const std::shared_ptr<cpu::Processor> cpu;  // packs its weights
  const int index, kv_bits;

 private:
  const std::string cublas_path_;
  BackendFactory* const create_backend_;
};

}  // namespace tiercel
