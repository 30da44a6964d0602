#include "backends/cpu/experts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace tiercel::cpu {
namespace {

constexpr int kRoutingTaskTokens = 8;
constexpr float kExcludedKey = -std::numeric_limits<float>::infinity();

// Returns the index of the first maximum of `keys`, and excludes it from later calls.
int pop_best_index(std::span<float> keys) {
  const auto best = std::ranges::max_element(keys);
  *best = kExcludedKey;
  return int(best - keys.begin());
}

// Excludes the experts that are outside the best groups. Uses `group_keys` [group_count].
void exclude_other_groups(const RouterParams& router, std::span<float> keys,
                          std::span<float> group_keys) {
  const int group_size = router.expert_count / router.group_count;
  for (int group = 0; group < router.group_count; ++group) {
    float first = kExcludedKey, second = kExcludedKey;
    for (const float key : keys.subspan(group * group_size, group_size)) {
      second = std::max(second, std::min(first, key));
      first = std::max(first, key);
    }
    group_keys[group] = first + second;
  }
  for (int rank = 0; rank < router.groups_per_token; ++rank) pop_best_index(group_keys);
  for (int group = 0; group < router.group_count; ++group) {
    if (group_keys[group] == kExcludedKey) continue;
    std::ranges::fill(keys.subspan(group * group_size, group_size), kExcludedKey);
  }
}

void compute_router_scores(const RouterParams& router, const float* logits,
                           std::span<float> scores) {
  if (router.use_sigmoid) {
    for (size_t i = 0; i < scores.size(); ++i) scores[i] = 1 / (1 + std::exp(-logits[i]));
    return;
  }
  const float max_logit = *std::max_element(logits, logits + scores.size());
  float sum = 0;
  for (size_t i = 0; i < scores.size(); ++i) sum += scores[i] = std::exp(logits[i] - max_logit);
  for (float& score : scores) score /= sum;
}

// Sets the expert and the weight of one token's assignments. `scratch` is [3 * expert_count].
void select_experts(const RouterParams& router, const float* logits, const float* bias,
                    float* scratch, std::span<Experts::Assignment> selected) {
  const size_t count = router.expert_count;
  const std::span scores(scratch, count), keys(scratch + count, count);
  compute_router_scores(router, logits, scores);
  for (size_t i = 0; i < count; ++i) keys[i] = scores[i] + (bias ? bias[i] : 0);
  if (router.groups_per_token < router.group_count) {
    exclude_other_groups(router, keys, {scratch + 2 * count, size_t(router.group_count)});
  }
  float sum = 1e-20f;  // Every selected sigmoid may underflow to zero.
  for (Experts::Assignment& assignment : selected) {
    assignment.expert = pop_best_index(keys);
    sum += assignment.weight = scores[assignment.expert];
  }
  const float factor = router.renormalize ? router.scale / sum : router.scale;
  for (Experts::Assignment& assignment : selected) assignment.weight *= factor;
}

}  // namespace

void Experts::route_tokens(TensorView logits, const RouterParams& router,
                           const FloatVector& selection_bias, const FloatVector& expert_scales) {
  const MatrixView rows(logits);
  experts_per_token_ = router.experts_per_token;
  assignments_.resize(size_t(rows.row_count) * experts_per_token_);
  cpu_.reserve_scratch(3 * pad_width(router.expert_count));
  cpu_.pool.run("route", ceil_div(rows.row_count, kRoutingTaskTokens), [&](int task, int thread) {
    const int first = task * kRoutingTaskTokens;
    for (int token = first; token < std::min(rows.row_count, first + kRoutingTaskTokens); ++token) {
      select_experts(
          router, rows[token], selection_bias.values, cpu_.get_scratch(thread),
          std::span(assignments_).subspan(token * experts_per_token_, experts_per_token_));
    }
  });
  if (expert_scales.values) {
    for (Assignment& assignment : assignments_) {
      assignment.weight *= expert_scales.values[assignment.expert];
    }
  }
  sort_assignments(router.expert_count);
}

// A counting sort by expert.
void Experts::sort_assignments(int expert_count) {
  std::vector<int> next_rows(expert_count);
  for (const Assignment& assignment : assignments_) ++next_rows[assignment.expert];
  groups_.clear();
  for (int expert = 0, first = 0; expert < expert_count; ++expert) {
    const int count = std::exchange(next_rows[expert], first);
    if (count > 0) groups_.push_back({expert, first, first + count});
    first += count;
  }
  row_tokens_.resize(assignments_.size());
  for (int index = 0; Assignment& assignment : assignments_) {
    assignment.row = next_rows[assignment.expert]++;
    row_tokens_[assignment.row] = index++ / experts_per_token_;
  }
}

void Experts::grouped_linear(TensorView in, RowKind in_kind, const Norm* norm,
                             std::span<const Linear> experts, Epilogue epilogue, TensorView out) {
  const auto input_rows = in_kind == RowKind::kToken ? row_tokens_ : std::span<const int>();
  cpu::grouped_linear(cpu_, MatrixView(in), input_rows, norm, experts, groups_, epilogue,
                      MatrixView(out));
}

void Experts::add_assignments(TensorView assignments, TensorView sum) {
  const MatrixView in(assignments), out(sum);
  const int width = sum.column_count;
  cpu_.pool.run("sum experts", out.row_count, [&](int token, int) {
    float* const total = out[token];
    for (int rank = 0; rank < experts_per_token_; ++rank) {
      const Assignment assignment = assignments_[token * experts_per_token_ + rank];
      const float* const values = in[assignment.row];
      for (int i = 0; i < width; ++i) total[i] += assignment.weight * values[i];
    }
  });
}

}  // namespace tiercel::cpu
