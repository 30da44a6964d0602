#include "engine/step_cost_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "speculation/draft_proposer.h"

namespace tiercel {
namespace {

constexpr float kDefaultAcceptanceThreshold = 0.25f;

// The measured time of an extra row covers about the last 64 decode steps. The estimate from the
// sizes of the experts counts as kPriorRowCount measured rows.
constexpr float kExtraRowDecay = 1 - 1.0f / 64, kPriorRowCount = 2;

// A token without logits skips lm_head, and the layers that only read other layers' KV.
float compute_logit_cost_ratio(const ParameterCounts& layers, double lm_head_parameters) {
  const double active = layers.dense + layers.active_experts;
  return float((active + lm_head_parameters) / (active - layers.output_only));
}

}  // namespace

StepCostModel::StepCostModel(const ModelWeights& weights)
    : layer_parameters_(count_layer_parameters(weights)),
      lm_head_parameters_(double(weights.lm_head.rows) * weights.lm_head.columns),
      logit_cost_ratio_(compute_logit_cost_ratio(layer_parameters_, lm_head_parameters_)) {}

// This assumes that tokens select their experts uniformly and independently.
float StepCostModel::estimate_extra_read_fraction(int token_count) const {
  const auto [dense, experts, active_experts, output_only] = layer_parameters_;
  if (experts == 0) return 0;
  const double unread_fraction = std::pow(1 - active_experts / experts, token_count);
  return float(active_experts * unread_fraction /
               (dense + lm_head_parameters_ + experts * (1 - unread_fraction)));
}

void StepCostModel::record_step(const SchedulerOutput& step, int generated_count,
                                Seconds duration) {
  const int token_count = step.count_tokens();
  const bool is_decode = step.is_decode_only();
  if (token_count >= kMinComputeBoundTokens) {
    batched_token_time_.record_sample(duration / token_count * (is_decode ? 1 : logit_cost_ratio_));
  }
  if (!is_decode || generated_count == 0) return;
  const float weight = decode_step_time_.is_measured() ? 1.0f / 8 : 1;
  generated_count_ += (float(generated_count) - generated_count_) * weight;
  decode_step_time_.record_sample(duration);
  measure_extra_rows({int(step.chunks.size()), token_count, duration});
}

// Consecutive steps have nearly the same contexts and machine load, so their durations differ by
// the cost of their draft rows. In a mixture of experts, that includes reading more experts.
void StepCostModel::measure_extra_rows(const DecodeStep& step) {
  extra_row_time_ *= kExtraRowDecay;
  extra_row_count_ *= kExtraRowDecay;
  DecodeStep smaller = std::exchange(previous_step_, step), larger = step;
  if (smaller.sequence_count != larger.sequence_count) return;
  if (smaller.token_count > larger.token_count) std::swap(smaller, larger);
  const float row_count = float(larger.token_count - smaller.token_count);
  // A row costs at most a whole step, so a larger difference is an outlier.
  const Seconds limit = std::min(smaller.duration, larger.duration) * row_count;
  extra_row_time_ += std::clamp(larger.duration - smaller.duration, -limit, limit);
  extra_row_count_ += row_count;
}

int StepCostModel::estimate_prefill_tokens(Seconds duration) const {
  return int(std::min(1e6f, duration / batched_token_time_.value() * logit_cost_ratio_));
}

float StepCostModel::get_acceptance_threshold() const {
  if (!batched_token_time_.is_measured() || !decode_step_time_.is_measured()) {
    return kDefaultAcceptanceThreshold;
  }
  const Seconds prior =
      decode_step_time() * estimate_extra_read_fraction(previous_step_.token_count);
  const Seconds extra_row_time =
      (extra_row_time_ + prior * kPriorRowCount) / (extra_row_count_ + kPriorRowCount);
  const Seconds row_time = std::max(batched_token_time_.value(), extra_row_time);
  return std::clamp(row_time / get_generated_token_time(), 0.1f, 0.9f);
}

}  // namespace tiercel
