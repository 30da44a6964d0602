// Computes token bitmasks off the step thread, so that a slow grammar delays only its own sequence.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "grammar/grammar_state.h"

namespace tiercel {

class BitmaskThreadPool {
 public:
  // `on_ready` is called on a pool thread each time a GrammarState becomes ready.
  explicit BitmaskThreadPool(std::function<void()> on_ready) : on_ready_(std::move(on_ready)) {}
  ~BitmaskThreadPool();

  // The state must be ready. It becomes ready again when its matcher has consumed `tokens`.
  void submit_tokens(std::shared_ptr<GrammarState>, std::span<const int32_t> tokens, DraftHint);

  // Returns false if the state is not ready at `deadline`.
  bool wait_until_ready(const GrammarState&, std::chrono::steady_clock::time_point deadline);

 private:
  struct Job {
    std::shared_ptr<GrammarState> state;
    std::vector<int32_t> tokens;
    DraftHint hint;
  };

  void run_worker();

  const std::function<void()> on_ready_;
  std::mutex mutex_;
  std::condition_variable job_queued_, job_finished_;
  std::deque<Job> jobs_;
  std::vector<std::thread> threads_;  // Another starts whenever a job would have to wait.
  size_t busy_thread_count_ = 0;
  bool is_stopping_ = false;
};

}  // namespace tiercel
