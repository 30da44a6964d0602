#include "backends/cpu/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "tensor/alignment.h"

namespace tiercel::cpu {
namespace {

using namespace std::chrono_literals;

// The gaps between the loops of one step are shorter than kSpinDuration. After it, a waiting thread
// yields its core to the server's other processes, and after kYieldDuration it sleeps.
constexpr auto kSpinDuration = 30us;
constexpr auto kYieldDuration = 1ms;
constexpr size_t kMaxPrefetchBytes = 512 << 10;

// The limits of the bit fields in ChunkQueue and LoopId.
constexpr int kMaxThreadChunks = UINT8_MAX, kMaxLoopChunks = UINT16_MAX;

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

size_t validate_thread_count(int thread_count) {
  if (thread_count < 1) {
    throw std::invalid_argument("threads must be at least 1, got " + std::to_string(thread_count));
  }
  return size_t(thread_count);
}

// If so, a spinning thread would keep a thread that has work off its CPU.
bool is_oversubscribed(int thread_count) {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0 && thread_count > CPU_COUNT(&cpus);
}

}  // namespace

ThreadPool::ThreadPool(int thread_count, bool profiled)
    : thread_states_(validate_thread_count(thread_count)),
      spin_duration_(is_oversubscribed(thread_count) ? 0us : kSpinDuration) {
  if (profiled) profiler.emplace(thread_count);
  try {
    for (int thread = 1; thread < thread_count && !profiled; ++thread) {
      workers_.emplace_back(&ThreadPool::run_worker, this, thread);
    }
  } catch (...) {
    stop_workers();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop_workers(); }

void ThreadPool::stop_workers() {
  loop_.is_stopping = true;
  loop_started_.notify_sleepers();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::set_worker_affinity(int thread, const cpu_set_t& cpus) {
  if (thread == 0 || profiler) return;
  pthread_setaffinity_np(workers_[thread - 1].native_handle(), sizeof cpus, &cpus);
}

int ThreadPool::get_chunk_size(int task_count) const {
  return std::max(1, ceil_div(task_count, std::min(kMaxThreadChunks * size(), kMaxLoopChunks)));
}

// Rounding up gives the first chunk to the caller, which is the only thread that is always awake.
TaskRange ThreadPool::get_chunk_range(int chunk_count, int thread) const {
  const auto get_first_chunk = [&](int64_t index) {
    return int((chunk_count * index + size() - 1) / size());
  };
  return {get_first_chunk(thread), get_first_chunk(thread + 1)};
}

TaskRange ThreadPool::get_task_range(int task_count, int thread) const {
  const int chunk_size = get_chunk_size(task_count);
  const auto [begin, end] = get_chunk_range(ceil_div(task_count, chunk_size), thread);
  return {std::min(task_count, begin * chunk_size), std::min(task_count, end * chunk_size)};
}

bool ThreadPool::prefetch_next_lines(int thread) {
  ThreadState& state = thread_states_[thread];
  const uint8_t* start = idle_prefetch_.start.load(std::memory_order_acquire);
  if (state.prefetch_start != start) {
    const size_t task_bytes = idle_prefetch_.task_bytes.load(std::memory_order_relaxed);
    const auto [begin, end] =
        get_task_range(idle_prefetch_.task_count.load(std::memory_order_relaxed), thread);
    state.prefetch_start = start;
    state.prefetch_offset = begin * task_bytes;
    state.prefetch_end_offset = std::min(end * task_bytes, begin * task_bytes + kMaxPrefetchBytes);
  }
  if (!start || state.prefetch_offset >= state.prefetch_end_offset) return false;
  for (int line = 0; line < 16; ++line, state.prefetch_offset += 64)
    __builtin_prefetch(start + state.prefetch_offset, 0, 2);
  return true;
}

// The caller has changed the condition with a sequentially consistent store. So either it sees the
// sleeper here, or the sleeper sees the change.
void ThreadPool::Event::notify_sleepers() {
  if (sleeper_count == 0) return;
  ++epoch;
  epoch.notify_all();
}

template <class Condition>
void ThreadPool::wait_until(Event& event, int thread, Condition condition) {
  if (condition()) return;
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    for (int i = 0; i < 16; ++i) {
      if (condition()) return;
      if (!prefetch_next_lines(thread)) cpu_relax();
    }
    const auto elapsed = std::chrono::steady_clock::now() - start;
    if (elapsed > kYieldDuration) {
      ++event.sleeper_count;
      if (const int32_t epoch = event.epoch; !condition()) event.epoch.wait(epoch);
      --event.sleeper_count;
    } else if (elapsed > spin_duration_) {
      std::this_thread::yield();
    }
  }
}

void ThreadPool::run_parallel_loop(int task_count, const void* body, InvokeBody invoke_body) {
  const int chunk_size = get_chunk_size(task_count);
  LoopId id = loop_.id.load(std::memory_order_relaxed);
  ++id.generation;
  id.chunk_count = uint16_t(ceil_div(task_count, chunk_size));
  loop_.body = body, loop_.invoke_body = invoke_body;
  loop_.task_count = task_count, loop_.chunk_size = chunk_size;
  loop_.started_chunk_count += id.chunk_count;
  loop_.id = id;
  loop_started_.notify_sleepers();
  run_chunks(id, 0);
  wait_until(chunks_finished_, 0, [&] {
    uint64_t finished_count = 0;
    for (const ThreadState& state : thread_states_) finished_count += state.finished_chunk_count;
    return finished_count == loop_.started_chunk_count;
  });
}

// Runs the unclaimed chunks of `owner`, and returns whether there were any. The loop may have
// ended: every queue is then empty, or belongs to a later generation.
bool ThreadPool::drain_queue(LoopId id, int owner, int thread) {
  const TaskRange chunks = get_chunk_range(id.chunk_count, owner);
  std::atomic<ChunkQueue>& queue = thread_states_[owner].queue;
  uint64_t finished_count = 0;
  for (ChunkQueue current = queue; current.generation <= id.generation;) {
    ChunkQueue remainder = current;
    if (current.generation < id.generation)
      remainder = {id.generation, 0, uint8_t(chunks.end - chunks.begin)};
    if (remainder.begin == remainder.end) break;
    // The owner takes chunks from the front, and other threads steal from the back.
    const int chunk = chunks.begin + int(owner == thread ? remainder.begin++ : --remainder.end);
    if (!queue.compare_exchange_weak(current, remainder)) continue;
    const int first = chunk * loop_.chunk_size;
    const int end = std::min(first + loop_.chunk_size, loop_.task_count);
    for (int task = first; task < end; ++task) loop_.invoke_body(loop_.body, task, thread);
    ++finished_count;
    current = remainder;
  }
  if (finished_count == 0) return false;
  thread_states_[thread].finished_chunk_count += finished_count;
  if (thread != 0) chunks_finished_.notify_sleepers();
  return true;
}

// If every thread read every queue, a loop would move a quadratic number of cache lines. A worker
// therefore probes at powers of two, until a steal shows that the loop is unbalanced. The caller
// reads every queue, so no chunk depends on a worker.
void ThreadPool::run_chunks(LoopId id, int thread) {
  // A thread without a range would only race the owners for data that they have prefetched.
  if (const auto [begin, end] = get_chunk_range(id.chunk_count, thread); begin == end) return;
  drain_queue(id, thread, thread);
  bool is_exhaustive = thread == 0;
  for (int offset = 1; !is_exhaustive && offset < size(); offset *= 2)
    is_exhaustive = drain_queue(id, (thread + offset) % size(), thread);
  for (int offset = 1; is_exhaustive && offset < size(); ++offset)
    drain_queue(id, (thread + offset) % size(), thread);
}

void ThreadPool::run_worker(int thread) {
  for (LoopId id{};;) {
    wait_until(loop_started_, thread, [&, previous_generation = uint64_t(id.generation)] {
      id = loop_.id;
      return id.generation != previous_generation || loop_.is_stopping;
    });
    if (loop_.is_stopping) return;
    run_chunks(id, thread);
  }
}

}  // namespace tiercel::cpu
