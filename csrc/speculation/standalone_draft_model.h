// A second, smaller model that drafts from the tokens alone.
#pragma once

#include "kv/kv_cache_manager.h"
#include "model/transformer.h"
#include "speculation/draft_model.h"

namespace tiercel {

struct DraftModelSpec {
  std::unique_ptr<Backend> backend;  // not the target's, though it may share that one's device
  ModelWeights weights;
  int max_model_len;  // Longer sequences get no drafts from it.
  int page_count;
  int state_slot_count = 0;  // if it has recurrent layers
};

// It has its own KV cache, whose prefixes are shared within a tenant. It never preempts: a sequence
// for which there are no pages gets no drafts.
class StandaloneDraftModel final : public DraftModel {
 public:
  // The caller must not hold the backend's lock.
  StandaloneDraftModel(DraftModelSpec, int target_vocab_size, int max_row_count);

  Backend& backend() const override { return *backend_; }
  int vocab_size() const override { return vocab_size_; }
  int count_pending_rows(DraftSequence&) override;
  bool reserve_rows(DraftSequence&) override;
  TensorView run_pass(std::span<DraftChunk>) override;

 private:
  struct State;

  static State* find_state(const DraftSequence&);
  void plan_state_tasks(std::span<const DraftChunk>, Batch&);
  KvCacheManager::PrefixHit match_prefix(const DraftSequence&) const;

  const std::unique_ptr<Backend> backend_;
  const int vocab_size_, max_model_len_;
  Transformer transformer_;
  KvCacheManager kv_cache_;
};

}  // namespace tiercel
