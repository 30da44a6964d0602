// Which snapshots of recurrent state the scheduler takes and evicts, measured in computed tokens.
#include <numeric>

#include "check.h"
#include "scheduler/scheduler.h"

namespace tiercel {
namespace {

using Tokens = std::vector<int32_t>;

constexpr int kReplyLength = 40, kHeaderLength = 5;
constexpr int32_t kReplyToken = 0;

Tokens operator+(Tokens a, const Tokens& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

// Returns tokens that no other call returns.
Tokens make_text(int length) {
  static int32_t next_token = 1;
  Tokens tokens(length);
  std::iota(tokens.begin(), tokens.end(), next_token);
  next_token += length;
  return tokens;
}

class Driver {
 public:
  explicit Driver(int slot_count)
      : scheduler({.page_count = 2000,
                   .page_size = kPageSize,
                   .max_num_batched_tokens = 256,
                   .max_num_seqs = 32,
                   .state = {slot_count}}) {}

  uint64_t submit_request(Tokens prompt, std::vector<int> hints = {}, uint32_t tenant = 0) {
    Request request;
    request.id = next_id_;
    request.prompt = std::move(prompt);
    request.max_tokens = kReplyLength + 1;  // The last token is never computed.
    request.tenant = tenant;
    request.snapshot_hints = std::move(hints);
    scheduler.add_request(std::move(request));
    return next_id_++;
  }

  // Returns the number of prompt tokens that were computed.
  int run_steps(int max_steps = INT32_MAX) {
    int prefill_count = 0;
    for (; !scheduler.is_idle() && max_steps > 0; --max_steps) {
      SchedulerOutput step = scheduler.schedule_step();
      scheduler.plan_state_tasks(step);
      for (const ScheduledChunk& chunk : step.chunks) {
        if (!chunk.is_decode()) {
          prefill_count += chunk.token_count();
        } else {  // A decode without drafts updates its slot in place, and uses no log.
          const StateTask& task = *chunk.state_task;
          CHECK(task.store_count == 1 && task.source_slot == task.commit().slot);
          CHECK(task.source_position == task.begin && task.commit().position == task.end);
        }
        if (chunk.end == chunk.sequence->length())
          scheduler.accept_token(*chunk.sequence, kReplyToken);
      }
      scheduler.commit_step(step);
    }
    return prefill_count;
  }

  int run_request(Tokens prompt, std::vector<int> hints = {}, uint32_t tenant = 0) {
    submit_request(std::move(prompt), std::move(hints), tenant);
    return run_steps();
  }

  Scheduler scheduler;

 private:
  uint64_t next_id_ = 0;
};

void test_next_turn_resumes_after_the_reply() {
  Driver driver(3);
  Tokens history = make_text(300);
  driver.run_request(history);
  for (int turn = 0; turn < 10; ++turn) {
    history = history + Tokens(kReplyLength, kReplyToken) + make_text(50);
    CHECK(driver.run_request(history) == 50);
  }
}

// Sixteen conversations behind one system prompt advance together, and each reply is rewritten.
void test_rewritten_turns_resume_at_their_hints() {
  constexpr int kSystemLength = 700, kMessageLength = 50, kRewrittenLength = 20;
  Driver driver(64);
  std::vector<Tokens> histories(16, make_text(kSystemLength));
  for (int turn = 0; turn < 10; ++turn) {
    for (Tokens& history : histories) {
      history = history + make_text(kMessageLength);
      driver.submit_request(history + make_text(kHeaderLength),
                            {kSystemLength, int(history.size())});
      history = history + make_text(kRewrittenLength);
    }
    const int new_count = kMessageLength + kHeaderLength + (turn > 0 ? kRewrittenLength : 0);
    CHECK(driver.run_steps() == 16 * new_count + (turn == 0 ? kSystemLength : 0));
  }
  const Tokens system_prompt(histories[0].begin(), histories[0].begin() + kSystemLength);
  CHECK(driver.run_request(system_prompt + make_text(30)) == 30);
}

// The prefixes end before, at and after the end of a step.
void test_simultaneous_prompts_share_a_prefix_without_hints() {
  for (const int length : {100, 511, 512, 513, 515, 600}) {
    Driver driver(32);
    const Tokens prefix = make_text(length);
    for (int i = 0; i < 16; ++i) driver.submit_request(prefix + make_text(300));
    CHECK(driver.run_steps() == length + 16 * 300);
  }
}

void test_observed_branch_serves_the_third_prompt() {
  Driver driver(8);
  const Tokens prefix = make_text(333);
  CHECK(driver.run_request(prefix + make_text(100)) == 433);
  CHECK(driver.run_request(prefix + make_text(100)) == 433);
  CHECK(driver.run_request(prefix + make_text(100)) == 100);
  CHECK(driver.run_request(prefix + make_text(100), {}, /*tenant=*/1) == 433);
}

void test_second_question_about_a_document_reuses_most_of_it() {
  Driver driver(8);
  const Tokens document = make_text(3000);
  driver.run_request(document + make_text(30));
  CHECK(driver.run_request(document + make_text(30)) == 256);
}

void test_choices_compute_their_prompt_once() {
  Driver driver(16);
  const Tokens prompt = make_text(1000);
  for (int i = 0; i < 50; ++i) driver.submit_request(prompt);
  CHECK(driver.run_steps() == 1000 + 49);
}

void test_cancelled_prefill_resumes() {
  Driver driver(4);
  const Tokens prompt = make_text(1000);
  const uint64_t id = driver.submit_request(prompt);
  CHECK(driver.run_steps(2) == 512);
  driver.scheduler.cancel_request(id);
  CHECK(driver.run_request(prompt) == 1000 - 512);
}

// A long conversation evicts its own earlier turns, but not the turn that a hint names.
void test_superseded_snapshots_are_evicted_first() {
  Driver driver(8);
  const Tokens idle_prompt = make_text(200), first_turn = make_text(200);
  driver.run_request(idle_prompt);
  Tokens history = first_turn + make_text(kHeaderLength);
  for (int turn = 0; turn < 30; ++turn) {
    driver.run_request(history, {200});
    history = history + Tokens(kReplyLength, kReplyToken) + make_text(50);
  }
  CHECK(driver.run_request(idle_prompt) == 1);
  CHECK(driver.run_request(first_turn + make_text(70)) == 70);
}

void test_busy_tenant_evicts_its_own_snapshots() {
  Driver driver(16);
  const Tokens prompt = make_text(200);
  const auto run_other_tenant = [&](int request_count) {
    for (int i = 0; i < request_count; ++i) driver.run_request(make_text(100), {}, /*tenant=*/1);
  };
  driver.run_request(prompt);
  run_other_tenant(30);
  CHECK(driver.run_request(prompt) == 1);
  run_other_tenant(200);  // An idle tenant does not keep its slots forever.
  CHECK(driver.run_request(prompt) == 200);
}

void test_running_sequences_leave_slots_for_snapshots() {
  Driver driver(8);
  for (int i = 0; i < 20; ++i) driver.submit_request(make_text(10));
  driver.run_steps(5);
  CHECK(driver.scheduler.running().size() == 6);
}

}  // namespace
}  // namespace tiercel

int main() {
  using namespace tiercel;
  test_next_turn_resumes_after_the_reply();
  test_rewritten_turns_resume_at_their_hints();
  test_simultaneous_prompts_share_a_prefix_without_hints();
  test_observed_branch_serves_the_third_prompt();
  test_second_question_about_a_document_reuses_most_of_it();
  test_choices_compute_their_prompt_once();
  test_cancelled_prefill_resumes();
  test_superseded_snapshots_are_evicted_first();
  test_busy_tenant_evicts_its_own_snapshots();
  test_running_sequences_leave_slots_for_snapshots();
}
