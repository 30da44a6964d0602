// Decides what each step computes. It touches no tensor.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "scheduler/image_key_table.h"
#include "scheduler/scheduler_output.h"
#include "scheduler/waiting_queue.h"

namespace tiercel {

struct SchedulerConfig {
  int page_count;
  int page_size;
  int max_num_batched_tokens;
  int max_num_seqs;
  // If set, a prompt is never split or cached, and one that exceeds the token budget runs alone.
  bool is_encoder = false;
  std::vector<KvGroupSpec> kv_groups = {KvGroupSpec()};
  StateCacheConfig state = {};
  // If set, no chunk or prefix hit ends inside an image, which must fit in max_num_batched_tokens.
  // That limit then applies to a step's prefill, and its decodes may be in addition.
  bool has_bidirectional_images = false;
};

// Decodes are scheduled first, and prefill fills the rest of the step. Tenants share that prefill
// budget equally, in round-robin order. Within a tenant, the prompt with the fewest uncached tokens
// goes first, but later prompts may get only max_num_batched_tokens ahead of the oldest.
//
// Capacity is reserved for the waiting tenant with the fewest running sequences. If there is none,
// a tenant with at least two more has its youngest sequence preempted. When pages run out, the
// youngest sequence of all is preempted, and later resumes from what the prefix cache still has.
//
// Background tenants follow the same rules among themselves, with what the foreground leaves. They
// are preempted first, and are not admitted while a foreground sequence waits. While there is any
// foreground sequence, they get only a fraction of `latency_token_budget` in a step, and their
// other sequences keep their pages and skip it.
//
// A step is schedule_step() or schedule_next_step(), then accept_token() for each row of logits in
// order and accept_pooled_chunk() for each chunk that pools, then commit_step(). Steps must execute
// in the order in which they were scheduled: the next may reuse the pages of an uncommitted one.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerConfig&);

  // The KV cache must be able to hold the prompt and all but the last of max_tokens.
  void add_request(Request);

  // At most one step may be uncommitted. Its chunk stays valid, with FinishReason::kCancelled.
  void cancel_request(uint64_t id);

  // The step is empty if every sequence that could run is waiting for its bitmask. While any
  // foreground sequence is streaming, prefill fills the step only to about `latency_token_budget`.
  SchedulerOutput schedule_step(int latency_token_budget = INT32_MAX);

  // Schedules the step after `current`, which is uncommitted, assuming that all of its drafts are
  // accepted and that it samples no stop token. The step is empty if it would need a preemption.
  SchedulerOutput schedule_next_step(const SchedulerOutput& current,
                                     int latency_token_budget = INT32_MAX);

  // Extends a decode chunk, in a step of `step_token_count` tokens, by as many of `drafts` as fit
  // without a preemption, and in the replay log of any recurrent state. Returns their number.
  int add_draft_tokens(ScheduledChunk&, std::span<const int32_t> drafts, int step_token_count);

  // Returns the copies to make, in order, before a step's forward pass. Call it after the step's
  // last add_draft_tokens(), which may allocate pages.
  std::vector<PageCopy> drain_page_copies() { return kv_cache_.drain_page_copies(); }

  // Sets each chunk's state_task, if the model has recurrent state. Call it once for each step,
  // after the last add_draft_tokens().
  void plan_state_tasks(SchedulerOutput&);

  // Takes the result at the sequence's next_output_position: a scored prompt token, a new token, or
  // kNoToken if the model failed. Returns false if the token is not part of the request's output.
  bool accept_token(Sequence&, int32_t token);

  void accept_pooled_chunk(const ScheduledChunk&);

  // `next` is the step that schedule_next_step() made from this one, if any. Its chunks lose the
  // draft tokens that are now known, or their sequence if an assumption was false.
  void commit_step(const SchedulerOutput&, SchedulerOutput* next = nullptr);

  const std::list<Sequence>& running() const { return running_; }
  int waiting_count() const { return int(waiting_.size()); }
  bool is_idle() const { return running_.empty() && waiting_.empty(); }
  bool has_foreground() const { return foreground_count_ > 0; }
  const KvCacheManager& kv_cache() const { return kv_cache_; }
  uint64_t preemption_count() const { return preemption_count_; }

 private:
  using SequenceIterator = std::list<Sequence>::iterator;
  struct TenantQueue {
    WaitingQueue waiting;
    bool is_background = false;
    uint64_t last_admission = 0, last_prefill = 0;  // values of admission_counter_
    int overtaking_tokens = 0;  // prefilled for later prompts, minus those for the oldest

    // These describe the step that is being scheduled.
    int running_count = 0;
    std::vector<ScheduledChunk> prefills;  // one for each running sequence with uncommitted prefill
  };

  void allocate_for_running();
  void count_running(const SchedulerOutput& current);
  std::optional<SequenceIterator> find_youngest_background();
  std::optional<SequenceIterator> find_fairness_victim();
  SchedulerOutput fill_step(const SchedulerOutput& current, int latency_token_budget);
  int distribute_prefill_budget(int budget, bool is_background);
  int schedule_prefill(TenantQueue&, int quantum, int budget);
  int align_to_images(const ScheduledChunk&, int token_count) const;
  TenantQueue* find_reserved_tenant();
  KvCacheManager::PrefixHit match_prefix(const Sequence&) const;
  bool has_capacity(int sequence_count, int page_count) const;
  bool can_admit(TenantQueue&, const Sequence&, const KvCacheManager::PrefixHit&);
  ScheduledChunk* admit_sequence(TenantQueue&, Sequence&);
  void enqueue_sequence(Sequence&);
  void preempt_sequence(SequenceIterator);
  void finish_sequence(SequenceIterator);
  void unregister_sequence(const Sequence&);
  void free_sequence_pages(Sequence&);

  const SchedulerConfig config_;
  KvCacheManager kv_cache_;
  ImageKeyTable image_keys_;
  std::list<Sequence> running_;   // in order of admission
  std::list<Sequence> waiting_;   // unordered; each is in its tenant's queue
  std::list<Sequence> finished_;  // kept while an uncommitted step may refer to them
  std::unordered_map<uint64_t, SequenceIterator> sequences_by_id_;  // the running and the waiting
  std::map<uint32_t, TenantQueue> tenants_;
  int running_count_ = 0;     // the sum of the tenants' counts
  int foreground_count_ = 0;  // of the sequences in sequences_by_id_
  bool has_uncommitted_step_ = false;
  uint64_t arrival_count_ = 0, admission_counter_ = 0, preemption_count_ = 0;
};

}  // namespace tiercel
