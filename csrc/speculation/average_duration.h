#pragma once

#include <algorithm>
#include <chrono>

namespace tiercel {

using Seconds = std::chrono::duration<float>;

// The average of about the last eight durations. It is zero until one is recorded.
class AverageDuration {
 public:
  Seconds value() const { return value_; }
  bool is_measured() const { return value_.count() > 0; }

  // A run whose thread was descheduled is an outlier, so a sample counts as at most twice the mean.
  void record_sample(Seconds sample) {
    value_ += is_measured() ? (std::min(sample, 2 * value_) - value_) / 8 : sample;
  }

 private:
  Seconds value_{0};
};

}  // namespace tiercel
