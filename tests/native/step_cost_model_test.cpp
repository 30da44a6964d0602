// The acceptance threshold must follow the measured cost of a draft token's row.
#include "engine/step_cost_model.h"

#include <cmath>

#include "check.h"

namespace tiercel {
namespace {

constexpr float kStepSeconds = 0.02f;

ModelWeights make_moe_weights() {
  ModelConfig config{64, 64, {}};
  config.layers.push_back(
      {.mixer = AttentionConfig{.heads = {1, 1, 64}},
       .mlp = MoeConfig{.router = {.expert_count = 64, .experts_per_token = 2}, .expert = {256}}});
  return ModelWeights(config);
}

// Records steps of one sequence that each generate one token, with 0 to `max_draft_count` drafts.
float compute_threshold(int max_draft_count, float row_seconds) {
  StepCostModel model(make_moe_weights());
  Sequence sequence;
  sequence.request.prompt.resize(256);
  model.record_step({{{&sequence, 0, 256}}}, 1, Seconds(0.1f));
  for (int index = 0; index < 200; ++index) {
    const int count = index % (max_draft_count + 1);
    const SchedulerOutput step{{{&sequence, 256, 257 + count, std::vector<int32_t>(count)}}};
    model.record_step(step, 1, Seconds(kStepSeconds + row_seconds * float(count)));
  }
  return model.get_acceptance_threshold();
}

void test_threshold_follows_measured_expert_reads() {
  // Until a draft has run, every token is assumed to select its experts independently.
  CHECK(compute_threshold(0, 0) > 0.7f);
  CHECK(compute_threshold(2, 0) < 0.11f);
  for (const float row_seconds : {0.005f, 0.015f}) {
    const float expected = row_seconds / (kStepSeconds + row_seconds);
    CHECK(std::abs(compute_threshold(2, row_seconds) - expected) < 0.03f);
  }
}

}  // namespace
}  // namespace tiercel

int main() { tiercel::test_threshold_follows_measured_expert_reads(); }
