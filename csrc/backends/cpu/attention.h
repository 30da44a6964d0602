// Kernels::attend: int8 attention with an online softmax, one page at a time.
//
// A value's scale is added to its score in the log domain. One maximum then both stabilizes the
// softmax and scales the page's weights to the full integer range.
#pragma once

#include "backends/cpu/microkernel.h"

namespace tiercel::cpu {
namespace {

// The online softmax of each query. The query's output row holds the numerator.
struct SoftmaxState {
  Floats* denominators;  // not yet summed over lanes
  float* maxima;         // followed by one vector of padding
};

// Adds one page to the softmax of up to kMaxQueryCount queries. Each stage loops over all the
// queries, because one query's stages form a single dependency chain.
class PageAccumulator {
  static_assert(kPageSize == kWeightTileRows, "a page's keys are multiplied as one tile");

 public:
  static constexpr int kMaxQueryCount = 48;

  PageAccumulator(const KvHeadView& head, const uint8_t* page, int position, Prefetcher prefetcher)
      : header_(*reinterpret_cast<const PageHeader*>(page)),
        keys_(page + sizeof(PageHeader)),
        width_(head.width),
        position_(position),
        use_16bit_keys_(head.use_16bit_keys),
        prefetcher_(prefetcher) {}

  // `residual_scales` holds the offsets for the queries' residuals, and is read only with 16-bit
  // keys.
  void accumulate(const QuantizedRows& q, const RowScale* residual_scales, const Query* queries,
                  SoftmaxState softmax, float* out) {
    for_each_group(q.row_count, [&](auto count, int first) {
      compute_scores<count()>(q, residual_scales, queries, first);
    });
    accumulate_scores(q.row_count, queries, softmax, out);
  }

 protected:  // Subclasses replace one or both of the matrix products.
  template <class Body>
  static void for_each_group(int query_count, Body body) {
    for_each_row_group(query_count, kMicrokernelRows, [&](int row_count, int first) {
      dispatch_constant<kMicrokernelRows>(row_count, [&](auto count) { body(count, first); });
    });
  }

  // Runs the stages after write_scores().
  void accumulate_scores(int row_count, const Query* queries, SoftmaxState softmax, float* out) {
    update_maxima(row_count, softmax.maxima);
    int visible = 0;
    for (int row = 0; row < row_count; ++row) {
      compute_weights(row, softmax.denominators[row]);
      visible = queries[row].visible > visible ? queries[row].visible : visible;
    }
    // The slots from `depth` on have zero weight.
    const int depth = min_int(kPageSize, (visible - position_ + 3) / 4 * 4);
    for_each_group(row_count,
                   [&](auto count, int first) { accumulate_values<count()>(first, depth, out); });
  }

  template <int kRowCount>
  [[gnu::noinline, gnu::flatten]] void compute_scores(const QuantizedRows& q,
                                                      const RowScale* residual_scales,
                                                      const Query* queries, int first) {
    const int8_t* quantized = q.values + first * q.stride;
    Prefetcher prefetcher = prefetcher_;
    TileSums sums[kRowCount];
    multiply_tile<kRowCount, Operands::kBiasedByInt8>(keys_, width_, quantized, q.stride,
                                                      q.scales + first, prefetcher, sums);
    if (use_16bit_keys_) {  // each operand's residuals times the other's quantized values
      TileSums cross_terms[kRowCount];
      multiply_tile<kRowCount, Operands::kBiasedByInt8>(keys_, 2 * width_, quantized + width_,
                                                        q.stride, residual_scales + first,
                                                        prefetcher, cross_terms);
      unroll<kRowCount>([&](int row) {
        unroll<kTileVectors>([&](int v) { sums[row][v] += cross_terms[row][v] >> 8; });
      });
    }
    prefetcher_ = prefetcher;
    write_scores<kRowCount>(sums, q, queries, first);
  }

