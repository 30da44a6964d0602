#include "backends/gpu.h"

#include "backends/self_check.h"
#include "backends/symbol.h"

namespace tiercel {
namespace {

// The library is installed in this module's directory and is never unloaded.
void* open_library() { return dlopen("libtiercel_cuda.so", RTLD_NOW); }

}  // namespace

bool Gpu::is_built() { return open_library(); }

Gpu::Gpu(std::shared_ptr<cpu::Processor> processor, int device, std::string cublas_path, int bits)
    : cpu(std::move(processor)),
      index(device),
      kv_bits(bits),
      cublas_path_(std::move(cublas_path)),
      create_backend_(DynamicSymbol(open_library(), "tiercel_cuda_backend")) {
  check_against_cpu(cpu, std::bind_front(&Gpu::make_backend, this), kv_bits);
}

std::unique_ptr<Backend> Gpu::make_backend(const KvCacheConfig& config) const {
  return std::unique_ptr<Backend>(
      create_backend_(index, cublas_path_, config.with_gpu_kv_bits(kv_bits)));
}

}  // namespace tiercel
