#include "backends/cuda/paged_attention.h"

#include <cmath>
#include <numbers>

namespace tiercel::cuda {
namespace {

// The limit on partial results, which the memory plan reserves. Beyond it, a block processes all
// segments of its queries sequentially.
constexpr size_t kMaxPartialBytes = 128 << 20;

KvFormat get_checked_format(HeadShape shape) {
  if (shape.head_size <= kMaxHeadSize) return get_kv_format(shape);
  throw std::invalid_argument("head_size (" + std::to_string(shape.head_size) +
                              ") exceeds the GPU's maximum of " + std::to_string(kMaxHeadSize));
}

}  // namespace

PagedAttention::PagedAttention(Stream& stream, HeadShape shape, uint8_t* pages, size_t page_bytes,
                               const std::vector<Rope>& ropes)
    : stream_(stream),
      shape_(shape),
      format_(get_checked_format(shape)),
      page_bytes_(page_bytes),
      partial_floats_(size_t(shape.query_heads) * get_partial_floats(format_.width)),
      limits_{.queries_per_kv = shape.query_heads / shape.kv_heads,
              .large_task_queries = get_max_task_queries(format_.width, true),
              .small_task_queries = get_max_task_queries(format_.width, false),
              .min_task_count = ceil_div(stream.get_sm_count(), shape.kv_heads),
              .max_partial_count = int(kMaxPartialBytes / sizeof(float) / partial_floats_)},
      pages_(pages),
      ropes_{{nullptr, nullptr, 0, 1}} {
  for (const auto& [frequencies, magnitude, axes] : ropes) {
    ropes_.push_back({stream.copy_to_device(frequencies.data(), frequencies.size()),
                      axes.empty() ? nullptr : stream.copy_to_device(axes.data(), axes.size()),
                      int(frequencies.size()), magnitude});
  }
}

template <class T>
PagedAttention::GridList<T> PagedAttention::stage_for_grid(const std::vector<T>& items) {
  return {stream_.stage<T>(items), items.empty() ? 0 : int(std::bit_ceil(items.size()))};
}

void PagedAttention::set_token_slots(std::span<const TokenSlot> tokens) {
  std::vector<KvSlot> slots;

  for (const TokenSlot& token : tokens) {
    const auto [time, row, column] = token.rope_offsets;
    slots.push_back({token.pages[token.position / kPageSize], token.position, {time, row, column}});
  }
  const AttentionPlan plan = plan_attention(tokens, limits_);
  slots_ = stream_.stage<KvSlot>(slots);
  page_tables_ = stream_.stage<int32_t>(plan.pages);
  query_rows_ = stream_.stage<QueryRow>(plan.query_rows);
  for (const bool is_large : {false, true}) tasks_[is_large] = stage_for_grid(plan.tasks[is_large]);
  merged_rows_ = stage_for_grid(plan.merged_rows);
  partials_ =
      partial_memory_.reserve<float>(plan.partial_count * partial_floats_, stream_.handle());
  cos_sin_ = stream_.reserve_rows(cos_sin_memory_, get_bucket_size(int(tokens.size())),
                                  int(ropes_.size()) * 2 * format_.width);
  has_cos_sin_.assign(ropes_.size(), false);
}

KvLayer PagedAttention::prepare_layer(const AttentionParams& layer) {
  const int rope = layer.rope + 1;
  const auto [frequencies, axes, pairs, magnitude] = ropes_[rope];
  const MatrixView cos_sin = cos_sin_.from_column(rope * 2 * format_.width);
  if (!has_cos_sin_[rope]) {
    stream_.launch(get_cos_sin_kernel(), {cos_sin.count}, kAttentionThreads,
                   {slots_, frequencies, axes, pairs, format_.width, magnitude, cos_sin});
    has_cos_sin_[rope] = true;
  }
  return {pages_ + layer.kv.layer * get_kv_layer_bytes(shape_),
          page_bytes_,
          shape_.kv_heads,
          shape_.head_size,
          cos_sin,
          pairs};
}

void PagedAttention::write_kv(const AttentionParams& layer, TensorView keys, TensorView values) {
  const int head_blocks =
      ceil_div(shape_.kv_heads * count_head_lanes(format_.width), kAttentionThreads);
  stream_.launch(get_write_kv_kernel(format_), {cos_sin_.count, head_blocks}, kAttentionThreads,
                 {prepare_layer(layer), slots_, layer.key_norm, layer.has_value_norm,
                  get_token_rows(keys), get_token_rows(values)});
}

void PagedAttention::attend(const AttentionParams& layer, TensorView queries, TensorView out) {
  const KvLayer kv_layer = prepare_layer(layer);
  const float softmax_scale =
      layer.scale * std::numbers::log2e_v<float> / std::sqrt(float(shape_.head_size));
  for (const bool is_large : {true, false}) {
    const auto [list, capacity] = tasks_[is_large];
    const auto count_shared_bytes = [&](int stage_shift) {
      return get_max_task_queries(format_.width, is_large) * format_.width * 2 +
             (format_.get_key_bytes() << stage_shift);
    };
    // Small tasks use fewer stages, so that several blocks fit on an SM.
    int stage_shift = is_large || format_.get_key_bytes() < 2 * kTileBytes ? 3 : 2;
    while (count_shared_bytes(stage_shift) > stream_.get_max_dynamic_shared_bytes()) {
      --stage_shift;
    }
    stream_.launch(
        get_attention_kernel(format_, is_large),
        {capacity * shape_.kv_heads * (format_.width / get_block_columns(format_.width))},
        count_attention_warpgroups(format_.width, is_large) * kWarpgroupThreads,
        {kv_layer, list, query_rows_, page_tables_, layer.query_norm, limits_.queries_per_kv,
         layer.window, softmax_scale, stage_shift, get_token_rows(queries), get_token_rows(out),
         partials_, layer.sinks, layer.position_scale},
        count_shared_bytes(stage_shift));
  }
  stream_.launch(
      get_merge_kernel(),
      {merged_rows_.capacity, ceil_div(shape_.query_heads * format_.width, 4 * kAttentionThreads)},
      kAttentionThreads,
      {merged_rows_.list, partials_, layer.sinks, shape_.query_heads, shape_.head_size,
       layer.window, format_, get_token_rows(out)});
}

}  // namespace tiercel::cuda
