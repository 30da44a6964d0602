// cuBLASLt for the one matmul configuration that the backend uses. It is compiled against NVIDIA's
// header, so it checks the constants and layouts that the backend copies from that header.
#include <cublasLt.h>

#include <bit>
#include <cstddef>

#include "emulator.h"

namespace {

static_assert(sizeof(cublasLtMatmulHeuristicResult_t) == 96 &&
              offsetof(cublasLtMatmulHeuristicResult_t, algo) == 0);

struct Layout {
  cudaDataType type;
  uint64_t rows, columns;
  int64_t stride;

  void require_in_device(const void* data, size_t size) const {
    if (stride < int64_t(rows) || uintptr_t(data) % 256)
      emulator::fail("a cuBLASLt matrix is misaligned or its stride is too small");
    emulator::require_device_range(data, ((columns - 1) * stride + rows) * size);
  }
};

cublasStatus_t get_status(bool supported) {
  return supported ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

template <class Object, class Handle>
cublasStatus_t create_handle(Handle* handle, Object object) {
  *handle = reinterpret_cast<Handle>(new Object(object));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Object>
cublasStatus_t destroy_handle(void* handle) {
  delete static_cast<Object*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t) {
  return "the requested functionality is not supported";
}
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create_handle(handle, 0); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy_handle<int>(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
  return destroy_handle<int32_t>(handle);
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  return destroy_handle<Layout>(handle);
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) {
  return create_handle(handle, 0);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
  return destroy_handle<int>(handle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  create_handle<int32_t>(handle, CUBLAS_OP_N);
  return get_status(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  *reinterpret_cast<int32_t*>(handle) = *static_cast<const int32_t*>(value);
  return get_status(attribute == CUBLASLT_MATMUL_DESC_TRANSA && size == sizeof(int32_t));
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t stride) {
  return create_handle(handle, Layout{type, rows, columns, stride});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void*, size_t size) {
  return get_status(attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES &&
                    size == sizeof(uint64_t));
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  results[0] = {};
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

// D = alpha * transpose(A) * B + beta * C, all column-major.
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout,
                              const void* b_data, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c_data, cublasLtMatrixLayout_t c_layout, void* d_data,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t*,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const Layout a = *reinterpret_cast<Layout*>(a_layout), b = *reinterpret_cast<Layout*>(b_layout);
  const Layout d = *reinterpret_cast<Layout*>(d_layout);
  if (*reinterpret_cast<int32_t*>(operation) != CUBLAS_OP_T || a.type != CUDA_R_16BF ||
      b.type != CUDA_R_16BF || d.type != CUDA_R_32F || a.rows != b.rows || d.rows != a.columns ||
      d.columns != b.columns || c_data != d_data || c_layout != d_layout) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  a.require_in_device(a_data, 2), b.require_in_device(b_data, 2), d.require_in_device(d_data, 4);
  emulator::require_device_range(workspace, workspace_bytes);
  const float scale = *static_cast<const float*>(alpha),
              beta_value = *static_cast<const float*>(beta);
  emulator::enqueue(stream, [=] {
    const auto get_element = [](const void* data, const Layout& layout, size_t row, size_t column) {
      return std::bit_cast<float>(
          uint32_t(static_cast<const uint16_t*>(data)[column * layout.stride + row]) << 16);
    };
    for (size_t i = 0; i < d.rows; ++i) {
      for (size_t j = 0; j < d.columns; ++j) {
        float sum = 0, &out = static_cast<float*>(d_data)[j * d.stride + i];
        for (size_t k = 0; k < a.rows; ++k)
          sum += get_element(a_data, a, k, i) * get_element(b_data, b, k, j);
        out = scale * sum + (beta_value == 0 ? 0 : beta_value * out);
      }
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}
