// One model's step loop, on its own thread.
#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <variant>
#include <vector>

#include "engine/background_throttle.h"
#include "engine/event_fd.h"
#include "engine/model_runner.h"

namespace tiercel {

struct EngineStats : StepStats {
  int num_running = 0, num_waiting = 0;
  int num_used_pages = 0;  // referenced by a sequence, and so not evictable
  uint64_t num_preemptions = 0;
  double step_seconds = 0;  // how long the current step has run; 0 when idle
};

// Any thread may call any method. Only add_lora_weights() waits for a step.
class Engine {
 public:
  Engine(std::unique_ptr<Backend>, ModelWeights, const EngineConfig&,
         std::optional<DraftModelSpec> draft = {});
  ~Engine();

  // Reduces max_tokens to fit max_model_len. Throws std::invalid_argument.
  void submit_request(Request);
  void cancel_request(uint64_t id);

  const ModelWeights& weights() const { return runner_.weights(); }

  // Packs an adapter's weights for `matrix`, which is one of weights(), between two steps.
  void add_lora_weights(LoraAdapter&, const Linear& matrix, const LoraWeights&);

  // It is readable when an output's FlushPolicy requires a flush, or when the step loop has failed.
  int get_file_descriptor() const { return event_fd_.get_file_descriptor(); }

  // If the step loop has failed, rethrows its exception.
  std::vector<EngineOutput> drain_outputs();

  EngineStats get_stats() const;

 private:
  using Clock = std::chrono::steady_clock;
  using Command = std::variant<Request, uint64_t>;  // a request to add, or the ID of one to cancel

  void run_step_loop();
  void apply_commands(std::vector<Command>);
  bool wait_for_work(std::vector<EngineOutput>& outputs, bool is_blocked);
  void flush_outputs();
  void publish_outputs(std::vector<EngineOutput>& outputs);
  void on_bitmask_ready();

  const EngineConfig config_;

  mutable std::mutex mutex_;  // guards this group of members
  std::condition_variable work_available_;
  EventFd event_fd_;
  std::vector<Command> commands_;
  int queued_request_count_ = 0;  // submitted, but not yet added to the scheduler
  std::vector<EngineOutput> outputs_;
  FlushPolicy flush_policy_ = FlushPolicy::kWithNextFlush;  // the strictest since the last flush
  Clock::time_point last_flush_time_;
  EngineStats stats_;
  std::optional<Clock::time_point> step_start_time_;
  std::exception_ptr exception_;
  uint32_t adapter_count_ = 0;
  bool has_new_bitmask_ = false;
  bool is_stopping_ = false;

  // Only the step thread uses these.
  BitmaskThreadPool bitmask_pool_{[this] { on_bitmask_ready(); }};
  BackgroundThrottle throttle_;
  Scheduler scheduler_;
  ModelRunner runner_;
  std::thread thread_;
};

}  // namespace tiercel
