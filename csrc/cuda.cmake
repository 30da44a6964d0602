# The CUDA backend: a separate library that links the runtime statically, so it needs only a driver.

set(TIERCEL_CUDA_KERNELS
  attention kv_write layout matmul quantize quantize_fixed_width recurrent routing rowwise
  sampling streaming_matmul tiled_matmul)
list(TRANSFORM TIERCEL_CUDA_KERNELS REPLACE ".+" "${CMAKE_CURRENT_LIST_DIR}/backends/cuda/\\0.cu")
set(TIERCEL_CUDA_HOST
  backends/cuda/cublas.cpp
  backends/cuda/attention_plan.cpp
  backends/cuda/experts.cpp
  backends/cuda/integer_matmul.cpp
  backends/cuda/linear.cpp
  backends/cuda/paged_attention.cpp
  backends/cuda/recurrence.cpp
  backends/cuda/stream.cpp
  backends/cuda/cuda_backend.cpp
  backends/cuda/sampler.cpp)
list(TRANSFORM TIERCEL_CUDA_HOST PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
set(TIERCEL_CUDA_SOURCES ${TIERCEL_CUDA_KERNELS} ${TIERCEL_CUDA_HOST} PARENT_SCOPE)

if(NOT TIERCEL_CUDA)
  return()
endif()
# 12.3 is the first version whose graphs support programmatic dependent launch.
find_package(CUDAToolkit 12.3 QUIET)
if(CUDAToolkit_FOUND)
  set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
  check_language(CUDA)
endif()
if(NOT CUDAToolkit_FOUND OR NOT CMAKE_CUDA_COMPILER)
  set(reason "no working CUDA toolkit of 12.3 or newer was found")
  if(NOT TIERCEL_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "Tiercel cannot build for the GPU: ${reason}.")
  endif()
  message(NOTICE "Tiercel builds for the CPU alone: ${reason}.")
  return()
endif()

# Every 8.x card runs the first and Hopper the second. The driver compiles the third for later cards.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90a-real 90-virtual)
endif()
enable_language(CUDA)
message(STATUS "Tiercel builds for the CPU and for CUDA ${CUDAToolkit_VERSION}")

add_library(tiercel_cuda MODULE ${TIERCEL_CUDA_KERNELS} ${TIERCEL_CUDA_HOST})
set_target_properties(tiercel_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(tiercel_cuda PRIVATE tiercel_options CUDA::cudart_static)
# Automatic FMA contraction would differ between kernels that must be bit-identical.
target_compile_options(tiercel_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false;\
$<$<BOOL:${TIERCEL_WERROR}>:--Werror=all-warnings;-Xptxas=--warn-on-spills,--warning-as-error>>")
