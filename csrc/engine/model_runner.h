// Executes the steps that the scheduler produces, and converts their results to EngineOutputs.
#pragma once

#include <optional>

#include "engine/batch_builder.h"
#include "engine/engine_output.h"
#include "engine/step_cost_model.h"
#include "model/transformer.h"
#include "speculation/mtp_draft_model.h"
#include "speculation/speculator.h"
#include "speculation/standalone_draft_model.h"

namespace tiercel {

struct EngineConfig {
  int max_model_len;  // The KV cache must hold one sequence of this length.
  int page_count;
  int max_num_batched_tokens;
  int max_num_seqs;
  bool speculation = true;
  int state_slot_count = 0;   // for running sequences and snapshots; 0 without recurrent layers
  int draft_token_count = 0;  // from a draft model, per sequence and step; 0 adapts it
};

struct StepStats {
  uint64_t num_steps = 0, num_batched_tokens = 0;
  uint64_t num_overlapped_steps = 0;  // that started before the previous step's tokens were known
  uint64_t num_draft_tokens = 0, num_accepted_tokens = 0;
  uint64_t num_draft_model_rows = 0;  // that a draft model computed to propose tokens
};

// Only the step thread may call a method other than weights() and backend().
class ModelRunner {
 public:
  ModelRunner(std::unique_ptr<Backend>, ModelWeights, const EngineConfig&,
              std::optional<DraftModelSpec>, Scheduler&, BitmaskThreadPool&);

  const ModelWeights& weights() const { return transformer_.weights(); }
  Backend& backend() const { return *backend_; }
  const StepStats& stats() const { return stats_; }
  bool has_step_in_flight() const { return in_flight_.has_value(); }

  // Schedules and launches a step, or completes one, or both. An asynchronous backend is left with
  // a step in flight, so that the next call can launch another before that one ends. Returns false
  // if there was nothing to do.
  bool execute_step(std::vector<EngineOutput>& outputs);

  // Waits for the step in flight, if there is one, and commits it.
  void complete_step(std::vector<EngineOutput>& outputs);

 private:
  using Clock = std::chrono::steady_clock;

  // A step that has been submitted to the backend.
  struct InFlightStep {
    SchedulerOutput step;
    std::vector<LogitRow> logit_rows;
    std::vector<Sample> samples;  // by logit row
    Clock::time_point start_time;
  };

  std::unique_ptr<ModelProposer> make_model_proposer(const EngineConfig&,
                                                     std::optional<DraftModelSpec>);
  SchedulerOutput schedule_step();
  void add_drafts(SchedulerOutput&);
  DraftContext make_draft_context(const SchedulerOutput&) const;
  void launch_step(SchedulerOutput, std::vector<EngineOutput>& outputs);
  void sample_tokens(InFlightStep&);
  std::vector<int32_t> list_sampled_tokens(const InFlightStep&) const;
  void attach_bitmasks(InFlightStep&, int first_row, std::span<SampleTask>);
  void process_outputs(std::vector<EngineOutput>& outputs, SchedulerOutput* next_step);
  int accept_samples(InFlightStep&, std::vector<EngineOutput>& outputs);
  void accept_pooled_output(const ScheduledChunk&, std::vector<EngineOutput>& outputs);
  void advance_grammar(Sequence&, const DraftContext&);

  const std::unique_ptr<Backend> backend_;
  Transformer transformer_;
  const BatchBuilder batch_builder_;
  StepCostModel cost_model_;
  Scheduler& scheduler_;
  BitmaskThreadPool& bitmask_pool_;
  std::optional<Speculator> speculator_;
  MtpDraftModel* mtp_model_ = nullptr;  // `speculator_` owns it.
  std::optional<InFlightStep> in_flight_;
  StepStats stats_;
  Clock::time_point last_completion_time_;
};

}  // namespace tiercel
