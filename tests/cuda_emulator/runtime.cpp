// The subset of the CUDA runtime that the backend calls, with the limits of the smallest supported
// GPU.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "emulator.h"

using Task = std::function<void()>;

struct CUgraph_st {
  std::vector<Task> tasks;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
  std::deque<Task> queue;
  uint64_t finished = 0;
  CUgraph_st* capture = nullptr;
};
struct CUevent_st {
  cudaStream_t stream = nullptr;
  uint64_t after = 0;
};

namespace {

constexpr size_t kAddressSpaceBytes = size_t(1) << 38, kRedzoneBytes = 256, kHostPageBytes = 4096;
constexpr int kMaxSharedBytes = 99 << 10, kDefaultSharedBytes = 48 << 10;

struct KernelInfo {
  size_t argument_bytes;
  int shared_limit = kDefaultSharedBytes;
};

std::recursive_mutex mutex;
using Guard = std::lock_guard<std::recursive_mutex>;
char* const address_space = static_cast<char*>(mmap(
    nullptr, kAddressSpaceBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
size_t used_bytes = kRedzoneBytes;
std::map<const char*, size_t> device_blocks, pinned_blocks;
std::map<const void*, KernelInfo> kernels;
std::set<cudaStream_t> streams;
cudaError_t fault = cudaSuccess;
uint64_t graph_launches = 0, kernel_launches = 0;
thread_local bool has_device = false;

size_t get_reserved_bytes(size_t size) {
  return (size + kRedzoneBytes - 1) / kRedzoneBytes * kRedzoneBytes + kRedzoneBytes;
}

bool contains_range(const std::map<const char*, size_t>& blocks, const void* address, size_t size) {
  const auto* begin = static_cast<const char*>(address);
  const auto after = blocks.upper_bound(begin);
  return after != blocks.begin() &&
         begin + size <= std::prev(after)->first + std::prev(after)->second;
}

template <class Body>
void with_device_memory(Body body) {
  mprotect(address_space, used_bytes + kHostPageBytes, PROT_READ | PROT_WRITE);
  body();
  mprotect(address_space, used_bytes + kHostPageBytes, PROT_NONE);
}

// If the file at EMULATOR_FAULT_FILE exists, removes it and injects a device fault.
cudaError_t run_until(cudaStream_t stream, uint64_t finished) {
  if (stream->capture) emulator::fail("a stream was awaited during its capture");
  const char* trigger = std::getenv("EMULATOR_FAULT_FILE");
  if (trigger && unlink(trigger) == 0) fault = cudaErrorIllegalAddress;
  if (fault || stream->queue.empty()) return fault;
  with_device_memory([&] {
    for (; stream->finished < finished && !stream->queue.empty(); ++stream->finished) {
      stream->queue.front()();
      stream->queue.pop_front();
    }
  });
  return cudaSuccess;
}

void require_device() {
  if (!has_device) emulator::fail("a thread used CUDA before cudaSetDevice");
}

template <class Handle>
cudaError_t destroy(Handle* handle) {
  const Guard guard(mutex);
  delete handle;
  return fault;
}

}  // namespace

namespace emulator {

void fail(const char* message) {
  std::fprintf(stderr, "CUDA emulator: %s\n", message);
  std::abort();
}

void register_kernel(const void* function, size_t argument_bytes) {
  const Guard guard(mutex);
  kernels.try_emplace(function, KernelInfo{argument_bytes});
}

void enqueue(cudaStream_t stream, Task task) {
  const Guard guard(mutex);
  require_device();
  if (stream->capture) return stream->capture->tasks.push_back(std::move(task));
  stream->queue.push_back(std::move(task));
}

void require_device_range(const void* begin, size_t size) {
  const Guard guard(mutex);
  if (size > 0 && !contains_range(device_blocks, begin, size))
    fail("a range is not in device memory");
}

}  // namespace emulator

extern "C" {

void* __wrap_dlopen(const char*, int flags) { return dlopen("libemulator_cublas.so", flags); }

uint64_t emulator_get_graph_launch_count() { return graph_launches; }
uint64_t emulator_get_kernel_launch_count() { return kernel_launches; }  // excludes graph replays

const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "cudaErrorIllegalAddress" : "cudaErrorInvalidValue";
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "an illegal memory access was encountered"
                                          : "invalid argument";
}

cudaError_t cudaSetDevice(int device) {
  has_device = true;
  return device < 2 ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? 4 : kMaxSharedBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t size) {
  const Guard guard(mutex);
  require_device();
  char* block = address_space + used_bytes;
  used_bytes += get_reserved_bytes(size);
  __asan_unpoison_memory_region(block, size);
  with_device_memory([&] { std::memset(block, 0xff, size); });
  __asan_poison_memory_region(block + size, address_space + used_bytes - block - size);
  device_blocks[block] = size;
  *memory = block;
  return fault;
}

cudaError_t cudaFree(void* memory) {
  const Guard guard(mutex);
  for (cudaStream_t stream : streams) {
    if (!stream->capture) run_until(stream, UINT64_MAX);
  }
  char* block = static_cast<char*>(memory);
  const size_t size = device_blocks.extract(block).mapped(),
               skipped = -uintptr_t(block) % kHostPageBytes;
  __asan_poison_memory_region(block, std::min<size_t>(size, 1 << 20));
  if (size > skipped)
    madvise(block + skipped, (size - skipped) / kHostPageBytes * kHostPageBytes, MADV_DONTNEED);
  used_bytes = device_blocks.empty() ? kRedzoneBytes
                                     : device_blocks.rbegin()->first - address_space +
                                           get_reserved_bytes(device_blocks.rbegin()->second);
  return fault;
}

cudaError_t cudaMallocHost(void** memory, size_t size) {
  const Guard guard(mutex);
  pinned_blocks[static_cast<char*>(*memory = std::memset(std::malloc(size), 0xff, size))] = size;
  return fault;
}

cudaError_t cudaFreeHost(void* memory) {
  const Guard guard(mutex);
  pinned_blocks.erase(static_cast<char*>(memory));
  std::free(memory);
  return fault;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t size, cudaStream_t stream) {
  emulator::require_device_range(memory, size);
  emulator::enqueue(stream, [=] { std::memset(memory, value, size); });
  return fault;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const Guard guard(mutex);
  if (kind != cudaMemcpyDeviceToHost) emulator::require_device_range(to, size);
  if (kind != cudaMemcpyHostToDevice) emulator::require_device_range(from, size);
  if (kind == cudaMemcpyDeviceToHost && !contains_range(pinned_blocks, to, size)) {
    emulator::fail("a download to pageable memory would synchronize the stream");
  }
  if (kind == cudaMemcpyHostToDevice && !contains_range(pinned_blocks, from, size)) {
    const auto* bytes = static_cast<const char*>(from);
    emulator::enqueue(stream, [to, staged_bytes = std::vector(bytes, bytes + size)] {
      std::ranges::copy(staged_bytes, static_cast<char*>(to));
    });
  } else {
    emulator::enqueue(stream, [=] { std::memcpy(to, from, size); });
  }
  return fault;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  const Guard guard(mutex);
  streams.insert(*stream = new CUstream_st);
  return fault;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Guard guard(mutex);
  streams.erase(stream);
  return destroy(stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Guard guard(mutex);
  return run_until(stream, UINT64_MAX);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Guard guard(mutex);
  if (run_until(stream, stream->finished + 1)) return fault;
  return stream->queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return fault;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Guard guard(mutex);
  *event = {stream, stream->finished + stream->queue.size()};
  return fault;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Guard guard(mutex);
  return run_until(event->stream, event->after);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const Guard guard(mutex);
  stream->capture = new CUgraph_st;
  return fault;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Guard guard(mutex);
  *graph = stream->capture;
  stream->capture = nullptr;
  return fault;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new CUgraphExec_st{*graph};
  return fault;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return destroy(executable); }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const Guard guard(mutex);
  for (const Task& task : executable->tasks) emulator::enqueue(stream, task);
  ++graph_launches;
  return fault;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = 90;
  return fault;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int bytes) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return fault;
  const Guard guard(mutex);
  kernels.at(function).shared_limit = bytes;
  return bytes > kMaxSharedBytes ? cudaErrorInvalidValue : fault;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** args) {
  const Guard guard(mutex);
  const auto [argument_bytes, shared_limit] = kernels.at(function);
  const dim3 grid = config->gridDim, block = config->blockDim;
  const size_t shared_bytes = config->dynamicSmemBytes;
  if (grid.x * grid.y == 0 || grid.y > 65535 || block.x % 32 || block.x > 1024 ||
      argument_bytes > 4096 || shared_bytes > size_t(shared_limit)) {
    return cudaErrorInvalidValue;
  }
  std::vector<char*> words((argument_bytes + 7) / 8);
  std::memcpy(words.data(), args[0], argument_bytes);
  for (char* word : words) {  // Heuristic: two ints rarely resemble a heap address.
    if (uintptr_t(word) >> 44 >= 5 && uintptr_t(word) >> 47 == 0 &&
        !(word >= address_space && word < address_space + used_bytes)) {
      emulator::fail("a kernel was given a host pointer");
    }
  }
  ++kernel_launches;
  emulator::enqueue(config->stream, [=] {
    const std::unique_ptr<char[]> shared(new char[shared_bytes]);
    std::memset(shared.get(), 0xff, shared_bytes);
    emulator::run_grid(grid, block, shared.get(), reinterpret_cast<void (*)(const void*)>(function),
                       words.data());
  });
  return fault;
}
}
