// Assigns a model's attention layers to cache groups.
//
// A group is a set of layers with the same head shape and window, and a sequence has one page table
// per group. A page holds kPageSize tokens of every layer in one group. All groups allocate from
// one pool of equally sized pages, so no memory is set aside for either short or long sequences.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kv/recurrent_state.h"

namespace tiercel {

inline constexpr int32_t kNoPage = -1;

// If `source` is kNoPage, the destination is to be cleared.
struct PageCopy {
  int32_t source, destination;
};

struct HeadShape {
  int query_heads, kv_heads, head_size;
  // Queries and keys keep 16 bits, for a model whose scores need them. On a GPU, so do the values.
  bool use_16bit_keys = false;

  bool operator==(const HeadShape&) const = default;
};

// What one layer needs from the cache.
struct KvLayerSpec {
  HeadShape heads;
  int window = 0;  // 0 for full attention

  bool operator==(const KvLayerSpec&) const = default;
};

struct KvGroupSpec : KvLayerSpec {
  int layer_count = 1;
};

// Where a layer's keys and values are stored.
struct KvLayerIndex {
  int group = 0;
  int layer = 0;  // within the group
};

struct KvCacheLayout {
  std::vector<KvGroupSpec> groups;
  std::vector<KvLayerIndex> layers;  // one for each layer of the model
  StateLayout state = {};            // of the recurrent layers
};

// Splits the layers of each KvLayerSpec into the groups that leave the least of a page unused.
KvCacheLayout plan_decoder_kv_layout(std::span<const KvLayerSpec> layers);

// An encoder needs a layer's KV only during that layer, so layers with equal heads share storage.
KvCacheLayout plan_encoder_kv_layout(std::span<const KvLayerSpec> layers);

}  // namespace tiercel
