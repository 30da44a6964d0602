#include "backends/cpu/rope_cache.h"

#include <algorithm>
#include <cmath>

namespace tiercel::cpu {

RopeTable RopeCache::get_table(int rope, int width, std::span<const TokenSlot> slots) {
  if (rope < 0) return {};
  Entry& entry = entries_[{rope, width}];
  const auto has_same_rotation = [](const TokenSlot& a, const TokenSlot& b) {
    return a.position == b.position && a.rope_offsets == b.rope_offsets;
  };
  if (!std::ranges::equal(entry.slots, slots, has_same_rotation)) {
    compute_entry(ropes_[rope], width, slots, entry);
  }
  return {entry.values.data(), 2 * size_t(width), int(ropes_[rope].frequencies.size())};
}

void RopeCache::compute_entry(const Rope& rope, int width, std::span<const TokenSlot> slots,
                              Entry& entry) {
  entry.values.resize(slots.size() * 2 * width);
  entry.slots.assign(slots.begin(), slots.end());
  const size_t pair_count = rope.frequencies.size();
  cpu_.pool.run("rope table", int(slots.size()), [&](int row, int) {
    float* cosines = entry.values.data() + size_t(row) * 2 * width;
    float* sines = cosines + width;
    // The values after the last pair are not rotated.
    std::fill_n(cosines, width, 1.0f);
    std::fill_n(sines, width, 0.0f);
    for (size_t pair = 0; pair < pair_count; ++pair) {
      const int offset = rope.axes.empty() ? 0 : slots[row].rope_offsets[rope.axes[pair]];
      const float angle = float(slots[row].position + offset) * rope.frequencies[pair];
      cosines[pair] = cosines[pair_count + pair] = std::cos(angle) * rope.magnitude;
      sines[pair] = -(sines[pair_count + pair] = std::sin(angle) * rope.magnitude);
    }
  });
}

}  // namespace tiercel::cpu
