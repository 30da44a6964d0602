#include "scheduler/scheduler.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "scheduler/snapshot_points.h"

namespace tiercel {
namespace {

// A prompt waits for another sequence to cache their common prefix if that saves this many tokens.
constexpr int kMinSharedPrefixTokens = 8;

// A step with fewer prefill tokens would be bound by reading the weights.
constexpr int kMinPrefillTokens = 64;

// A tenant's minimum share of a step. A smaller chunk would be bound by reading the KV cache.
constexpr int kMinQuantum = 16;

// Bounds the search for a short prompt that can start, since thousands may wait for one prefix.
constexpr int kMaxAdmissionAttempts = 8;

int count_unscheduled(const ScheduledChunk& chunk) { return chunk.sequence->length() - chunk.end; }

bool is_live(const ScheduledChunk& chunk) {
  return chunk.sequence && !chunk.sequence->is_finished();
}

// Returns whether the chunk is certain to yield the last output of its sequence.
bool is_final(const ScheduledChunk& chunk) {
  return count_unscheduled(chunk) <= 0 && chunk.sequence->count_remaining_tokens() <= 1 &&
         !chunk.sequence->is_waiting_for_bitmask;
}

// Returns the number of leading tokens whose rows are never discarded, so that recurrent state may
// include them. The row of the last token is computed again if its bitmask is late.
int count_irreversible_tokens(const Sequence& sequence) {
  return sequence.length() - (sequence.request.grammar_state != nullptr);
}

}  // namespace

Scheduler::Scheduler(const SchedulerConfig& config)
    : config_(config),
      kv_cache_({config.kv_groups, config.page_count, config.page_size,
                 config.max_num_batched_tokens, config.state}) {}

void Scheduler::add_request(Request request) {
  Sequence& sequence = waiting_.emplace_back();
  sequences_by_id_[request.id] = std::prev(waiting_.end());
  sequence.arrival_index = arrival_count_++;
  sequence.tokens = request.prompt;
  if (!request.images.spans().empty()) sequence.cache_keys = request.prompt;
  for (const ImageSpan& span : request.images.spans()) {
    std::fill_n(sequence.cache_keys.begin() + span.start, span.token_count(),
                image_keys_.assign_key(request.tenant, span));
  }
  sequence.kv.cache_namespace = uint64_t(request.adapter_serial()) << 32 | request.tenant;
  sequence.kv.state.tenant = request.tenant;
  sequence.kv.prompt_length = sequence.length();
  const bool needs_all_outputs = request.prompt_logprobs || request.pooling == Pooling::kFirst ||
                                 request.pooling == Pooling::kMean;
  sequence.next_output_position = needs_all_outputs ? 0 : sequence.length() - 1;
  foreground_count_ += !is_background_tenant(request.tenant);
  sequence.request = std::move(request);
  enqueue_sequence(sequence);
}

void Scheduler::enqueue_sequence(Sequence& sequence) {
  const auto [entry, is_new] = tenants_.try_emplace(sequence.request.tenant);
  TenantQueue& tenant = entry->second;
  tenant.is_background = is_background_tenant(sequence.request.tenant);
  if (is_new) tenant.last_admission = tenant.last_prefill = ++admission_counter_;
  tenant.waiting.add(sequence, sequence.length() - match_prefix(sequence).token_count);
}

void Scheduler::cancel_request(uint64_t id) {
  const auto found = sequences_by_id_.find(id);
  if (found == sequences_by_id_.end()) return;
  const SequenceIterator sequence = found->second;
  if (tenants_.at(sequence->request.tenant).waiting.remove(*sequence)) {
    unregister_sequence(*sequence);
    waiting_.erase(sequence);
  } else {
    sequence->finish_reason = FinishReason::kCancelled;
    finish_sequence(sequence);
    if (!has_uncommitted_step_) finished_.clear();
  }
}

SchedulerOutput Scheduler::schedule_step(int latency_token_budget) {
  allocate_for_running();
  for (;;) {
    count_running({});
    const std::optional<SequenceIterator> victim = find_fairness_victim();
    if (!victim) break;
    preempt_sequence(*victim);
  }
  SchedulerOutput step = fill_step({}, latency_token_budget);
  has_uncommitted_step_ = !step.chunks.empty();
  return step;
}

SchedulerOutput Scheduler::schedule_next_step(const SchedulerOutput& current,
                                              int latency_token_budget) {
  count_running(current);
  return find_fairness_victim() ? SchedulerOutput() : fill_step(current, latency_token_budget);
}

int Scheduler::add_draft_tokens(ScheduledChunk& chunk, std::span<const int32_t> drafts,
                                int step_token_count) {
  Sequence& sequence = *chunk.sequence;
  const int assumed_count = int(chunk.draft_tokens.size());
  int count = std::min({int(drafts.size()), sequence.count_remaining_tokens() - 1 - assumed_count,
                        config_.max_num_batched_tokens - step_token_count});
  if (kv_cache_.state_cache()) {
    // One log row is left for the next step, which may be scheduled before this one is committed.
    count = std::min(count, count_irreversible_tokens(sequence) + kReplayLogRows - 1 - chunk.end);
  }
  if (count <= 0 || chunk.end != sequence.length() + assumed_count ||
      !kv_cache_.allocate_pages(sequence.kv, chunk.begin, chunk.end + count))
    return 0;
  chunk.draft_tokens.insert(chunk.draft_tokens.end(), drafts.begin(), drafts.begin() + count);
  chunk.end += count;
  return count;
}

void Scheduler::plan_state_tasks(SchedulerOutput& step) {
  StateCache* states = kv_cache_.state_cache();
  if (!states) return;
  for (ScheduledChunk& chunk : step.chunks) {
    Sequence& sequence = *chunk.sequence;
    chunk.state_task = states->plan_task(
        sequence.kv.state, chunk.begin, chunk.end,
        std::min(chunk.end, count_irreversible_tokens(sequence)),
        list_snapshot_points(chunk, tenants_.at(sequence.request.tenant).waiting));
  }
  for (const ScheduledChunk& chunk : step.chunks) states->release_source(chunk.sequence->kv.state);
}

// Counts the sequences that may continue after `current`, so that the next step replaces the
// others.
void Scheduler::count_running(const SchedulerOutput& current) {
  for (auto& [id, tenant] : tenants_) tenant.running_count = 0;
  for (const Sequence& sequence : running_) ++tenants_.at(sequence.request.tenant).running_count;
  std::erase_if(tenants_, [](const auto& entry) {
    return entry.second.running_count == 0 && entry.second.waiting.empty();
  });
  running_count_ = int(running_.size());
  for (const ScheduledChunk& chunk : current.chunks) {
    if (!is_live(chunk) || !is_final(chunk)) continue;
    --tenants_.at(chunk.sequence->request.tenant).running_count;
    --running_count_;
  }
}

// Schedules the step that follows `current`, which has no chunks if every step is committed.
SchedulerOutput Scheduler::fill_step(const SchedulerOutput& current, int latency_token_budget) {
  std::unordered_map<const Sequence*, const ScheduledChunk*> in_flight(current.chunks.size());
  for (const ScheduledChunk& chunk : current.chunks) in_flight[chunk.sequence] = &chunk;
  for (auto& [id, tenant] : tenants_) tenant.prefills.clear();

  SchedulerOutput step;
  int streaming_count = 0;
  int background_budget =
      has_foreground() ? std::max(1, latency_token_budget / kBackgroundShareDivisor) : INT32_MAX;
  for (Sequence& sequence : running_) {
    const bool is_background = is_background_tenant(sequence.request.tenant);
    if (is_background && background_budget == 0) continue;
    const size_t chunk_count = step.chunks.size();
    const auto found = in_flight.find(&sequence);
    const ScheduledChunk* previous = found == in_flight.end() ? nullptr : found->second;
    const int begin = previous ? previous->end : sequence.num_computed_tokens;
    const bool is_generating = std::max(begin + 1, sequence.length()) > sequence.prompt_length();
    streaming_count += is_generating && !is_background && !(previous && is_final(*previous));
    // The flag also tells the caller to discard the token that `previous` samples without a
    // bitmask.
    if (sequence.is_waiting_for_bitmask && (previous || !sequence.request.grammar_state->is_ready))
      continue;
    sequence.is_waiting_for_bitmask = false;
    // A sliding window has pages for only one chunk beyond the previous step. That includes a
    // sequence that skipped `current` for its bitmask.
    if (!current.chunks.empty() && !kv_cache_.allocate_pages(sequence.kv, begin, sequence.length()))
      return {};

    if (is_generating && begin == sequence.length() - 1) {
      step.chunks.push_back({&sequence, begin, begin + 1});
    } else if (begin < sequence.length() ||
               sequence.num_computed_tokens < sequence.prompt_length()) {
      const int end = std::min(begin, sequence.length());
      tenants_.at(sequence.request.tenant).prefills.push_back({&sequence, end, end});
    }
    if (begin >= sequence.length() &&
        sequence.count_remaining_tokens() > int(previous->draft_tokens.size()) + 1) {
      if (!kv_cache_.allocate_pages(sequence.kv, begin, begin + 1)) return {};
      step.chunks.push_back({&sequence, begin, begin + 1, previous->draft_tokens});
      step.chunks.back().draft_tokens.push_back(make_pending_token(previous->last_logit_row));
    }
    background_budget -= is_background && step.chunks.size() > chunk_count;
  }

  int budget = config_.max_num_batched_tokens;
  if (streaming_count > 0)
    budget = std::min(budget, std::max(latency_token_budget, streaming_count + kMinPrefillTokens));
  budget = distribute_prefill_budget(budget - step.count_tokens(), /*is_background=*/false);
  distribute_prefill_budget(std::min(budget, background_budget), /*is_background=*/true);
  for (const auto& [id, tenant] : tenants_) {
    std::ranges::copy_if(tenant.prefills, std::back_inserter(step.chunks),
                         [](const ScheduledChunk& chunk) { return chunk.token_count() > 0; });
  }
  return step;
}

// Each round divides what is left of `budget` among the foreground or the background tenants that
// can still use some. Returns the remainder.
int Scheduler::distribute_prefill_budget(int budget, bool is_background) {
  std::vector<TenantQueue*> active;
  for (auto& [id, tenant] : tenants_) {
    const bool has_prefill = !tenant.waiting.empty() || !tenant.prefills.empty();
    if (has_prefill && tenant.is_background == is_background) active.push_back(&tenant);
  }
  std::ranges::sort(active, {}, &TenantQueue::last_prefill);
  while (budget > 0 && !active.empty()) {
    const int quantum =
        std::min(budget, std::max(kMinQuantum, ceil_div(budget, int(active.size()))));
    for (TenantQueue*& tenant : active) {
      const int limit = std::min(quantum, budget);
      int used_tokens = 0;
      for (int count = 1; count > 0 && used_tokens < limit; used_tokens += count) {
        count = schedule_prefill(*tenant, limit - used_tokens, budget - used_tokens);
      }
      // A tenant whose quantum the budget cut short is served before the others in the next step.
      if (used_tokens > 0 && limit == quantum) tenant->last_prefill = ++admission_counter_;
      if (used_tokens < limit) tenant = nullptr;
      budget -= used_tokens;
    }
    std::erase(active, nullptr);
  }
  return budget;
}

// Schedules up to `quantum` tokens of one of the tenant's prompts, and returns their number. An
// encoder's prompt may exceed `quantum`, and may exceed `budget` only if it is first in the step.
int Scheduler::schedule_prefill(TenantQueue& tenant, int quantum, int budget) {
  ScheduledChunk* shortest = nullptr;
  ScheduledChunk* oldest_running = nullptr;
  for (ScheduledChunk& chunk : tenant.prefills) {
    if (count_unscheduled(chunk) == 0) continue;
    if (!shortest || count_unscheduled(chunk) < count_unscheduled(*shortest)) shortest = &chunk;
    if (!oldest_running ||
        chunk.sequence->arrival_index < oldest_running->sequence->arrival_index) {
      oldest_running = &chunk;
    }
  }
  Sequence* oldest = oldest_running ? oldest_running->sequence : nullptr;
  const bool is_oldest_waiting =
      !tenant.waiting.empty() &&
      (!oldest || tenant.waiting.oldest().arrival_index < oldest->arrival_index);
  if (is_oldest_waiting) oldest = &tenant.waiting.oldest();

  const auto try_admit = [&](Sequence& sequence) -> ScheduledChunk* {
    const bool fits = sequence.length() <= budget || budget == config_.max_num_batched_tokens;
    return fits || !config_.is_encoder ? admit_sequence(tenant, sequence) : nullptr;
  };
  const bool may_overtake = tenant.overtaking_tokens < config_.max_num_batched_tokens;
  ScheduledChunk* chunk = nullptr;
  if (may_overtake) {
    int attempts = 0;
    for (const auto& [key, sequence] : tenant.waiting.by_size()) {
      if (shortest && count_unscheduled(*shortest) <= key.first) break;
      if ((chunk = try_admit(*sequence)) || ++attempts == kMaxAdmissionAttempts) break;
    }
  } else {
    // If the oldest cannot start, nothing else is admitted, so what it waits for will be freed.
    chunk = is_oldest_waiting ? try_admit(*oldest) : oldest_running;
  }
  if (!chunk && !(chunk = shortest)) return 0;

  const int remaining_count = count_unscheduled(*chunk);
  int count = config_.is_encoder ? remaining_count : std::min(remaining_count, quantum);
  if (config_.has_bidirectional_images) count = align_to_images(*chunk, count);
  chunk->end += count;
  if (chunk->sequence == oldest) {
    tenant.overtaking_tokens = std::max(0, tenant.overtaking_tokens - count);
  } else if (may_overtake) {
    tenant.overtaking_tokens += count;
  }
  return count;
}

// Returns the number of tokens to add to the chunk instead of `token_count`, so that it splits no
// image. An image that is next exceeds the tenant's quantum if it fits in the step.
int Scheduler::align_to_images(const ScheduledChunk& chunk, int token_count) const {
  const ImageSpan* span = chunk.sequence->request.images.find_split_span(chunk.end + token_count);
  if (!span) return token_count;
  if (span->start > chunk.end) return span->start - chunk.end;
  int available_count = config_.max_num_batched_tokens;
  for (const auto& [id, tenant] : tenants_) {
    for (const ScheduledChunk& prefill : tenant.prefills) available_count -= prefill.token_count();
  }
  return span->end() - chunk.end <= available_count ? span->end() - chunk.end : 0;
}

KvCacheManager::PrefixHit Scheduler::match_prefix(const Sequence& sequence) const {
  for (int limit = sequence.next_output_position;;) {
    KvCacheManager::PrefixHit hit =
        kv_cache_.match_prefix(sequence.kv.cache_namespace, sequence.get_cache_prefix(limit));
    const ImageSpan* span = sequence.request.images.find_split_span(hit.token_count);
    if (!span || !config_.has_bidirectional_images) return hit;
    limit = span->start;
  }
}

// A spare page per group and running sequence keeps a new sequence from being preempted at once.
bool Scheduler::has_capacity(int sequence_count, int page_count) const {
  const int total = running_count_ + sequence_count;
  if (const StateCache* states = kv_cache_.state_cache();
      states &&
      (total > states->get_max_sequence_count() || sequence_count > states->available_count()))
    return false;
  // Every running sequence must be able to decode in every step.
  return total <= std::min(config_.max_num_seqs, config_.max_num_batched_tokens) &&
         page_count + (total - 1) * kv_cache_.group_count() <=
             kv_cache_.page_pool().available_count();
}

bool Scheduler::can_admit(TenantQueue& tenant, const Sequence& sequence,
                          const KvCacheManager::PrefixHit& hit) {
  const int page_count = kv_cache_.count_admission_pages(hit, sequence.length());
  if (!has_capacity(1, page_count)) return false;
  if (const TenantQueue* reserved = find_reserved_tenant(); reserved != &tenant) {
    if (tenant.is_background && !reserved->is_background) return false;
    const Sequence& next = reserved->waiting.oldest();
    if (!has_capacity(
            2, page_count + kv_cache_.count_admission_pages(match_prefix(next), next.length())))
      return false;
  }
  const auto will_cache_prefix = [&](const ScheduledChunk& chunk) {
    const Sequence& other = *chunk.sequence;
    if (other.kv.cache_namespace != sequence.kv.cache_namespace) return false;
    const int common_count =
        count_common_prefix(sequence.get_cache_prefix(sequence.next_output_position),
                            other.get_cache_prefix(other.prompt_length()));
    if (!kv_cache_.state_cache())
      return common_count >=
             std::max(hit.token_count, other.num_computed_tokens) + kMinSharedPrefixTokens;
    // Nothing that `other` has computed is usable until it takes a snapshot at the branch.
    return common_count > std::max(hit.token_count + config_.state.min_snapshot_distance,
                                   other.num_computed_tokens);
  };
  return config_.is_encoder || std::ranges::none_of(tenant.prefills, will_cache_prefix);
}

// Moves a waiting sequence to running_, if it can start now, and returns its empty chunk.
ScheduledChunk* Scheduler::admit_sequence(TenantQueue& tenant, Sequence& sequence) {
  if (!has_capacity(1, 0)) return nullptr;  // A full engine skips the cache lookup.
  const KvCacheManager::PrefixHit hit = match_prefix(sequence);
  if (!can_admit(tenant, sequence, hit)) return nullptr;
  kv_cache_.start_sequence(sequence.kv, hit, sequence.get_cache_prefix(sequence.length()),
                           sequence.request.snapshot_hints);
  sequence.num_computed_tokens = hit.token_count;
  if (sequence.num_cached_tokens < 0) sequence.num_cached_tokens = hit.token_count;
  tenant.waiting.remove(sequence);
  running_.splice(running_.end(), waiting_, sequences_by_id_.at(sequence.request.id));
  ++tenant.running_count;
  ++running_count_;
  tenant.last_admission = ++admission_counter_;
  return &tenant.prefills.emplace_back(ScheduledChunk{&sequence, hit.token_count, hit.token_count});
}

bool Scheduler::accept_token(Sequence& sequence, int32_t token) {
  const Request& request = sequence.request;
  if (token == kNoToken) {
    sequence.finish_reason = FinishReason::kFailed;
    return false;
  }
  if (++sequence.next_output_position < sequence.length()) return true;
  if (request.max_tokens == 0) {
    sequence.finish_reason = FinishReason::kLength;
    return false;
  }
  sequence.tokens.push_back(token);
  if (!sequence.cache_keys.empty()) sequence.cache_keys.push_back(token);
  if (std::ranges::count(request.stop_token_ids, token) > 0) {
    sequence.finish_reason = FinishReason::kStop;
  } else if (sequence.count_remaining_tokens() == 0) {
    sequence.finish_reason = FinishReason::kLength;
  }
  return true;
}

void Scheduler::accept_pooled_chunk(const ScheduledChunk& chunk) {
  Sequence& sequence = *chunk.sequence;
  sequence.next_output_position = std::max(sequence.next_output_position, chunk.end);
  if (!std::ranges::all_of(sequence.pooled_sum, [](float value) { return std::isfinite(value); })) {
    sequence.finish_reason = FinishReason::kFailed;
  } else if (chunk.end == sequence.length()) {
    sequence.finish_reason = FinishReason::kStop;
  }
}

void Scheduler::commit_step(const SchedulerOutput& step, SchedulerOutput* next) {
  // They are destroyed on return, because `step` is the last step that refers to them.
  const std::list<Sequence> previously_finished = std::exchange(finished_, {});
  for (const ScheduledChunk& chunk : step.chunks) {
    Sequence* sequence = chunk.sequence;
    if (!sequence || sequence->finish_reason == FinishReason::kCancelled) continue;
    // KV from a failed step must not reach the prefix cache. The row of a late bitmask or a
    // rejected draft is computed again.
    if (sequence->finish_reason != FinishReason::kFailed && !config_.is_encoder) {
      sequence->num_computed_tokens = std::min(chunk.end, sequence->next_output_position);
    }
    kv_cache_.commit_tokens(sequence->kv, sequence->get_cache_prefix(sequence->num_computed_tokens),
                            chunk.begin < sequence->prompt_length());
    if (sequence->is_finished()) finish_sequence(sequences_by_id_.at(sequence->request.id));
  }
  has_uncommitted_step_ = next != nullptr;
  if (!next) return finished_.clear();
  for (ScheduledChunk& chunk : next->chunks) {
    if (is_live(chunk) && chunk.begin == chunk.sequence->num_computed_tokens) {
      const int unknown_count = std::max(0, -count_unscheduled(chunk));
      chunk.draft_tokens.erase(chunk.draft_tokens.begin(),
                               chunk.draft_tokens.end() - unknown_count);
    } else {
      chunk.sequence = nullptr;
    }
  }
}

void Scheduler::finish_sequence(SequenceIterator sequence) {
  free_sequence_pages(*sequence);
  unregister_sequence(*sequence);
  finished_.splice(finished_.end(), running_, sequence);
}

void Scheduler::unregister_sequence(const Sequence& sequence) {
  sequences_by_id_.erase(sequence.request.id);
  foreground_count_ -= !is_background_tenant(sequence.request.tenant);
}

void Scheduler::free_sequence_pages(Sequence& sequence) {
  kv_cache_.free_pages(sequence.kv, sequence.get_cache_prefix(sequence.num_computed_tokens));
  sequence.num_computed_tokens = 0;
}

}  // namespace tiercel
