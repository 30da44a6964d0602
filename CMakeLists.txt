cmake_minimum_required(VERSION 3.26)  # for C++20 in CUDA; pip fetches one if the system's is older
project(tiercel LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  message(FATAL_ERROR "Tiercel needs a C++ compiler: install g++ 12 or newer, or name one in CXX.")
endif()
enable_language(CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "g++ ${CMAKE_CXX_COMPILER_VERSION} is too old: name g++ 12 or newer in CXX.")
endif()

option(TIERCEL_WERROR "Treat compiler warnings as errors" OFF)
option(TIERCEL_PYTHON_MODULE "Build the Python modules outside pip, for the sanitizers" OFF)
option(TIERCEL_CUDA_EMULATOR "Build tests/cuda_emulator, which runs the CUDA backend on the CPU" OFF)
set(TIERCEL_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO if there is a toolkit")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Tiercel runs on Linux (WSL included), not on ${CMAKE_SYSTEM_NAME}.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(tiercel_options INTERFACE)
target_include_directories(tiercel_options INTERFACE csrc)
# Left to itself the compiler fuses a * b + c in some tile shapes and not in others, and a token's
# logits would then depend on its batch.
target_compile_options(tiercel_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;\
-fno-math-errno;-Wall;-Wextra;$<$<BOOL:${TIERCEL_WERROR}>:-Werror>>")

add_subdirectory(csrc)
if(SKBUILD OR TIERCEL_PYTHON_MODULE)
  add_subdirectory(pyext)
endif()
enable_testing()
add_subdirectory(tests/native)
if(TIERCEL_CUDA_EMULATOR)
  add_subdirectory(tests/cuda_emulator)
endif()