  template <int kRowCount>
  [[gnu::always_inline]] void write_scores(const TileSums* sums, const QuantizedRows& q,
                                           const Query* queries, int first) {
    const PageHeader& header = header_;
    const int position = position_;
    unroll<kRowCount>([&](int row) {
      TileFloats x;
      unroll<kTileVectors>([&](int v) {
        x[v] = fma(to_floats(sums[row][v]) * q.scales[first + row].scale,
                   load<Floats>(header.key_scale + v * kLanes),
                   load<Floats>(header.value_scale_log2 + v * kLanes));
      });
      const Query& query = queries[first + row];
      const int first_slot = query.window_start - position, end_slot = query.visible - position;
      if (first_slot > 0 || end_slot < kPageSize) [[unlikely]] {
        unroll<kTileVectors>([&](int v) {
          const Ints slots = get_lane_indices() + v * kLanes;
          x[v] = (slots >= first_slot) & (slots < end_slot) ? x[v] : splat(-kInfinity);
        });
      }
      Floats maximum = x[0];
      unroll<kTileVectors - 1>([&](int v) { maximum = max(maximum, x[v + 1]); });
      unroll<kTileVectors>([&](int v) { scores_[first + row][v] = x[v]; });
      page_maxima_[first + row] = maximum;
    });
  }

  void update_maxima(int row_count, float* maxima) {
    for (int first = 0; first < row_count; first += kLanes) {
      const int count = row_count - first <= 4 ? 4 : kLanes;
      for (int unused_row = row_count; unused_row < first + count; ++unused_row)
        page_maxima_[unused_row] = Floats{};
      const Floats maximum = count == 4 ? reduce_rows_max<4>(page_maxima_ + first)
                                        : reduce_rows_max<kLanes>(page_maxima_ + first);
      const Floats previous = load<Floats>(maxima + first);
      const Floats ratio = exp2<3>(-abs(maximum - previous));
      const auto is_new_maximum = maximum > previous;
      store(shifts_ + first, maximum - __builtin_log2f(kMaxUnsignedOperand));
      store(previous_factors_ + first, is_new_maximum ? ratio : splat(1.0f));
      store(page_factors_ + first, is_new_maximum ? splat(1.0f) : ratio);
      store(maxima + first,
            is_new_maximum & (get_lane_indices() < row_count - first) ? maximum : previous);
    }
  }

  void compute_weights(int row, Floats& denominator) {
    const Floats shift = splat(shifts_[row]);
    Floats page_denominator = {};
    Ints quantized[kTileVectors];
    unroll<kTileVectors>([&](int v) {
      const Floats weight = exp2<3>(scores_[row][v] - shift);
      page_denominator =
          fma(weight, load<Floats>(header_.value_scale_inverse + v * kLanes), page_denominator);
      quantized[v] = round_to_int(weight);
    });
    unroll<kTileVectors / 4>([&](int i) {
      const Ints* parts = quantized + 4 * i;
      store(weights_ + row * kPageSize + i * sizeof(Ints),
            pack_bytes<false>(parts[0], parts[1], parts[2], parts[3]));
    });
    denominator =
        fma(denominator, splat(previous_factors_[row]), page_denominator * page_factors_[row]);
  }

  template <int kRowCount>
  [[gnu::noinline, gnu::flatten]] void accumulate_values(int first, int depth, float* out) {
    const int width = width_;
    const uint8_t* values = keys_ + kPageSize * width * (use_16bit_keys_ ? 2 : 1);
    Prefetcher prefetcher = prefetcher_;
    const auto accumulate_slice = [&](auto column_count, int slice) {
      TileSums sums[kRowCount];
      multiply_tile<kRowCount, Operands::kInt8ByUnsigned, column_count()>(
          values + slice * kPageSize, depth, weights_ + first * kPageSize, kPageSize, nullptr,
          prefetcher, sums);
      add_to_numerators<kRowCount, column_count()>(sums, first, width, out + slice);
    };
    if (width < kValueSliceWidth)
      accumulate_slice(std::integral_constant<int, kValueSliceWidth / 2>{}, 0);
    for (int slice = 0; slice + kValueSliceWidth <= width; slice += kValueSliceWidth)
      accumulate_slice(std::integral_constant<int, kValueSliceWidth>{}, slice);
    prefetcher_ = prefetcher;
  }

  template <int kRowCount, int kColumnCount>
  [[gnu::always_inline]] void add_to_numerators(const TileSums* sums, int first, int width,
                                                float* out) {
    unroll<kRowCount>([&](int row) {
      float* numerator = out + size_t(first + row) * width;
      const Floats previous_factor = splat(previous_factors_[first + row]);
      const Floats page_factor = splat(page_factors_[first + row]);
      unroll<kColumnCount / kLanes>([&](int v) {
        store(numerator + v * kLanes, fma(load<Floats>(numerator + v * kLanes), previous_factor,
                                          to_floats(sums[row][v]) * page_factor));
      });
    });
  }

