#include "grammar/bitmask_thread_pool.h"

#include <pthread.h>

#include <stdexcept>

namespace tiercel {

BitmaskThreadPool::~BitmaskThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  job_queued_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void BitmaskThreadPool::submit_tokens(std::shared_ptr<GrammarState> state,
                                      std::span<const int32_t> tokens, DraftHint hint) {
  state->is_ready = false;
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back({std::move(state), {tokens.begin(), tokens.end()}, std::move(hint)});
    if (busy_thread_count_ + jobs_.size() > threads_.size()) {
      threads_.emplace_back(&BitmaskThreadPool::run_worker, this);
    }
  }
  job_queued_.notify_one();
}

bool BitmaskThreadPool::wait_until_ready(const GrammarState& state,
                                         std::chrono::steady_clock::time_point deadline) {
  if (state.is_ready) return true;
  std::unique_lock lock(mutex_);
  return job_finished_.wait_until(lock, deadline, [&] { return state.is_ready.load(); });
}

void BitmaskThreadPool::run_worker() {
  pthread_setname_np(pthread_self(), "tiercel-grammar");
  for (;;) {
    std::unique_lock lock(mutex_);
    job_queued_.wait(lock, [&] { return is_stopping_ || !jobs_.empty(); });
    if (is_stopping_) return;
    const Job job = std::move(jobs_.front());
    jobs_.pop_front();
    ++busy_thread_count_;
    lock.unlock();
    try {
      job.state->matcher->consume_tokens(job.tokens, job.hint);
    } catch (const std::exception& error) {
      job.state->error = error.what();
    }
    lock.lock();
    --busy_thread_count_;
    job.state->is_ready = true;
    lock.unlock();
    job_finished_.notify_all();
    on_ready_();
  }
}

}  // namespace tiercel
