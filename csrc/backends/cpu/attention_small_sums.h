// Computes attention's scores with the kernel of q8_small_sums.h. write_kv() bounds the norms of
// the keys' lanes, as packing does for weights.
#pragma once

#include "backends/cpu/attention.h"
#include "backends/cpu/q8_small_sums.h"

namespace tiercel::cpu {
namespace {

// Takes queries that split_q8_input() has extended.
class SplitPageAccumulator : PageAccumulator {
 public:
  using PageAccumulator::PageAccumulator;

  void accumulate(const QuantizedRows& q, const RowScale*, const Query* queries,
                  SoftmaxState softmax, float* out) {
    compute_split_scores(q, queries);
    accumulate_scores(q.row_count, queries, softmax, out);
  }

 private:
  [[gnu::noinline, gnu::flatten]] void compute_split_scores(const QuantizedRows& q,
                                                            const Query* queries) {
    const int width = width_, row_count = q.row_count;
    // This reads the keys once, so it prefetches for all the groups of multiply_tile().
    Prefetcher prefetcher{prefetcher_.next, prefetcher_.stride * count_row_groups(row_count)};
    TileSums sums[kMaxQueryCount];
    __builtin_memset(sums, 0, row_count * sizeof(TileSums));
    for (int k = 0; k < width; k += kQ8BlockColumns)
      multiply_split_block(keys_, width, k, q.values, q.stride, row_count, prefetcher, sums);
    prefetcher_.next = prefetcher.next;
    for (int row = 0; row < row_count; ++row) {
      TileSums total;
      add_corrections(keys_, width, q.values + row * q.stride, sums[row], total);
      write_scores<1>(&total, q, queries, row);
    }
  }
};

// Kernels::attend. Both accumulators compute exact sums, so the choice changes no bit.
[[gnu::flatten]] void attend_with_small_sums(const KvHeadView& head, const QuantizedRows& q,
                                             const Query* queries, int segment, float* state,
                                             PartialAttention result) {
  constexpr int kMaxRows = PageAccumulator::kMaxQueryCount;
  if (!has_bounded_keys(head.width, head.use_16bit_keys) || q.row_count > kMaxRows)
    return attend<PageAccumulator>(head, q, queries, segment, state, result);
  // An odd number of cache lines maps consecutive rows to different cache sets.
  constexpr size_t kStride =
      ((SplitLayout(kMaxBoundedKeyWidth).end / kCacheLineBytes + 1) | 1) * kCacheLineBytes;
  alignas(kCacheLineBytes) int8_t rows[kMaxRows * kStride];
  for (int row = 0; row < q.row_count; ++row) {
    for (int k = 0; k < head.width; k += sizeof(Ints))
      store(rows + row * kStride + k, load<Ints>(q.values + row * q.stride + k));
    split_q8_input(head.width, rows + row * kStride);
  }
  attend<SplitPageAccumulator>(head, {rows, q.scales, kStride, q.row_count}, queries, segment,
                               state, result);
}

}  // namespace
}  // namespace tiercel::cpu
