// A CUDA stream that replays repeated launch sequences as CUDA graphs.
#pragma once

#include <array>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <unordered_map>

#include "backends/cuda/kernels.h"
#include "backends/cuda/memory.h"

namespace tiercel::cuda {

struct Grid {
  int x, y = 1;
  int cluster_size = 1;  // blocks along x
};

// Launches are recorded into a Program and run at the next flush. The Program's bytes are the key
// of the graph cache, so the forward pass is unaware of graphs. Up to two steps may be in flight.
class Stream {
 public:
  using Shape = std::vector<uint64_t>;
  using DownloadCallback = std::function<void(const uint8_t*)>;

  // Held during graph capture. A device-wide synchronization from any thread invalidates a capture,
  // so calls that synchronize the device hold it too.
  static inline std::mutex capture_mutex;

  explicit Stream(int device);

  // Makes this stream's device current on the calling thread. Required before any other method.
  void set_device() const;

  // Waits for running work so that its memory can be freed. Ignores errors.
  void synchronize_noexcept() const noexcept;

  cudaStream_t handle() const { return stream_.get(); }
  int get_sm_count() const { return sm_count_; }

  // For a block whose static shared memory fits in the alignment of the dynamic part.
  int get_max_dynamic_shared_bytes() const { return max_shared_bytes_ - kSwizzleBytes; }

  // Whether the kernels that this device loads were compiled for sm_90a.
  bool has_wgmma() const { return has_wgmma_; }

  // The allocation is freed when the stream is destroyed.
  template <class T>
  T* allocate(size_t count) {
    return reinterpret_cast<T*>(
        allocations_.emplace_back(allocate_device_buffer(count * sizeof(T), handle())).get());
  }
  template <class T>
  const T* copy_to_device(const T* host, size_t count) {
    T* copy = host ? allocate<T>(count) : nullptr;
    if (host) upload(copy, host, count * sizeof(T));
    return copy;
  }
  MatrixView reserve_rows(ScratchBuffer& scratch, int count, int width) {
    return {scratch.reserve<float>(size_t(count) * width, handle()), size_t(width), count};
  }

  // Copies `items` to the device. The result is valid until submit(), and its address depends only
  // on the order of the calls within a step.
  template <class T>
  const DeviceList<T>* stage(std::span<const T> items) {
    return static_cast<const DeviceList<T>*>(stage(items.data(), items.size(), sizeof(T)));
  }

  // Stages a list that has only a count.
  const DeviceList<void>* stage_count(int count) {
    return static_cast<const DeviceList<void>*>(stage(nullptr, count, 0));
  }

  template <class Args>
  void launch(Kernel<Args> kernel, Grid grid, int threads, Args args, size_t shared_bytes = 0) {
    if (grid.x > 0)
      record_launch({kernel.function, nullptr, grid, threads, int(shared_bytes), 0}, args);
  }

  // Records a library call. Its launches must depend only on `args`.
  template <class Args, void (*kFunction)(const Args&, cudaStream_t)>
  void call(Args args) {
    const auto call = [](const void* erased, cudaStream_t stream) {
      kFunction(*static_cast<const Args*>(erased), stream);
    };
    record_launch({nullptr, call, {0}, 0, 0, 0}, args);
  }

  // Calls `record`, and keeps its launches as a subprogram. For a `shape` that has one, it records
  // only a reference to that, so a step's Program is a few launches long. The only lists that
  // `record` may stage are counts of `row_count`.
  void launch_cached(Shape shape, int row_count, const std::function<void()>& record);

  // Transfers are ordered after all recorded launches. `host` may be reused immediately.
  void upload(void* device, const void* host, size_t size);
  void copy(void* to, const void* from, size_t size);
  void download(const void* device, size_t size, DownloadCallback);  // wait() runs the callback

  // Waits for all recorded launches. The result is valid until the next call.
  void* download_now(const void* device, size_t size);

  bool flush_and_poll();
  void submit();
  void wait();

 private:
  // With neither a kernel nor a call, its argument points to a subprogram.
  struct Launch {
    const void* kernel;
    void (*call)(const void*, cudaStream_t);
    Grid grid;
    int threads, shared_bytes;
    int size;  // of the arguments that follow, in 64-bit words
  };
  struct Step {
    PinnedArena transfers;  // staged lists and downloads
    std::vector<std::pair<const uint8_t*, DownloadCallback>> downloads;
    UniqueHandle<cudaEvent_t, cudaEventDestroy> done;
  };
  using Program = std::vector<uint64_t>;
  struct ProgramHash {
    size_t operator()(const Program&) const;
  };

  struct Subprogram {
    Program program;
    size_t list_count;
  };

  template <class Args>
  void record_launch(Launch launch, Args& args) {
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&args);  // Padding would cause spurious graph cache misses.
#endif
    launch.size = int(sizeof args + 7) / 8;
    const size_t start = program_.size();
    program_.resize(start + sizeof launch / 8 + launch.size);
    std::memcpy(&program_[start], &launch, sizeof launch);
    std::memcpy(&program_[start + sizeof launch / 8], &args, sizeof args);
  }

  const void* stage(const void* items, size_t count, size_t item_size);
  void flush();
  void upload_lists();
  Step& get_current_step() { return steps_[submitted_step_count_ % 2]; }
  bool run_program(const Program&, bool after_kernel = false);
  void launch_kernel(const Launch&, const void* args, bool after_kernel);

  const int device_;
  int sm_count_ = 0, max_shared_bytes_ = 0;
  bool has_wgmma_ = false;
  UniqueHandle<cudaStream_t, cudaStreamDestroy> stream_;
  std::vector<DeviceBuffer> allocations_;

  Program program_;
  // A program is captured into a graph on its second occurrence.
  std::unordered_map<Program, UniqueHandle<cudaGraphExec_t, cudaGraphExecDestroy>, ProgramHash>
      graphs_;
  std::map<Shape, Subprogram> subprograms_;
  uint64_t flush_count_ = 0;
  std::map<const void*, bool> supports_pdl_;  // by kernel: whether it was compiled with PDL

  std::vector<uint8_t> staged_;
  std::vector<std::pair<size_t, int64_t>> lists_;  // offsets in staged_, and counts
  size_t uploaded_list_count_ = 0;
  ScratchBuffer items_;
  DeviceList<uint8_t>* list_headers_ = nullptr;

  PinnedArena immediate_downloads_;
  std::array<Step, 2> steps_;
  uint64_t submitted_step_count_ = 0, awaited_step_count_ = 0;
};

}  // namespace tiercel::cuda
