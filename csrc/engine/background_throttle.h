// Makes an engine that has only background requests yield to the other engines of the process.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <utility>

#include "scheduler/request.h"

namespace tiercel {

// Engines take turns on a device one step at a time, so without a pause, each token of another
// model would wait for a full step of background work. Only the engine's step thread may call this.
class BackgroundThrottle {
 public:
  using Clock = std::chrono::steady_clock;

  void set_has_foreground(bool value) {
    foreground_engine_count_ += int(value) - int(std::exchange(has_foreground_, value));
  }

  void record_step(Clock::time_point start_time) {
    next_step_time_ = start_time + kBackgroundShareDivisor * (Clock::now() - start_time);
  }

  // Returns how long to wait before calling this again, or zero if the next step may start.
  Clock::duration get_delay() const {
    if (has_foreground_ || foreground_engine_count_ == 0) return {};
    return std::clamp<Clock::duration>(next_step_time_ - Clock::now(), {}, kPollInterval);
  }

 private:
  static constexpr std::chrono::milliseconds kPollInterval{10};
  static inline std::atomic<int> foreground_engine_count_ = 0;

  bool has_foreground_ = false;
  Clock::time_point next_step_time_;
};

}  // namespace tiercel
