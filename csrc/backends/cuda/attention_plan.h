// Partitions a step's attention into tasks. The partition does not affect the result's bits.
#pragma once

#include <span>

#include "backends/cuda/kernels.h"

namespace tiercel::cuda {

struct AttentionLimits {
  int queries_per_kv;      // query heads per KV head
  int large_task_queries;  // maximum queries in a large task
  int small_task_queries;  // maximum queries in a small task
  int min_task_count;      // large tasks needed to occupy every SM
  int max_partial_count;   // a partial result covers one token and one segment
};

struct AttentionPlan {
  std::vector<int32_t> pages;           // the sequences' page tables
  std::vector<QueryRow> query_rows;     // one per token, then copies for shared segments
  std::vector<QueryRow> merged_rows;    // the tokens that have partial results
  std::vector<AttentionTask> tasks[2];  // small, then large; sorted longest first
  int partial_count = 0;
};

AttentionPlan plan_attention(std::span<const TokenSlot>, const AttentionLimits&);

}  // namespace tiercel::cuda
