#include "backends/cuda/attention_plan.h"

#include <algorithm>
#include <array>
#include <map>

namespace tiercel::cuda {
namespace {

// Consecutive rows of one sequence, whose `visible` does not decrease.
struct RowRun {
  int first_row, row_count;
  int page_table;  // its offset in AttentionPlan::pages
};

class AttentionPlanner {
 public:
  AttentionPlanner(std::span<const TokenSlot> tokens, const AttentionLimits& limits)
      : tokens_(tokens), limits_(limits) {}

  AttentionPlan build() && {
    const std::vector<RowRun> runs = find_runs();
    int large_task_count = 0;
    for (const RowRun& run : runs) {
      if (!is_small(run))
        large_task_count += ceil_div(count_queries(run), limits_.large_task_queries);
    }
    for (const RowRun& run : runs) {
      const int visible = tokens_[run.first_row + run.row_count - 1].visible;
      const int segment_count = ceil_div(visible, kSegmentTokens);
      const bool needs_parallelism = is_small(run) || 2 * large_task_count < limits_.min_task_count;
      if (segment_count > 1 && needs_parallelism &&
          plan_.partial_count + int64_t(run.row_count) * segment_count <=
              limits_.max_partial_count) {
        split_run(run, segment_count);
      } else {
        add_tasks(run, 0, INT32_MAX, !is_small(run) || segment_count > 1);
      }
    }
    for (const auto& [pages, segment] : full_segments_) add_shared_tasks(segment);
    for (auto& tasks : plan_.tasks) {
      std::ranges::stable_sort(tasks, {},
                               [](auto& task) { return task.first_page - task.end_page; });
    }
    return std::move(plan_);
  }

 private:
  // A segment that is entirely visible to every token of `runs`.
  struct FullSegment {
    int index;
    std::vector<RowRun> runs;
  };

  int count_queries(const RowRun& run) const { return run.row_count * limits_.queries_per_kv; }
  bool is_small(const RowRun& run) const {
    return count_queries(run) <= limits_.small_task_queries;
  }

  std::vector<RowRun> find_runs() {
    std::vector<RowRun> runs;
    for (int first = 0, end, row_count = int(tokens_.size()); first < row_count; first = end) {
      for (end = first + 1; end < row_count && tokens_[end].pages == tokens_[first].pages &&
                            tokens_[end].visible >= tokens_[end - 1].visible;) {
        ++end;
      }
      runs.push_back({first, end - first, int(plan_.pages.size())});
      const TokenSlot& last = tokens_[end - 1];
      plan_.pages.insert(plan_.pages.end(), last.pages,
                         last.pages + ceil_div(last.visible, kPageSize));
      for (int row = first; row < end; ++row) {
        plan_.query_rows.push_back({row, tokens_[row].position, tokens_[row].visible, -1});
      }
    }
    return runs;
  }

  void split_run(const RowRun& run, int segment_count) {
    for (QueryRow& row : std::span(plan_.query_rows).subspan(run.first_row, run.row_count)) {
      row.first_partial = plan_.partial_count;
      plan_.partial_count += segment_count;
      plan_.merged_rows.push_back(row);
    }
    const TokenSlot& first = tokens_[run.first_row];
    for (int index = 0; index < segment_count; ++index) {
      const int first_page = index * kSegmentPages;
      if (first.visible < (index + 1) * kSegmentTokens) {
        add_tasks(run, first_page, first_page + kSegmentPages, !is_small(run));
        continue;
      }
      if (first.pages[first_page + kSegmentPages - 1] == kNoPage) continue;  // behind the window
      std::array<int32_t, kSegmentPages + 1> key{index};
      std::copy_n(first.pages + first_page, kSegmentPages, key.begin() + 1);
      FullSegment& segment = full_segments_[key];
      segment.index = index;
      segment.runs.push_back(run);
    }
  }

  // Groups the queries of sequences with a common prefix, so that its pages are read once.
  void add_shared_tasks(const FullSegment& segment) {
    RowRun group = segment.runs[0];
    if (segment.runs.size() > 1) {
      group.first_row = int(plan_.query_rows.size()), group.row_count = 0;
      for (const RowRun& run : segment.runs) {
        for (int i = 0; i < run.row_count; ++i) {
          plan_.query_rows.push_back(QueryRow(plan_.query_rows[run.first_row + i]));
        }
        group.row_count += run.row_count;
      }
    }
    const int first_page = segment.index * kSegmentPages;
    add_tasks(group, first_page, first_page + kSegmentPages, !is_small(group));
  }

  // Adds tasks for the run's queries over the visible pages in [first_page, end_page).
  void add_tasks(const RowRun& run, int first_page, int end_page, bool is_large) {
    const int queries_per_kv = limits_.queries_per_kv,
              end = (run.first_row + run.row_count) * queries_per_kv;
    const int max_count = is_large ? limits_.large_task_queries : limits_.small_task_queries;
    for (int first = run.first_row * queries_per_kv; first < end; first += max_count) {
      const int count = std::min(max_count, end - first);
      int min_position = INT32_MAX, max_position = 0, max_visible = 0;
      for (int row = first / queries_per_kv; row <= (first + count - 1) / queries_per_kv; ++row) {
        min_position = std::min(min_position, plan_.query_rows[row].position);
        max_position = std::max(max_position, plan_.query_rows[row].position);
        max_visible = std::max(max_visible, plan_.query_rows[row].visible);
      }
      const int task_end = std::min(end_page, ceil_div(max_visible, kPageSize));
      if (first_page >= task_end) continue;
      plan_.tasks[is_large].push_back(
          {first, count, run.page_table, first_page, task_end, min_position, max_position});
    }
  }

  const std::span<const TokenSlot> tokens_;
  const AttentionLimits limits_;
  AttentionPlan plan_;
  std::map<std::array<int32_t, kSegmentPages + 1>, FullSegment>
      full_segments_;  // by index and pages
};

}  // namespace

AttentionPlan plan_attention(std::span<const TokenSlot> tokens, const AttentionLimits& limits) {
  return AttentionPlanner(tokens, limits).build();
}

}  // namespace tiercel::cuda
