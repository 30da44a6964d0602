// Attention over a paged KV cache.
//
// Keys and values are rotated and quantized to int8, with one scale per token and head. A query
// reads all of them from the cache, including its own token's, so prefill and decode give the same
// result.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/kv_pages.h"
#include "backends/cpu/matrix_view.h"
#include "backends/cpu/rope_cache.h"
#include "backends/op_params.h"

namespace tiercel::cpu {

// Implements write_kv() and attend() for the layers of one cache group.
class PagedAttention {
 public:
  PagedAttention(Processor&, KvPages&, RopeCache&, const KvLayerSpec&);

  // Returns the bytes that one layer takes in a page.
  static size_t get_layer_bytes(const HeadShape&);

  // Sets the slot of each row for the following calls, which the page tables must outlive.
  void set_token_slots(std::span<const TokenSlot>);

  // Rows of `keys` and `values` are [kv_heads][head_size].
  void write_kv(const AttentionParams&, MatrixView keys, MatrixView values);

  // Rows of `queries` and `out` are [query_heads][head_size].
  void attend(const AttentionParams&, MatrixView queries, MatrixView out);

 private:
  // Consecutive rows that have the same page table.
  struct SequenceRows {
    int first, end;
    int first_page_index;            // of the page in which the first row's window starts
    std::span<const int32_t> pages;  // from that page to the last row's
  };

  // One set of rows and of query heads, over a range of segments.
  struct Task {
    int row_set, head_set;
    int first_segment, end_segment;
    int split_index;  // into splits_, or -1 if the task covers all of its queries' segments
  };

  // The tasks that differ only in their segments. Each stores the result of every segment, and the
  // last to finish merges them all, so the merge needs no barrier.
  struct alignas(kFalseSharingBytes) Split {
    int first_segment, end_segment;
    size_t offset;  // of the first segment's result in segment_results_
    int task_count;
    int finished_count = 0;  // accessed atomically
  };

  KvHeadView get_kv_head(int layer, int kv_head) const;
  HeadParams make_head_params(const Norm&, const RopeTable&) const;
  bool share_pages(const TokenSlot&, const TokenSlot&) const;
  void sort_rows();
  void partition_rows(int window);
  std::vector<Task> list_row_set_tasks(int window) const;
  void plan_tasks(int window);
  bool attend_segments(const Task&, const KvHeadView&, const QuantizedRows&, const Query*,
                       float* scratch, PartialAttention sum);

  Processor& cpu_;
  const HeadShape shape_;
  const int window_;
  const int width_;  // the padded head size
  const int max_task_rows_;
  KvPages& pages_;
  RopeCache& rope_cache_;

  std::vector<TokenSlot> slots_;
  std::vector<SequenceRows> sequences_;
  std::vector<int> write_set_starts_;  // the first row of each set, then the row count
  std::vector<int> sorted_rows_;       // Rows that share pages are adjacent.

  // The plan of attend(), which is reused by the layers that have the same window.
  std::optional<int> planned_window_;
  std::vector<int> row_set_starts_;  // as write_set_starts_, but indices into sorted_rows_
  int task_heads_ = 0;               // query heads in one head set
  std::vector<Task> tasks_;
  std::vector<Split> splits_;
  Buffer<float> segment_results_;
};

}  // namespace tiercel::cpu
