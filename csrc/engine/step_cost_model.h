// Estimates from measured step times what an extra token in a step costs on this device.
#pragma once

#include "model/weights.h"
#include "scheduler/scheduler_output.h"
#include "speculation/average_duration.h"

namespace tiercel {

class StepCostModel {
 public:
  explicit StepCostModel(const ModelWeights&);

  void record_step(const SchedulerOutput&, int generated_count, Seconds duration);

  // Records the time that proposing the draft tokens of one decode step took. More than a step's
  // time means that a draft model computed a prompt, which later steps do not repeat.
  void record_drafting(Seconds duration) {
    drafting_time_ += (std::min(duration, decode_step_time()) - drafting_time_) / 8;
  }

  // Returns how many prefill tokens a step can compute in `duration`. Until a compute-bound step
  // has been measured, this exceeds any batch.
  int estimate_prefill_tokens(Seconds duration) const;

  // Returns the acceptance probability at which a draft token saves as much time as its row costs.
  float get_acceptance_threshold() const;

  Seconds decode_step_time() const { return decode_step_time_.value(); }

  // Returns the time of decode steps and their drafting, divided by the tokens that they generate.
  Seconds get_generated_token_time() const {
    return (decode_step_time() + drafting_time_) / generated_count_;
  }

 private:
  struct DecodeStep {
    int sequence_count = 0, token_count = 0;
    Seconds duration{0};
  };

  void measure_extra_rows(const DecodeStep&);

  // Returns the weights that one more token would add to a step, as a fraction of those it reads.
  float estimate_extra_read_fraction(int token_count) const;

  const ParameterCounts layer_parameters_;
  const double lm_head_parameters_;
  const float logit_cost_ratio_;  // the cost of a token with logits over that of one without

  AverageDuration batched_token_time_;  // of a token with logits, in a compute-bound step
  AverageDuration decode_step_time_;

  // Moving averages over decode steps. They vary too widely between steps for AverageDuration.
  Seconds drafting_time_{0};
  float generated_count_ = 1;

  // Decaying sums of the differences between consecutive decode steps with equally many sequences.
  DecodeStep previous_step_;
  Seconds extra_row_time_{0};
  float extra_row_count_ = 0;
};

}  // namespace tiercel
