// The cosines and sines of a model's rotary position embeddings, at the positions of one batch.
#pragma once

#include <map>
#include <span>
#include <utility>
#include <vector>

#include "backends/cpu/processor.h"
#include "backends/op_params.h"

namespace tiercel::cpu {

// The default value stands for a layer without a rope.
struct RopeTable {
  const float* values = nullptr;  // [row][2][width]: cosines, then sines
  size_t stride = 0;
  int pair_count = 0;

  const float* get_cos_sin(int row) const { return values + row * stride; }
};

// All the layers and cache groups of a model share one RopeCache, so a step computes each table
// that it uses once.
class RopeCache {
 public:
  RopeCache(Processor& cpu, std::vector<Rope> ropes) : cpu_(cpu), ropes_(std::move(ropes)) {}

  // Returns the table of AttentionParams::rope for heads that are padded to `width`. It is valid
  // until the next call with the same `rope` and `width`.
  RopeTable get_table(int rope, int width, std::span<const TokenSlot>);

 private:
  struct Entry {
    std::vector<TokenSlot> slots;  // Only their positions and rope_offsets are read.
    std::vector<float> values;
  };

  void compute_entry(const Rope&, int width, std::span<const TokenSlot>, Entry&);

  Processor& cpu_;
  const std::vector<Rope> ropes_;
  std::map<std::pair<int, int>, Entry> entries_;  // by rope and width
};

}  // namespace tiercel::cpu
