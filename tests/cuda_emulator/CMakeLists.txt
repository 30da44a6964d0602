# Builds the CUDA backend's sources for the CPU with sanitizers, and fakes of NVIDIA's libraries.
# A process with this build directory in LD_LIBRARY_PATH sees EMULATOR_GPU_COUNT GPUs (default 1).
find_package(CUDAToolkit REQUIRED)
find_path(CUBLAS_HEADERS cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)

add_library(emulator_options INTERFACE)
target_include_directories(emulator_options BEFORE INTERFACE .)
target_include_directories(emulator_options SYSTEM INTERFACE
  ${CUDAToolkit_INCLUDE_DIRS} ${CUBLAS_HEADERS})
target_link_libraries(emulator_options INTERFACE tiercel_options)

add_library(emulator_runtime SHARED barriers.cpp runtime.cpp threads.cpp warp.cpp)
add_library(emulator_cublas SHARED cublas.cpp)
add_library(emulator_driver SHARED driver.cpp)
add_library(emulator_nvml SHARED nvml.cpp)
foreach(name runtime cublas driver nvml)
  set_target_properties(emulator_${name} PROPERTIES CXX_VISIBILITY_PRESET default)
  target_link_libraries(emulator_${name} PRIVATE emulator_options)
endforeach()
target_compile_options(emulator_runtime PRIVATE -mavx2 -mf16c)
target_link_libraries(emulator_cublas PRIVATE emulator_runtime)
set_target_properties(emulator_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_target_properties(emulator_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)

add_library(emulator_backend MODULE ${TIERCEL_CUDA_SOURCES})
set_source_files_properties(${TIERCEL_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
set_target_properties(emulator_backend PROPERTIES OUTPUT_NAME tiercel_cuda)
target_link_libraries(emulator_backend PRIVATE emulator_options emulator_runtime)
# AddressSanitizer's use-after-return check does not support the fibers' stacks.
target_compile_options(emulator_backend PRIVATE -O1 -g1 -fno-strict-aliasing -Wno-unknown-pragmas
  -fsanitize=address,alignment,bounds,shift,signed-integer-overflow -fno-sanitize-recover=all
  --param=asan-use-after-return=0)
# The backend's dlopen() always loads the fake cuBLASLt, while PyTorch keeps the real library.
target_link_options(emulator_backend PRIVATE -fsanitize=address,undefined LINKER:--wrap=dlopen)

add_custom_target(emulator DEPENDS emulator_backend emulator_cublas emulator_driver emulator_nvml)
