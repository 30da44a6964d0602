#pragma once

namespace tiercel {

// A moving estimate of the probability that a draft token is accepted. The prior counts as four
// observations, and the average extends over about the last 32.
class AcceptanceRate {
 public:
  explicit AcceptanceRate(float prior) : value_(prior) {}

  float value() const { return value_; }

  void record_outcome(bool is_accepted) {
    value_ += (float(is_accepted) - value_) / divisor_;
    divisor_ += divisor_ < 32;
  }

 private:
  float value_, divisor_ = 5;
};

}  // namespace tiercel
