#include "speculation/standalone_draft_model.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "speculation/model_proposer.h"

namespace tiercel {
namespace {

static_assert(kMaxModelDrafts < kReplayLogRows);

Transformer load_draft_transformer(Backend& backend, ModelWeights weights, int max_row_count) {
  const std::lock_guard lock(backend);
  return {backend, std::move(weights), max_row_count};
}

}  // namespace

struct StandaloneDraftModel::State : DraftState {
  explicit State(KvCacheManager& manager) : kv_cache(manager) {}
  ~State() override { kv_cache.free_pages(kv, get_committed_tokens()); }

  std::span<const int32_t> get_committed_tokens() const {
    return std::span(computed_tokens).first(committed_count);
  }

  KvCacheManager& kv_cache;
  SequenceKv kv;
  std::vector<int32_t> computed_tokens;  // Those from committed_count on were drafts.
  int committed_count = 0;
};

StandaloneDraftModel::StandaloneDraftModel(DraftModelSpec spec, int target_vocab_size,
                                           int max_row_count)
    : backend_(std::move(spec.backend)),
      vocab_size_(std::min(spec.weights.config.vocab_size, target_vocab_size)),
      max_model_len_(spec.max_model_len),
      transformer_(load_draft_transformer(*backend_, std::move(spec.weights), max_row_count)),
      kv_cache_({transformer_.weights().kv_layout.groups,
                 spec.page_count,
                 kPageSize,
                 max_row_count,
                 {spec.state_slot_count}}) {}

StandaloneDraftModel::State* StandaloneDraftModel::find_state(const DraftSequence& sequence) {
  return static_cast<State*>(sequence.model_state.get());
}

// Adapters do not apply to this model, so a tenant's requests share prefixes across them.
KvCacheManager::PrefixHit StandaloneDraftModel::match_prefix(const DraftSequence& sequence) const {
  return kv_cache_.match_prefix(sequence.target->request.tenant,
                                std::span(sequence.tokens).first(sequence.tokens.size() - 1));
}

// This also rolls back the rejected drafts.
int StandaloneDraftModel::count_pending_rows(DraftSequence& sequence) {
  const int length = int(sequence.tokens.size());
  if (length > max_model_len_) return 0;
  State* state = find_state(sequence);
  if (!state) return length - match_prefix(sequence).token_count;
  // A token that was discarded for a late bitmask leaves the last row committed.
  if (length <= state->committed_count) return 0;
  const int first = state->committed_count;
  const int accepted_count =
      count_common_prefix(std::span(state->computed_tokens).subspan(first),
                          std::span(sequence.tokens).subspan(first, length - 1 - first));
  state->computed_tokens.resize(first + accepted_count);
  return length - (first + accepted_count);
}

bool StandaloneDraftModel::reserve_rows(DraftSequence& sequence) {
  const int length = int(sequence.tokens.size());
  if (State* state = find_state(sequence)) {
    return kv_cache_.allocate_pages(state->kv, int(state->computed_tokens.size()), length);
  }
  const KvCacheManager::PrefixHit hit = match_prefix(sequence);
  if (kv_cache_.count_admission_pages(hit, length) > kv_cache_.page_pool().available_count()) {
    return false;
  }
  const StateCache* state_cache = kv_cache_.state_cache();
  if (state_cache && state_cache->available_count() == 0) return false;
  auto state = std::make_unique<State>(kv_cache_);
  state->kv.cache_namespace = sequence.target->request.tenant;
  state->kv.state.tenant = sequence.target->request.tenant;
  state->kv.prompt_length = sequence.target->prompt_length();
  state->computed_tokens.assign(sequence.tokens.begin(), sequence.tokens.begin() + hit.token_count);
  state->committed_count = hit.token_count;
  kv_cache_.start_sequence(state->kv, hit, sequence.tokens,
                           sequence.target->request.snapshot_hints);
  sequence.model_state = std::move(state);
  return true;
}

// Only the target's tokens enter the recurrent state. The drafts go to its replay log.
void StandaloneDraftModel::plan_state_tasks(std::span<const DraftChunk> chunks, Batch& batch) {
  StateCache* state_cache = kv_cache_.state_cache();
  if (!state_cache) return;
  for (int first_row = 0; const DraftChunk& chunk : chunks) {
    State& state = *find_state(*chunk.sequence);
    const Sequence& target = *chunk.sequence->target;
    std::vector<SnapshotPoint> points{{target.prompt_length() - 1},
                                      {state.kv.branch_position, true}};
    for (const int hint : target.request.snapshot_hints) points.push_back({hint});
    const int begin = int(state.computed_tokens.size()), end = begin + chunk.row_count;
    batch.state_tasks.push_back(state_cache->plan_task(
        state.kv.state, begin, end, std::min(end, target.length()), std::move(points)));
    batch.state_tasks.back().first_row = std::exchange(first_row, first_row + chunk.row_count);
  }
  for (const DraftChunk& chunk : chunks)
    state_cache->release_source(find_state(*chunk.sequence)->kv.state);
}

TensorView StandaloneDraftModel::run_pass(std::span<DraftChunk> chunks) {
  Batch batch;
  plan_state_tasks(chunks, batch);
  for (const DraftChunk& chunk : chunks) {
    State& state = *find_state(*chunk.sequence);
    for (int row = 0; row < chunk.row_count; ++row) {
      const int position = int(state.computed_tokens.size());
      state.computed_tokens.push_back(chunk.sequence->tokens[position]);
      append_draft_row(batch, state.computed_tokens.back(), position, state.kv);
    }
    if (chunk.needs_logits) batch.output_rows.push_back(int(batch.token_ids.size()) - 1);
  }
  backend_->apply_page_copies(kv_cache_.drain_page_copies());
  transformer_.forward(batch);

  for (const DraftChunk& chunk : chunks) {
    State& state = *find_state(*chunk.sequence);
    const int count = std::min(int(state.computed_tokens.size()), chunk.sequence->target->length());
    const int previous_count = std::exchange(state.committed_count, count);
    if (count == previous_count) continue;
    kv_cache_.commit_tokens(state.kv, state.get_committed_tokens(),
                            previous_count < state.kv.prompt_length);
  }
  if (batch.output_rows.empty()) return {};
  return transformer_.compute_logits(0, int(batch.output_rows.size()));
}

}  // namespace tiercel
