#include "kv/kv_cache_layout.h"

#include <algorithm>
#include <bit>

#include "tensor/alignment.h"

namespace tiercel {
namespace {

// Each group costs a page table per sequence and an attention plan per step.
constexpr int kMaxGroupCount = 8;

// Padding costs more in a full-attention group, which has more pages in a long sequence. The layout
// is optimized for a sequence of this many windows.
constexpr int kFullAttentionWeight = 4;

// Returns a size that is proportional to the bytes of one layer in a page.
int64_t estimate_layer_size(const KvLayerSpec& spec) {
  return int64_t(spec.heads.kv_heads) * std::bit_ceil(unsigned(spec.heads.head_size));
}

// Returns the index of the last group with `spec`, after appending one if there is none.
int find_or_add_group(std::vector<KvGroupSpec>& groups, const KvLayerSpec& spec) {
  for (int index = int(groups.size()) - 1; index >= 0; --index) {
    if (spec == groups[index]) return index;
  }
  groups.push_back({spec, 0});
  return int(groups.size()) - 1;
}

// Returns the page size, in the units of estimate_layer_size(), at which a sequence takes the least
// memory. `types` has one entry for each distinct spec.
int64_t choose_page_capacity(std::span<const KvGroupSpec> types) {
  std::vector<int64_t> candidates;
  int64_t min_capacity = 0;
  for (const KvGroupSpec& type : types) {
    const int64_t size = estimate_layer_size(type);
    min_capacity = std::max(min_capacity, size);
    for (int count = 1; count <= type.layer_count; ++count) candidates.push_back(count * size);
  }
  std::ranges::sort(candidates, std::greater());  // A tie goes to the larger page.
  int64_t best_capacity = candidates.front();
  int64_t best_cost = INT64_MAX;
  for (const int64_t capacity : candidates) {
    if (capacity < min_capacity) break;
    int group_count = 0;
    int64_t cost = 0;
    for (const KvGroupSpec& type : types) {
      const int count = ceil_div(type.layer_count, int(capacity / estimate_layer_size(type)));
      group_count += count;
      cost += capacity * count * (type.window == 0 ? kFullAttentionWeight : 1);
    }
    if (group_count <= kMaxGroupCount && cost < best_cost) {
      best_capacity = capacity;
      best_cost = cost;
    }
  }
  return best_capacity;
}

}  // namespace

KvCacheLayout plan_decoder_kv_layout(std::span<const KvLayerSpec> layers) {
  std::vector<KvGroupSpec> types;
  for (const KvLayerSpec& spec : layers) ++types[find_or_add_group(types, spec)].layer_count;
  const int64_t capacity = choose_page_capacity(types);

  KvCacheLayout layout;
  for (const KvLayerSpec& spec : layers) {
    int group = find_or_add_group(layout.groups, spec);
    if ((layout.groups[group].layer_count + 1) * estimate_layer_size(spec) > capacity) {
      group = int(layout.groups.size());
      layout.groups.push_back({spec, 0});
    }
    layout.layers.push_back({group, layout.groups[group].layer_count++});
  }
  return layout;
}

KvCacheLayout plan_encoder_kv_layout(std::span<const KvLayerSpec> layers) {
  KvCacheLayout layout;
  for (const KvLayerSpec& spec : layers) {
    const int group = find_or_add_group(layout.groups, {spec.heads});
    layout.groups[group].layer_count = 1;
    layout.layers.push_back({group, 0});
  }
  return layout;
}

}  // namespace tiercel