  const PageHeader& header_;
  const uint8_t* const keys_;
  const int width_, position_;
  const bool use_16bit_keys_;
  Prefetcher prefetcher_;
  TileFloats scores_[kMaxQueryCount];
  Floats page_maxima_[kMaxQueryCount];  // not yet reduced over lanes
  // numerator = numerator * previous_factor + page's numerator * page_factor
  alignas(kCacheLineBytes) float shifts_[kMaxQueryCount], previous_factors_[kMaxQueryCount],
      page_factors_[kMaxQueryCount];
  alignas(kCacheLineBytes) int8_t weights_[kMaxQueryCount * kPageSize];
};

// Adjacent queries [first, first + count) that have the same page at `page_index` of their tables.
struct QueryRun {
  int page_index, first, count;
};

// Returns the run after `run` in page order, or an empty run after the last. A query is in a run
// only for pages within its window, so kNoPage entries are never read.
inline QueryRun find_next_run(QueryRun run, const Query* queries, int query_count, int page_count) {
  for (int page_index = run.page_index, first = run.first + run.count; page_index < page_count;
       ++page_index) {
    const auto attends_to_page = [&](int query) {
      return queries[query].visible > page_index * kPageSize &&
             queries[query].window_start / kPageSize <= page_index;
    };
    while (first < query_count && !attends_to_page(first)) ++first;
    if (first < query_count) {
      int end = first + 1;
      while (end < query_count && attends_to_page(end) &&
             queries[end].pages[page_index] == queries[first].pages[page_index]) {
        ++end;
      }
      return {page_index, first, end - first};
    }
    first = 0;
  }
  return {};
}

template <class Accumulator = PageAccumulator>
[[gnu::flatten]] void attend(const KvHeadView& head, const QuantizedRows& q, const Query* queries,
                             int segment, float* state, PartialAttention result) {
  float* const out = result.numerators;
  const SoftmaxState softmax{reinterpret_cast<Floats*>(state), state + q.row_count * kLanes};
  int first_page = INT32_MAX, page_count = 0;
  for (int query = 0; query < q.row_count; ++query) {
    const int end_page = (queries[query].visible + kPageSize - 1) / kPageSize;
    first_page = min_int(first_page, queries[query].window_start / kPageSize);
    page_count = end_page > page_count ? end_page : page_count;
    softmax.denominators[query] = Floats{}, softmax.maxima[query] = -kInfinity;
  }
  __builtin_memset(out, 0, sizeof(float) * q.row_count * head.width);
  // `page_count` stays as it is, so the segment's last page prefetches the next segment's first.
  if (first_page < segment * kSegmentPages) first_page = segment * kSegmentPages;
  const int segment_end_page = (segment + 1) * kSegmentPages;

  const auto get_page = [&](QueryRun run) {
    return head.base + queries[run.first].pages[run.page_index] * head.page_stride;
  };
  const size_t prefetch_count =
      (head.use_16bit_keys ? 4 : 2) * head.width * kPageSize / kCacheLineBytes;
  const size_t page_bytes =
      sizeof(PageHeader) + (head.use_16bit_keys ? 3 : 2) * head.width * kPageSize;
  for (QueryRun run = find_next_run({first_page, 0, 0}, queries, q.row_count, page_count);
       run.count > 0 && run.page_index < segment_end_page;) {
    const QueryRun next = find_next_run(run, queries, q.row_count, page_count);
    const size_t total_prefetch_count = prefetch_count * count_row_groups(run.count);
    Accumulator page(head, get_page(run), run.page_index * kPageSize,
                     {get_page(next.count > 0 ? next : run),
                      (page_bytes + total_prefetch_count - 1) / total_prefetch_count});
    for_each_row_group(run.count, PageAccumulator::kMaxQueryCount, [&](int row_count, int offset) {
      const int first = run.first + offset;
      page.accumulate({q.values + first * q.stride, q.scales + first, q.stride, row_count},
                      q.scales + q.row_count + first, queries + first,
                      {softmax.denominators + first, softmax.maxima + first},
                      out + size_t(first) * head.width);
    });
    run = next;
  }

  for (int query = 0; query < q.row_count; ++query) {
    result.totals[query] = {softmax.maxima[query], sum_lanes(softmax.denominators[query])[0]};
  }
}

}  // namespace
}  // namespace tiercel::cpu
