find_package(Threads REQUIRED)

add_library(tiercel_core STATIC
  engine/batch_builder.cpp
  engine/engine.cpp
  engine/model_runner.cpp
  engine/step_cost_model.cpp
  grammar/grammar.cpp
  grammar/bitmask_thread_pool.cpp
  backends/cpu/dispatch.cpp
  backends/cpu/experts.cpp
  backends/cpu/extensions/extension.cpp
  backends/cpu/fp4_packing.cpp
  backends/cpu/linear.cpp
  backends/cpu/packing.cpp
  backends/cpu/paged_attention.cpp
  backends/cpu/processor.cpp
  backends/cpu/quantized_lora.cpp
  backends/cpu/recurrent.cpp
  backends/cpu/rope_cache.cpp
  backends/cpu/thread_pool.cpp
  kv/cache_group.cpp
  kv/kv_cache_layout.cpp
  kv/kv_cache_manager.cpp
  kv/page_pool.cpp
  kv/prefix_cache.cpp
  kv/state_cache.cpp
  backends/cpu/cpu_backend.cpp
  backends/gpu.cpp
  backends/self_check.cpp
  model/config.cpp
  model/forward_context.cpp
  model/layers/attention.cpp
  model/layers/mlp.cpp
  model/layers/moe.cpp
  model/layers/mtp_input.cpp
  model/layers/per_layer_input.cpp
  model/layers/recurrent.cpp
  model/layers/routed_experts.cpp
  model/layers/vision_encoder.cpp
  model/layers/vision_tensors.cpp
  model/transformer.cpp
  model/weights.cpp
  backends/cpu/sampler.cpp
  backends/sampling.cpp
  scheduler/preemption.cpp
  scheduler/prompt_images.cpp
  scheduler/scheduler.cpp
  scheduler/snapshot_points.cpp
  speculation/grammar_proposer.cpp
  speculation/model_proposer.cpp
  speculation/mtp_draft_model.cpp
  speculation/ngram_index.cpp
  speculation/ngram_proposer.cpp
  speculation/speculator.cpp
  speculation/standalone_draft_model.cpp
  backends/cpu/numa.cpp)
# Parsing headers takes most of the time that a small source takes to compile.
set_target_properties(tiercel_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10)
target_link_libraries(tiercel_core PUBLIC tiercel_options Threads::Threads ${CMAKE_DL_LIBS})

# Compiles `source` over isa/<wrappers>.h as kernels_<name>, with the remaining arguments as flags,
# and adds it to `library`.
function(add_kernels library name source wrappers)
  add_library(kernels_${name} OBJECT EXCLUDE_FROM_ALL
    ${PROJECT_SOURCE_DIR}/csrc/backends/cpu/${source})
  target_link_libraries(kernels_${name} PRIVATE tiercel_options)
  # GCC 12 takes its own intrinsics' undefined registers for uninitialised variables.
  target_compile_options(kernels_${name} PRIVATE ${ARGN}
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_compile_definitions(kernels_${name} PRIVATE
    TIERCEL_ISA_NAME="${name}"
    TIERCEL_ISA_TABLE=kernels_${name}
    TIERCEL_ISA_HEADER="backends/cpu/isa/${wrappers}.h")
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

# Compiles every kernel.
function(add_isa name wrappers)
  add_kernels(tiercel_core ${name} kernels.cpp ${wrappers} ${ARGN})
endfunction()

# Compiles only the kernels that extensions/<name>.cpp replaces in the instruction set `base`. The
# tests use `prefix` for their emulated copies.
function(add_isa_extension library prefix name base)
  # The headers define the base's kernels too, and the optimizer discards them.
  add_kernels(${library} ${prefix}${name} extensions/${name}.cpp ${base} ${ARGN}
    -Wno-unused-function)
  target_compile_definitions(kernels_${prefix}${name} PRIVATE
    TIERCEL_BASE_TABLE=kernels_${prefix}${base}
    TIERCEL_MAKE_TABLE=make_kernels_${prefix}${name})
endfunction()

add_isa(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma)
  add_isa(avx512_vnni avx512_vnni ${avx512_flags})
  add_isa_extension(tiercel_core "" amx avx512_vnni ${avx512_flags}
    -mamx-tile -mamx-int8 -mamx-bf16 -mprfchw)
  add_isa_extension(tiercel_core "" avx512_bf16 avx512_vnni ${avx512_flags} -mavx512bf16)
  # When two threads share a Zen 3 core, a matmul is up to 15% slower if its loop is misaligned.
  add_isa(avx2 avx2 -mavx2 -mfma -falign-loops=64)
  # Older compilers can emit AVX-VNNI but cannot ask the processor for it.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles(
    "int main() { return __builtin_cpu_supports(\"avxvnni\"); }" TIERCEL_HAS_AVX2_VNNI)
  if(TIERCEL_HAS_AVX2_VNNI)
    add_isa(avx2_vnni avx2 -mavx2 -mfma -mavxvnni)
    target_compile_definitions(tiercel_core PRIVATE TIERCEL_HAS_AVX2_VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_isa(neon neon -march=armv8.2-a+dotprod)
  add_isa_extension(tiercel_core "" neon_i8mm neon -march=armv8.2-a+dotprod+i8mm)
endif()

include(cuda.cmake)
