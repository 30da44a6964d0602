// The members of Scheduler that choose which sequences to preempt.
#include <algorithm>
#include <tuple>

#include "scheduler/scheduler.h"

namespace tiercel {

void Scheduler::allocate_for_running() {
  for (auto sequence = running_.begin(); sequence != running_.end();) {
    if (kv_cache_.allocate_pages(sequence->kv, sequence->num_computed_tokens, sequence->length())) {
      ++sequence;
      continue;
    }
    const SequenceIterator victim = find_youngest_background().value_or(std::prev(running_.end()));
    if (victim == sequence) ++sequence;
    preempt_sequence(victim);
  }
}

std::optional<Scheduler::SequenceIterator> Scheduler::find_youngest_background() {
  for (auto sequence = running_.end(); sequence != running_.begin();) {
    if (is_background_tenant((--sequence)->request.tenant)) return sequence;
  }
  return std::nullopt;
}

// Returns the sequence to preempt so that the reserved tenant can start one, if priority or
// fairness requires that.
std::optional<Scheduler::SequenceIterator> Scheduler::find_fairness_victim() {
  const TenantQueue* reserved = find_reserved_tenant();
  if (!reserved) return std::nullopt;
  const auto can_start = [&](int sequence_count) {
    const Sequence& next = reserved->waiting.oldest();
    return has_capacity(sequence_count,
                        kv_cache_.count_admission_pages(match_prefix(next), next.length()));
  };
  const auto background = reserved->is_background ? std::nullopt : find_youngest_background();
  if (background) {
    int waiting_count = 0;  // A burst of foreground requests starts in one step.
    for (const auto& [id, tenant] : tenants_)
      waiting_count += tenant.is_background ? 0 : int(tenant.waiting.by_size().size());
    return can_start(waiting_count) ? std::nullopt : background;
  }
  const auto count_preemptible = [&](const auto& entry) {
    return entry.second.is_background == reserved->is_background ? entry.second.running_count : 0;
  };
  const auto& largest = *std::ranges::max_element(tenants_, {}, count_preemptible);
  if (count_preemptible(largest) < reserved->running_count + 2 || can_start(1)) return std::nullopt;
  SequenceIterator youngest = std::prev(running_.end());
  while (youngest->request.tenant != largest.first) --youngest;
  return youngest;
}

// Returns the waiting tenant with the fewest running sequences, or null. It is a background tenant
// only if no other is waiting.
Scheduler::TenantQueue* Scheduler::find_reserved_tenant() {
  const auto rank = [](const TenantQueue& t) {
    return std::tuple(t.is_background, t.running_count, t.last_admission);
  };
  TenantQueue* best = nullptr;
  for (auto& [id, tenant] : tenants_) {
    if (!tenant.waiting.empty() && (!best || rank(tenant) < rank(*best))) best = &tenant;
  }
  return best;
}

void Scheduler::preempt_sequence(SequenceIterator sequence) {
  free_sequence_pages(*sequence);
  waiting_.splice(waiting_.end(), running_, sequence);
  enqueue_sequence(*sequence);
  ++preemption_count_;
}

}  // namespace tiercel
