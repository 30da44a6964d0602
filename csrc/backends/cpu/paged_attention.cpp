#include "backends/cpu/paged_attention.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

namespace tiercel::cpu {
namespace {

// The queries in one task: enough to amortize reading a page, and few enough to stay in L1.
constexpr int kMaxTaskQueries = 48;
constexpr int kCacheLineFloats = kCacheLineBytes / sizeof(float);
constexpr int kSegmentTokens = kSegmentPages * kPageSize;

// The tasks for each thread that a split by rows, and one by segments, aims for.
constexpr int kRowTasksPerThread = 5, kSegmentTasksPerThread = 8;

// A step whose segments' results would take more splits fewer sets of rows.
constexpr size_t kMaxSegmentResultFloats = 8 << 20;

// The keys of this many adjacent slots share cache lines, so one task writes them all.
constexpr int kWriteSetSlots = kCacheLineBytes / 4;
constexpr int kMinWriteTaskHeads = 16;  // summed over the task's rows

int get_head_width(HeadShape shape) {
  return int(std::bit_ceil(unsigned(std::max(32, shape.head_size))));
}

size_t get_head_bytes(HeadShape shape) {
  return sizeof(PageHeader) + (shape.use_16bit_keys ? 3 : 2) * kPageSize * get_head_width(shape);
}

// A window extends equally far on both sides of its token. In a decoder, `visible` ends it earlier.
int get_window_start(const TokenSlot& slot, int window) {
  return window ? std::max(0, slot.position + 1 - window) : 0;
}

int get_window_end(const TokenSlot& slot, int window) {
  return window ? std::min(slot.visible, slot.position + window) : slot.visible;
}

float compute_query_factor(PositionScale scale, int position) {
  return 1 + scale.beta * std::log1p(float(position / scale.interval));
}

// The kernel prefetches each page while it multiplies the previous one, which leaves out the first.
void prefetch_first_page(const KvHeadView& head, const Query& query, int segment, size_t size) {
  const int position = std::max(query.window_start, segment * kSegmentTokens);
  if (position >= query.visible) return;
  const uint8_t* page = head.base + query.pages[position / kPageSize] * head.page_stride;
  for (size_t offset = 0; offset < size; offset += kCacheLineBytes)
    __builtin_prefetch(page + offset, 0, 2);
}

// A bump allocator over a thread's scratch.
struct ScratchAllocator {
  float* next;

  template <class T>
  T* allocate(int count) {
    return reinterpret_cast<T*>(std::exchange(next, next + get_float_count<T>(count)));
  }
  template <class T>
  static int get_float_count(int count) {
    return pad_width(ceil_div(count * int(sizeof(T)), sizeof(float)));
  }

