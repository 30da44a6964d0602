// Background requests yield to foreground requests, in one scheduler and between engines.
#include <map>

#include "check.h"
#include "engine/background_throttle.h"
#include "scheduler/scheduler.h"

namespace tiercel {
namespace {

constexpr uint32_t kForeground = 1, kBackground = kFirstBackgroundTenant + 1;
constexpr int kMaxSequences = 8, kStepTokens = 128, kBackgroundTokens = 2;

class LoadDriver {
 public:
  explicit LoadDriver(int page_count) : scheduler({page_count, 4, kStepTokens, kMaxSequences}) {}

  void submit_requests(uint32_t tenant, int count, int prompt_length, int max_tokens) {
    for (; count > 0; --count) {
      Request request;
      request.id = next_id_++;
      request.prompt.assign(prompt_length, int32_t(next_id_));
      request.max_tokens = max_tokens;
      request.tenant = tenant;
      scheduler.add_request(request);
    }
  }

  // Returns the step's token count for each tenant.
  std::map<uint32_t, int> run_step() {
    std::map<uint32_t, int> token_counts;
    const SchedulerOutput step =
        scheduler.schedule_step(kBackgroundTokens * kBackgroundShareDivisor);
    for (const ScheduledChunk& chunk : step.chunks) {
      token_counts[chunk.sequence->request.tenant] += chunk.token_count();
      if (chunk.end == chunk.sequence->length()) scheduler.accept_token(*chunk.sequence, 0);
    }
    scheduler.commit_step(step);
    return token_counts;
  }

  Scheduler scheduler;

 private:
  uint64_t next_id_ = 0;
};

void test_background_alone_fills_every_step() {
  LoadDriver driver(1000);
  driver.submit_requests(kBackground, 20, 100, 50);
  for (int step = 0; step < 6; ++step) CHECK(driver.run_step()[kBackground] == kStepTokens);
}

void test_foreground_burst_starts_in_the_next_step() {
  LoadDriver driver(1000);
  driver.submit_requests(kBackground, 20, 4, 100);
  driver.run_step();
  driver.submit_requests(kForeground, 3, 10, 5);
  CHECK(driver.run_step()[kForeground] == 30);
  CHECK(driver.scheduler.preemption_count() == 3);
  for (int step = 0; step < 4; ++step) {
    auto token_counts = driver.run_step();
    CHECK(token_counts[kForeground] == 3 && token_counts[kBackground] == kBackgroundTokens);
  }
  CHECK(!driver.scheduler.has_foreground());
  CHECK(driver.run_step()[kBackground] >= kMaxSequences);
}

void test_foreground_prefill_gets_the_whole_step() {
  LoadDriver driver(1000);
  driver.submit_requests(kBackground, 2, 1000, 1);
  driver.run_step();
  driver.submit_requests(kForeground, 1, 3 * kStepTokens, 1);
  for (int step = 0; step < 3; ++step) CHECK(driver.run_step()[kForeground] == kStepTokens);
}

void test_older_background_is_preempted_when_pages_run_out() {
  LoadDriver driver(24);
  driver.submit_requests(kBackground, 2, 16, 70);
  driver.run_step();
  driver.submit_requests(kForeground, 1, 1, 80);
  for (int step = 0; step < 80; ++step) CHECK(driver.run_step()[kForeground] == 1);
  CHECK(driver.scheduler.preemption_count() >= 2);
}

void test_background_never_preempts_foreground() {
  LoadDriver driver(1000);
  driver.submit_requests(kForeground, kMaxSequences, 1, 10);
  driver.run_step();
  driver.submit_requests(kBackground, 1, 1, 1);
  for (int step = 1; step < 10; ++step) CHECK(driver.run_step()[kForeground] == kMaxSequences);
}

void test_engine_pauses_only_while_another_has_foreground_requests() {
  using Clock = BackgroundThrottle::Clock;
  BackgroundThrottle throttle, other;
  const auto is_paused = [&] { return throttle.get_delay() > Clock::duration::zero(); };
  throttle.record_step(Clock::now() - std::chrono::minutes(1));
  CHECK(!is_paused());
  other.set_has_foreground(true);
  CHECK(is_paused());
  throttle.set_has_foreground(true);
  CHECK(!is_paused());
  throttle.set_has_foreground(false);
  other.set_has_foreground(false);
  CHECK(!is_paused());
}

}  // namespace
}  // namespace tiercel

int main() {
  using namespace tiercel;
  test_background_alone_fills_every_step();
  test_foreground_burst_starts_in_the_next_step();
  test_foreground_prefill_gets_the_whole_step();
  test_older_background_is_preempted_when_pages_run_out();
  test_background_never_preempts_foreground();
  test_engine_pauses_only_while_another_has_foreground_requests();
}
