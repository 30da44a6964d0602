// A work-stealing thread pool for short parallel loops, on cores that other processes also use.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

#include "backends/cpu/loop_profiler.h"

namespace tiercel::cpu {

// Adjacent cache lines are fetched in pairs, so data of different threads is this far apart.
inline constexpr size_t kFalseSharingBytes = 128;

struct TaskRange {
  int begin, end;
};

// Each thread starts on its own contiguous range of tasks, which keeps its memory access
// sequential, and then steals from the other ranges. That also balances cores of unequal speed. A
// loop waits for tasks, not for threads, so a thread that is asleep or preempted between tasks does
// not delay it.
//
// No cache line is updated by every thread. The caller starts a loop by writing one line, each
// thread counts its tasks in a line of its own, and the caller adds up those counts.
class ThreadPool {
 public:
  // A profiled pool partitions work for `thread_count` threads, but runs it all on the calling
  // thread.
  ThreadPool(int thread_count, bool profiled);
  ~ThreadPool();

  std::optional<LoopProfiler> profiler;

  int size() const { return int(thread_states_.size()); }

  // Restricts a worker to `cpus`, if the system permits. Does nothing for thread 0.
  void set_worker_affinity(int thread, const cpu_set_t& cpus);

  // Returns the tasks that `thread` runs, in order, unless another thread steals them.
  TaskRange get_task_range(int task_count, int thread) const;

  // Sets the memory that waiting threads prefetch, for a loop whose task i reads `task_bytes` at
  // start + i * task_bytes. It is never dereferenced, and `start` may be null.
  void set_idle_prefetch(const uint8_t* start, size_t task_bytes, int task_count) {
    idle_prefetch_.task_bytes.store(task_bytes, std::memory_order_relaxed);
    idle_prefetch_.task_count.store(task_count, std::memory_order_relaxed);
    idle_prefetch_.start.store(start, std::memory_order_release);
  }

  // Calls body(task, thread) for every task in [0, task_count). The caller runs as thread 0. Only
  // one thread may call this at a time, and `body` must not throw.
  template <class Body>
  void run(std::string_view name, int task_count, const Body& body) {
    if (profiler) return profiler->run_serially(name, task_count, body);
    if (task_count <= 1 || size() == 1) {
      for (int task = 0; task < task_count; ++task) body(task, 0);
      return;
    }
    run_parallel_loop(task_count, &body, [](const void* erased_body, int task, int thread) {
      (*static_cast<const Body*>(erased_body))(task, thread);
    });
  }

 private:
  using InvokeBody = void (*)(const void* body, int task, int thread);

  // Threads claim chunks of consecutive tasks. A chunk is one task, except in a very long loop.
  struct LoopId {
    uint64_t generation : 48, chunk_count : 16;
  };

  // The unclaimed part of one thread's range of chunks, relative to the range's start. A queue of
  // an earlier generation stands for the whole range, so starting a loop writes to no queue.
  struct ChunkQueue {
    uint64_t generation : 48, begin : 8, end : 8;
  };

  struct alignas(kFalseSharingBytes) ThreadState {
    std::atomic<ChunkQueue> queue;
    std::atomic<uint64_t> finished_chunk_count;  // in all loops; written only by this thread
    // These are accessed only by this thread.
    alignas(kFalseSharingBytes) const uint8_t* prefetch_start = nullptr;
    size_t prefetch_offset = 0, prefetch_end_offset = 0;
  };

  // Lets threads sleep until a condition changes. A notification without sleepers is one load.
  struct alignas(kFalseSharingBytes) Event {
    std::atomic<int32_t> sleeper_count, epoch;

    void notify_sleepers();
  };

  int get_chunk_size(int task_count) const;
  TaskRange get_chunk_range(int chunk_count, int thread) const;
  bool prefetch_next_lines(int thread);
  template <class Condition>
  void wait_until(Event&, int thread, Condition);
  void run_parallel_loop(int task_count, const void* body, InvokeBody);
  bool drain_queue(LoopId, int owner, int thread);
  void run_chunks(LoopId, int thread);
  void run_worker(int thread);
  void stop_workers();

  std::vector<ThreadState> thread_states_;
  std::vector<std::thread> workers_;
  const std::chrono::microseconds spin_duration_;

  struct alignas(kFalseSharingBytes) {
    std::atomic<LoopId> id;
    std::atomic<bool> is_stopping;
    // A worker reads these only after it claims a chunk, when the loop cannot have ended.
    const void* body = nullptr;
    InvokeBody invoke_body = nullptr;
    int task_count = 0, chunk_size = 0;
    uint64_t started_chunk_count = 0;  // in all loops; accessed only by the caller
  } loop_;

  struct alignas(kFalseSharingBytes) {
    std::atomic<const uint8_t*> start;
    std::atomic<size_t> task_bytes;
    std::atomic<int> task_count;
  } idle_prefetch_;

  Event loop_started_, chunks_finished_;
};

}  // namespace tiercel::cpu
