#include "backends/cuda/cublas.h"

#include <dlfcn.h>
#include <library_types.h>

#include "backends/symbol.h"

namespace tiercel::cuda {
namespace {

// Copied from cublasLt.h. The emulator's cuBLASLt is compiled against that header and checks them.
constexpr int kCompute32F = 68;
constexpr int kTransposeA = 3;
constexpr int32_t kTransposed = 1;
constexpr int kMaxWorkspace = 1;
struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace;
  int status;
  float waves;
  int reserved[4];
};

constexpr uint64_t kWorkspaceBytes = 32 << 20;  // NVIDIA's recommendation for Hopper

}  // namespace

struct Cublas::Library {
  void* handle;
  const char* (*get_status_string)(int) = DynamicSymbol(handle, "cublasLtGetStatusString");
  int (*create)(void**) = DynamicSymbol(handle, "cublasLtCreate");
  int (*destroy)(void*) = DynamicSymbol(handle, "cublasLtDestroy");
  int (*create_descriptor)(void**, int, cudaDataType) = DynamicSymbol(handle,
                                                                      "cublasLtMatmulDescCreate");
  int (*set_descriptor_attribute)(void*, int, const void*,
                                  size_t) = DynamicSymbol(handle, "cublasLtMatmulDescSetAttribute");
  int (*destroy_descriptor)(void*) = DynamicSymbol(handle, "cublasLtMatmulDescDestroy");
  int (*create_layout)(void**, cudaDataType, uint64_t rows, uint64_t columns,
                       int64_t stride) = DynamicSymbol(handle, "cublasLtMatrixLayoutCreate");
  int (*destroy_layout)(void*) = DynamicSymbol(handle, "cublasLtMatrixLayoutDestroy");
  int (*create_preference)(void**) = DynamicSymbol(handle, "cublasLtMatmulPreferenceCreate");
  int (*set_preference_attribute)(void*, int, const void*,
                                  size_t) = DynamicSymbol(handle,
                                                          "cublasLtMatmulPreferenceSetAttribute");
  int (*destroy_preference)(void*) = DynamicSymbol(handle, "cublasLtMatmulPreferenceDestroy");
  int (*get_heuristic)(void*, void* descriptor, void* a, void* b, void* c, void* d,
                       void* preference, int, Heuristic*,
                       int*) = DynamicSymbol(handle, "cublasLtMatmulAlgoGetHeuristic");
  int (*matmul)(void*, void* descriptor, const void* alpha, const void*, void* a, const void*,
                void* b, const void* beta, const void*, void* c, void*, void* d,
                const void* algorithm, void* workspace, size_t,
                cudaStream_t) = DynamicSymbol(handle, "cublasLtMatmul");

  void check_status(int status) const {
    if (status != 0)
      throw std::runtime_error(std::string("cuBLASLt failed: ") + get_status_string(status));
  }
  template <class Make, class... Arguments>
  std::shared_ptr<void> create_shared(int (*free)(void*), Make make, Arguments... arguments) const {
    void* object = nullptr;
    check_status(make(&object, arguments...));
    return {object, free};
  }
};

struct Cublas::Plan {
  std::shared_ptr<void> descriptor, weights, x, out;
  Heuristic heuristic;
};

struct Cublas::Call {
  const Cublas* self;
  const Plan* plan;
  const uint16_t *weights, *x;
  float* out;
  float beta;
};

Cublas::Cublas(const std::string& path, Stream& stream)
    : stream_(stream),
      library_(new Library{dlopen(path.c_str(), RTLD_NOW)}),
      workspace_(stream.allocate<uint8_t>(kWorkspaceBytes)),
      handle_(library_->create_shared(library_->destroy, library_->create)) {}

Cublas::~Cublas() {
  // cublasLtDestroy synchronizes the device, on which another model may be capturing a graph.
  const std::lock_guard guard(Stream::capture_mutex);
  handle_.reset();
}

// cuBLASLt is column-major, so the weights are passed as transposed and the other matrices are not.
const Cublas::Plan& Cublas::get_plan(int rows, int width, MatrixView out) {
  std::unique_ptr<Plan>& cached_plan = plans_[{rows, width, out.count, out.stride}];
  if (cached_plan) return *cached_plan;
  const Library& api = *library_;
  const auto make_layout = [&](cudaDataType type, int height, int columns, size_t stride) {
    return api.create_shared(api.destroy_layout, api.create_layout, type, height, columns,
                             int64_t(stride));
  };
  Plan plan{
      api.create_shared(api.destroy_descriptor, api.create_descriptor, kCompute32F, CUDA_R_32F),
      make_layout(CUDA_R_16BF, width, rows, width),
      make_layout(CUDA_R_16BF, width, out.count, width),
      make_layout(CUDA_R_32F, rows, out.count, out.stride),
      {}};
  api.check_status(api.set_descriptor_attribute(plan.descriptor.get(), kTransposeA, &kTransposed,
                                                sizeof kTransposed));
  const auto preference = api.create_shared(api.destroy_preference, api.create_preference);
  api.check_status(api.set_preference_attribute(preference.get(), kMaxWorkspace, &kWorkspaceBytes,
                                                sizeof kWorkspaceBytes));
  int result_count = 0;
  api.check_status(api.get_heuristic(handle_.get(), plan.descriptor.get(), plan.weights.get(),
                                     plan.x.get(), plan.out.get(), plan.out.get(), preference.get(),
                                     1, &plan.heuristic, &result_count));
  if (result_count == 0)
    throw std::runtime_error("cuBLASLt has no algorithm for a " + std::to_string(rows) + " x " +
                             std::to_string(width) + " weight matrix");
  cached_plan = std::make_unique<Plan>(std::move(plan));
  return *cached_plan;
}

void Cublas::multiply(const uint16_t* weights, int rows, int width, const uint16_t* x,
                      bool accumulate, MatrixView out) {
  stream_.call<Call, run_matmul>(
      {this, &get_plan(rows, width, out), weights, x, out.data, float(accumulate)});
}

void Cublas::run_matmul(const Call& call, cudaStream_t stream) {
  const auto& [self, plan, weights, x, out, beta] = call;
  const float alpha = 1;
  self->library_->check_status(self->library_->matmul(
      self->handle_.get(), plan->descriptor.get(), &alpha, weights, plan->weights.get(), x,
      plan->x.get(), &beta, out, plan->out.get(), out, plan->out.get(), plan->heuristic.algorithm,
      self->workspace_, kWorkspaceBytes, stream));
}

}  // namespace tiercel::cuda
