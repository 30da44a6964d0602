// A CUDA emulator for tests. Each CUDA thread is a fiber, and blocks run sequentially.
//
// It exposes bugs by choosing the least convenient behavior that CUDA permits: queued work runs
// only when it is waited for, asynchronous copies complete only when they are awaited, new memory
// contains NaNs, and device memory is inaccessible to the host.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

#pragma GCC visibility push(default)
namespace emulator {

[[noreturn]] void fail(const char* message);

// ---- runtime.cpp

void register_kernel(const void* function, size_t argument_bytes);
void enqueue(cudaStream_t, std::function<void()>);
void require_device_range(const void* begin, size_t size);

// ---- threads.cpp

extern uint3 thread_index, block_index;
extern dim3 block_size, grid_size;

void run_grid(dim3 grid, dim3 block, void* get_dynamic_shared, void (*kernel)(const void*),
              const void* args);
void* get_dynamic_shared();
void wait_for_previous_kernel();
void wait_at_block_barrier();

// Lets other threads run until `is_ready(argument, value)` is true.
void wait_until(bool (*is_ready)(void*, int), void* argument, int value);

// Waits for all 32 lanes of the warp, which must pass the same `combine`. Calls it once with every
// lane's `operands`, into which it writes the results.
void run_warp_collective(void (*combine)(void* const* lanes), void* operands);

// ---- barriers.cpp

// An mbarrier. It takes the union of what sm_80 and sm_90 require: every lane arrives in
// commit_copies(), and the committed size must be that of the copies.
struct Barrier {
  int arrival_count, pending_count, parity;
  int committed_bytes;
};

void init_barrier(Barrier*, int arrival_count);
void arrive_at(Barrier*);
void wait_for_phase(Barrier*, int parity);
void start_copy(void* shared, const void* global, int size, Barrier*);
void commit_copies(Barrier*, int size);
void require_no_copies();  // at the end of a block

// ---- warp.cpp

uint64_t shuffle(uint64_t value, int source_lane);
uint4 load_matrices(const uint16_t* row, bool transposed);
void mma(float* c, uint4 a, uint32_t b0, uint32_t b1, bool bf16);
void mma_int8(int32_t* c, uint4 a, uint32_t b0, uint32_t b1);
uint16_t to_fp16(float);
float from_fp16(uint16_t);

}  // namespace emulator
#pragma GCC visibility pop
