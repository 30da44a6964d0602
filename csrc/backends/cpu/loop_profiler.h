// Times a thread pool's loops on one thread, and simulates their duration on `thread_count`
// threads.
#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

namespace tiercel::cpu {

struct LoopStats {
  int64_t loop_count = 0, task_count = 0;
  int64_t barrier_count = 0;  // the loops that involve other threads
  double serial_seconds = 0;  // outside any loop, since the previous loop ended
  double work_seconds = 0;    // the sum of the tasks' durations
  double span_seconds = 0;    // the duration if each task runs on the first idle thread
};

class LoopProfiler {
 public:
  explicit LoopProfiler(int thread_count) : busy_seconds_(thread_count) {}

  // Runs every task on the calling thread.
  template <class Body>
  void run_serially(std::string_view name, int task_count, const Body& body) {
    LoopStats& stats = stats_[name];
    stats.serial_seconds += restart_timer(), stats.loop_count += 1, stats.task_count += task_count;
    stats.barrier_count += task_count > 1 && busy_seconds_.size() > 1;
    std::ranges::fill(busy_seconds_, 0);
    for (int task = 0; task < task_count; ++task) {
      body(task, 0);
      const double seconds = restart_timer();
      stats.work_seconds += seconds, *std::ranges::min_element(busy_seconds_) += seconds;
    }
    stats.span_seconds += std::ranges::max(busy_seconds_);
    restart_timer();
  }

  std::map<std::string_view, LoopStats> drain_stats() {
    restart_timer();
    return std::exchange(stats_, {});
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Returns the seconds since the previous call.
  double restart_timer() {
    const Clock::time_point start = std::exchange(timer_start_, Clock::now());
    return std::chrono::duration<double>(timer_start_ - start).count();
  }

  std::vector<double> busy_seconds_;
  std::map<std::string_view, LoopStats> stats_;
  Clock::time_point timer_start_ = Clock::now();
};

}  // namespace tiercel::cpu
