// The thread pool, and the placement of its threads and of memory by NUMA node.
#include "backends/cpu/thread_pool.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <latch>
#include <stdexcept>

#include "backends/cpu/buffer.h"
#include "backends/cpu/numa.h"
#include "check.h"

namespace tiercel::cpu {
namespace {

using namespace std::chrono_literals;

// The counts are not atomic, so ThreadSanitizer also checks the ordering between loops.
void test_each_task_runs_once(int thread_count) {
  ThreadPool pool(thread_count, false);
  for (int round = 0; round < 60; ++round) {
    // The last two have chunks of several tasks.
    for (const int task_count : {0, 1, 2, round, 255 * thread_count + 1, round ? 3 : 70'001}) {
      std::vector<int> run_counts(task_count), thread_task_counts(thread_count);
      pool.run("test", task_count,
               [&](int task, int thread) { ++run_counts[task], ++thread_task_counts.at(thread); });
      CHECK(std::ranges::count(run_counts, 1) == task_count);
    }
    if (round % 20 == 0) std::this_thread::sleep_for(5ms);  // The workers go to sleep.
  }
}

void test_ranges_partition_tasks(int thread_count) {
  const ThreadPool pool(thread_count, /*profiled=*/true);
  for (const int task_count : {1, 15, 1000, 1'000'003}) {
    int end = 0;
    for (int thread = 0; thread < thread_count; ++thread) {
      const TaskRange range = pool.get_task_range(task_count, thread);
      CHECK(range.begin == end && range.end >= end + (thread == 0));
      end = range.end;
    }
    CHECK(end == task_count);
  }
}

// One task lasts until all others have finished, so the rest of its range must be stolen. It then
// lasts long enough for the caller to go to sleep.
void test_blocked_thread_does_not_delay_its_range(int thread_count) {
  ThreadPool pool(thread_count, false);
  const int task_count = 10 * thread_count;
  for (const int blocked_task : {0, 10, task_count - 10}) {
    std::latch other_tasks(task_count - 1);
    bool has_finished = false;
    pool.run("test", task_count, [&](int task, int) {
      if (task != blocked_task) return other_tasks.count_down();
      other_tasks.wait();
      std::this_thread::sleep_for(5ms);
      has_finished = true;
    });
    CHECK(has_finished);
  }
}

std::vector<int> list_usable_cpus() {
  cpu_set_t set;
  CHECK(sched_getaffinity(0, sizeof set, &set) == 0);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

// Node 900 does not exist, so the kernel rejects the migrations to it.
void test_numa_placement() {
  const std::vector<int> cpus = list_usable_cpus(), first{cpus.front()}, last{cpus.back()};
  ThreadPool pool(4, false);
  const NumaPlacement numa({{0, first, 3}, {900, last, 1}}, pool);
  std::vector<std::vector<int>> thread_cpus(4);
  std::latch all_threads(4);
  pool.run("test", 4, [&](int, int thread) {
    thread_cpus[thread] = list_usable_cpus();
    all_threads.arrive_and_wait();
  });
  CHECK((thread_cpus == std::vector{cpus, first, first, last}));

  constexpr size_t kMib = 1 << 20;
  const auto find_node = [&](size_t mib) { return numa.find_node(mib * kMib, kMib, 33 * kMib); };
  for (size_t mib = 2; mib < 32; ++mib) CHECK(find_node(mib) == (mib < 24 ? 0 : 900));
  // A huge page that two matrices share has the same node for both.
  CHECK(find_node(32) == numa.find_node(33 * kMib, 33 * kMib, 99 * kMib));
  CHECK(numa.find_node(kMib, kMib, kMib + 9) != numa.find_node(3 * kMib, 3 * kMib, 3 * kMib + 9));

  const Buffer<uint8_t> buffer(8 * kMib);
  const std::span memory(buffer.data(), 8 * kMib);
  numa.interleave_memory(memory);
  int policy = 0;  // A container may forbid these system calls.
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0L, memory.data(), long(MPOL_F_ADDR)) == 0)
    CHECK(policy == MPOL_INTERLEAVE);
  std::ranges::fill(memory, 7);
  numa.distribute_weights(memory.subspan(100));
  CHECK(std::memcmp(memory.data(), std::vector<uint8_t>(8 * kMib, 7).data(), 8 * kMib) == 0);
}

void test_rejects_invalid_numa_nodes() {
  ThreadPool pool(2, /*profiled=*/true);
  for (const NumaNode& node : {NumaNode{0, {0}, 3}, {-1, {0}, 2}, {1024, {0}, 2}, {0, {0}, 0}}) {
    bool has_thrown = false;
    try {
      NumaPlacement({node}, pool);
    } catch (const std::invalid_argument&) {
      has_thrown = true;
    }
    CHECK(has_thrown);
  }
}

}  // namespace
}  // namespace tiercel::cpu

int main() {
  using namespace tiercel::cpu;
  for (const int thread_count : {2, 3, 16}) {
    test_each_task_runs_once(thread_count);
    test_blocked_thread_does_not_delay_its_range(thread_count);
  }
  for (const int thread_count : {1, 2, 16, 300, 4096}) test_ranges_partition_tasks(thread_count);
  test_numa_placement();
  test_rejects_invalid_numa_nodes();
}