  PartialAttention allocate_partial(int query_count, int width) {
    return {allocate<float>(query_count * width), allocate<SoftmaxTotal>(query_count)};
  }
  static int get_partial_float_count(int query_count, int width) {
    return get_float_count<float>(query_count * width) + get_float_count<SoftmaxTotal>(query_count);
  }
};

}  // namespace

PagedAttention::PagedAttention(Processor& cpu, KvPages& pages, RopeCache& rope_cache,
                               const KvLayerSpec& spec)
    : cpu_(cpu),
      shape_(spec.heads),
      window_(spec.window),
      width_(get_head_width(shape_)),
      max_task_rows_(std::max(1, kMaxTaskQueries * shape_.kv_heads / shape_.query_heads)),
      pages_(pages),
      rope_cache_(rope_cache) {}

size_t PagedAttention::get_layer_bytes(const HeadShape& shape) {
  return get_head_bytes(shape) * shape.kv_heads;
}

KvHeadView PagedAttention::get_kv_head(int layer, int kv_head) const {
  return {pages_.get_page(0) + (layer * shape_.kv_heads + kv_head) * get_head_bytes(shape_),
          pages_.get_page_bytes(), width_, shape_.use_16bit_keys};
}

// Returns whether two tokens read the same page at the start of the later one's window. That
// position is in both windows, so neither entry is kNoPage.
bool PagedAttention::share_pages(const TokenSlot& a, const TokenSlot& b) const {
  if (a.pages == b.pages) return true;
  const int position = get_window_start(a.position > b.position ? a : b, window_);
  return position < std::min(a.visible, b.visible) &&
         a.pages[position / kPageSize] == b.pages[position / kPageSize];
}

void PagedAttention::set_token_slots(std::span<const TokenSlot> slots) {
  slots_.assign(slots.begin(), slots.end());
  int32_t last_page = 0;
  for (const TokenSlot& slot : slots)
    last_page = std::max(last_page, slot.pages[slot.position / kPageSize]);
  pages_.commit_pages(last_page);
  sort_rows();
  planned_window_.reset();

  write_set_starts_.clear();
  for (int row = 0; row < int(slots.size()); ++row) {
    if (row == 0 || slots[row].position % kWriteSetSlots == 0 ||
        slots[row].pages != slots[row - 1].pages)
      write_set_starts_.push_back(row);
  }
  write_set_starts_.push_back(int(slots.size()));
}

HeadParams PagedAttention::make_head_params(const Norm& norm, const RopeTable& rope) const {
  return {shape_.head_size,       width_, shape_.use_16bit_keys,
          get_head_bytes(shape_), &norm,  rope.pair_count};
}

// Orders the rows so that sequences that share pages are adjacent. Only the pages in the window are
// compared, and only once for each sequence, so the cost does not grow with rows times context
// length.
void PagedAttention::sort_rows() {
  sequences_.clear();
  for (int first = 0, end = 0; first < int(slots_.size()); first = end) {
    const int32_t* pages = slots_[first].pages;
    while (end < int(slots_.size()) && slots_[end].pages == pages) ++end;
    const int first_index = get_window_start(slots_[first], window_) / kPageSize;
    const int end_index =
        ceil_div(std::max(slots_[first].visible, slots_[end - 1].visible), kPageSize);
    sequences_.push_back({first, end, first_index, {pages + first_index, pages + end_index}});
  }
  std::ranges::stable_sort(sequences_, [](const SequenceRows& a, const SequenceRows& b) {
    if (a.first_page_index != b.first_page_index) return a.first_page_index < b.first_page_index;
    return std::ranges::lexicographical_compare(a.pages, b.pages);
  });
  sorted_rows_.clear();
  for (const SequenceRows& sequence : sequences_) {
    for (int row = sequence.first; row < sequence.end; ++row) sorted_rows_.push_back(row);
  }
}

// Splits sorted_rows_ into sets of rows that share pages.
void PagedAttention::partition_rows(int window) {
  // Smaller sets read a shared page more often, but leave no thread idle. Whole segments can go to
  // different threads instead.
  int64_t unit_count = 0;
  for (const TokenSlot& slot : slots_) {
    const int length = get_window_end(slot, window) - get_window_start(slot, window);
    unit_count += std::max(1, length / kSegmentTokens) * shape_.kv_heads;
  }
  const int64_t balanced_rows = (unit_count - 1) / (kRowTasksPerThread * cpu_.pool.size()) + 1;
  const auto max_rows = std::min<int64_t>(max_task_rows_, std::max<int64_t>(2, balanced_rows));
  row_set_starts_.clear();
  for (int i = 0; i < int(sorted_rows_.size()); ++i) {
    if (i == 0 || i - row_set_starts_.back() == max_rows ||
        !share_pages(slots_[sorted_rows_[i]], slots_[sorted_rows_[i - 1]])) {
      row_set_starts_.push_back(i);
    }
  }
  row_set_starts_.push_back(int(sorted_rows_.size()));
}

// Returns the tasks of one KV head, with no split_index yet. A set of rows that would be much
// longer than a balanced task is divided by segments.
std::vector<PagedAttention::Task> PagedAttention::list_row_set_tasks(int window) const {
  struct RowSet {
    int first_segment = INT32_MAX, end_segment = 0;
    int64_t cost = 0;  // the positions that its rows attend to
  };
  std::vector<RowSet> sets(row_set_starts_.size() - 1);
  int64_t total_cost = 0;
  for (int index = 0; RowSet& set : sets) {
    for (int i = row_set_starts_[index]; i < row_set_starts_[index + 1]; ++i) {
      const TokenSlot& slot = slots_[sorted_rows_[i]];
      const int start = get_window_start(slot, window), end = get_window_end(slot, window);
      set.first_segment = std::min(set.first_segment, start / kSegmentTokens);
      set.end_segment = std::max(set.end_segment, ceil_div(end, kSegmentTokens));
      set.cost += end - start;
    }
    total_cost += set.cost * shape_.kv_heads;
    ++index;
  }
  const int thread_count = cpu_.pool.size();
  const int64_t task_cost = total_cost / (kSegmentTasksPerThread * thread_count) + 1;
  std::vector<Task> tasks;
  size_t result_floats = 0;
  for (int index = 0; const auto [first_segment, end_segment, cost] : sets) {
    const int segment_count = end_segment - first_segment;
    int task_count = int(std::max<int64_t>(1, std::min<int64_t>(cost / task_cost, segment_count)));
    const int row_count = row_set_starts_[index + 1] - row_set_starts_[index];
    const size_t set_floats = size_t(segment_count) * row_count * shape_.query_heads * width_;
    if (thread_count == 1 || result_floats + set_floats > kMaxSegmentResultFloats) task_count = 1;
    if (task_count > 1) result_floats += set_floats;
    for (int part = 0; part < task_count; ++part) {
      tasks.push_back({index, 0, first_segment + segment_count * part / task_count,
                       first_segment + segment_count * (part + 1) / task_count, -1});
    }
    ++index;
  }
  return tasks;
}

void PagedAttention::plan_tasks(int window) {
  partition_rows(window);
  const std::vector<Task> head_tasks = list_row_set_tasks(window);
  // If there are more threads than tasks, the query heads of one KV head are split across tasks
  // too.
  const int queries_per_kv_head = shape_.query_heads / shape_.kv_heads;
  task_heads_ = queries_per_kv_head;
  while (task_heads_ > 1 &&
         (queries_per_kv_head % task_heads_ ||
          int(head_tasks.size()) * shape_.query_heads / task_heads_ < cpu_.pool.size()))
    --task_heads_;

  tasks_.clear(), splits_.clear();
  size_t result_floats = 0;
  for (auto first = head_tasks.begin(), end = first; first != head_tasks.end(); first = end) {
    const int row_set = first->row_set;
    while (end != head_tasks.end() && end->row_set == row_set) ++end;
    const int query_count = (row_set_starts_[row_set + 1] - row_set_starts_[row_set]) * task_heads_;
    const int first_segment = first->first_segment, end_segment = end[-1].end_segment;
    for (int head_set = 0; head_set < shape_.query_heads / task_heads_; ++head_set) {
      const int split_index = end - first > 1 ? int(splits_.size()) : -1;
      for (const Task& task : std::span(first, end))
        tasks_.push_back({row_set, head_set, task.first_segment, task.end_segment, split_index});
      if (split_index < 0) continue;
      splits_.push_back({first_segment, end_segment, result_floats, int(end - first)});
      result_floats += size_t(end_segment - first_segment) *
                       ScratchAllocator::get_partial_float_count(query_count, width_);
    }
  }
  segment_results_.reserve(std::bit_ceil(result_floats));
  // Row-major order keeps a thread on the rows that it wrote. If all rows share pages, head-major
  // order makes each thread read different KV heads instead.
  if (!slots_.empty() && share_pages(slots_[0], slots_.back()))
    std::ranges::stable_sort(tasks_, {}, &Task::head_set);
  planned_window_ = window;
}

void PagedAttention::write_kv(const AttentionParams& layer, MatrixView keys, MatrixView values) {
  const RopeTable rope = rope_cache_.get_table(layer.rope, width_, slots_);
  HeadParams head_params = make_head_params(layer.key_norm, rope);
  head_params.has_value_norm = layer.has_value_norm;
  const int row_set_count = int(write_set_starts_.size()) - 1;
  if (row_set_count == 0) return;
  // With too few sets of rows for the threads, their heads are split too.
  const int head_set_count = std::clamp(
      std::min(ceil_div(2 * cpu_.pool.size(), row_set_count),
               int(slots_.size()) * shape_.kv_heads / (row_set_count * kMinWriteTaskHeads)),
      1, shape_.kv_heads);
  cpu_.pool.run("write KV", row_set_count * head_set_count, [&](int task, int) {
    const int row_set = task / head_set_count, head_set = task % head_set_count;
    const int first_head = shape_.kv_heads * head_set / head_set_count;
    const int head_count = shape_.kv_heads * (head_set + 1) / head_set_count - first_head;
    const int column = first_head * shape_.head_size;
    const KvHeadView kv_head = get_kv_head(layer.kv.layer, first_head);
    for (int row = write_set_starts_[row_set]; row < write_set_starts_[row_set + 1]; ++row) {
      const int32_t* pages = slots_[row].pages;
      const int position = slots_[row].position;
      cpu_.kernels.write_kv(
          head_params, rope.get_cos_sin(row), keys[row] + column, values[row] + column, head_count,
          kv_head.base + pages[position / kPageSize] * kv_head.page_stride, position % kPageSize);
    }
  });
}

// Computes the task's segments. Returns whether all segments of its queries are now complete, in
// which case `sum` holds their merged result.
bool PagedAttention::attend_segments(const Task& task, const KvHeadView& head,
                                     const QuantizedRows& quantized, const Query* queries,
                                     float* scratch_floats, PartialAttention sum) {
  const Kernels& kernels = cpu_.kernels;
  const int count = quantized.row_count;
  ScratchAllocator scratch{scratch_floats};
  float* state = scratch.allocate<float>(count * kAttentionStateFloats);
  if (task.split_index < 0) {
    const PartialAttention next = scratch.allocate_partial(count, width_);
    kernels.attend(head, quantized, queries, task.first_segment, state, sum);
    for (int segment = task.first_segment + 1; segment < task.end_segment; ++segment) {
      kernels.attend(head, quantized, queries, segment, state, next);
      kernels.merge_attention(next, count, width_, sum);
    }
    return true;
  }

  Split& split = splits_[task.split_index];
  const auto get_result = [&](int segment) {
    const size_t stride = ScratchAllocator::get_partial_float_count(count, width_);
    float* start =
        segment_results_.data() + split.offset + (segment - split.first_segment) * stride;
    return ScratchAllocator{start}.allocate_partial(count, width_);
  };
  for (int segment = task.first_segment; segment < task.end_segment; ++segment)
    kernels.attend(head, quantized, queries, segment, state, get_result(segment));
  const std::atomic_ref finished_count(split.finished_count);
  if (++finished_count < split.task_count) return false;
  finished_count.store(0, std::memory_order_relaxed);  // for the next layer
  std::fill_n(sum.totals, count, SoftmaxTotal{});
  for (int segment = split.first_segment; segment < split.end_segment; ++segment)
    kernels.merge_attention(get_result(segment), count, width_, sum);
  return true;
}

void PagedAttention::attend(const AttentionParams& layer, MatrixView queries, MatrixView out) {
  if (planned_window_ != layer.window) plan_tasks(layer.window);
  const RopeTable rope = rope_cache_.get_table(layer.rope, width_, slots_);
  const HeadParams head_params = make_head_params(layer.query_norm, rope);
  const int queries_per_kv_head = shape_.query_heads / shape_.kv_heads;
  const int max_queries = max_task_rows_ * task_heads_;
  const int stride = shape_.use_16bit_keys ? 3 * width_ : width_;
  const float score_scale =
      layer.scale * std::numbers::log2e_v<float> / std::sqrt(float(shape_.head_size));
  cpu_.reserve_scratch(
      ScratchAllocator::get_float_count<int8_t>(max_queries * stride) +
      ScratchAllocator::get_float_count<RowScale>(2 * max_queries) +
      ScratchAllocator::get_float_count<Query>(max_queries) +
      ScratchAllocator::get_float_count<float>(max_queries * kAttentionStateFloats) +
      2 * ScratchAllocator::get_partial_float_count(max_queries, width_));

  cpu_.pool.run("attention", int(tasks_.size()), [&](int task_index, int thread) {
    const Task& task = tasks_[task_index];
    const int first_head = task.head_set * task_heads_;
    const KvHeadView head = get_kv_head(layer.kv.layer, first_head / queries_per_kv_head);
    const std::span rows(sorted_rows_.data() + row_set_starts_[task.row_set],
                         sorted_rows_.data() + row_set_starts_[task.row_set + 1]);
    const int count = int(rows.size()) * task_heads_;

    ScratchAllocator scratch{cpu_.get_scratch(thread)};
    auto* quantized = scratch.allocate<int8_t>(max_queries * stride);
    auto* scales = scratch.allocate<RowScale>(2 * max_queries);
    auto* task_queries = scratch.allocate<Query>(max_queries);
    const PartialAttention sum = scratch.allocate_partial(max_queries, width_);
    for (Query* query = task_queries; const int row : rows) {
      const TokenSlot& slot = slots_[row];
      const int window_start = get_window_start(slot, layer.window);
      const int window_end = get_window_end(slot, layer.window);
      for (int query_head = first_head; query_head < first_head + task_heads_; ++query_head) {
        const int offset = query_head * shape_.head_size;
        *query++ = {slot.pages,
                    window_start,
                    window_end,
                    queries[row] + offset,
                    rope.get_cos_sin(row),
                    out[row] + offset,
                    layer.sinks ? layer.sinks + query_head : nullptr};
        // The row stride is too large for the hardware prefetcher.
        for (int line = 0; line < shape_.head_size; line += kCacheLineFloats) {
          __builtin_prefetch(queries[row] + offset + line);
          if (task.split_index < 0) __builtin_prefetch(out[row] + offset + line, 1, 2);
        }
      }
    }
    prefetch_first_page(head, task_queries[0], task.first_segment, head_params.head_bytes);
    cpu_.kernels.quantize_queries(head_params, task_queries, count, score_scale, quantized, scales);
    if (layer.position_scale.beta != 0) {
      for (int query = 0; query < count; ++query) {
        const int position = slots_[rows[query / task_heads_]].position;
        scales[query].scale *= compute_query_factor(layer.position_scale, position);
      }
    }
    if (!attend_segments(task, head, {quantized, scales, size_t(stride), count}, task_queries,
                         scratch.next, sum))
      return;
    cpu_.kernels.normalize_attention(task_queries, count, width_, sum);
    cpu_.kernels.write_outputs(head_params, sum.numerators, task_queries, count);
  });
}

}  // namespace tiercel::cpu
