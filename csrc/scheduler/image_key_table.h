// Identifies images in the prefix cache, since their placeholder tokens are all equal.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "scheduler/prompt_images.h"

namespace tiercel {

// Assigns each distinct image a serial number, which replaces its tokens in the prefix cache's
// keys. Unlike a digest, it fits in one token, so two images differ from their first token on.
//
// The table is bounded. An image that it has evicted gets a new key, which only loses a cache hit.
class ImageKeyTable {
 public:
  // Returns a negative value, which differs from every token ID and from the keys of the 2^31
  // distinct images before this one.
  int32_t assign_key(uint32_t tenant, const ImageSpan& span) {
    if (recent_keys_.size() == kGenerationSize) older_keys_ = std::exchange(recent_keys_, {});
    const auto [entry, is_new] =
        recent_keys_.try_emplace({tenant, span.rows, span.columns, span.digest});
    if (is_new) {
      const auto older = older_keys_.find(entry->first);
      entry->second = older != older_keys_.end() ? older->second : int32_t(serial_++ | 1u << 31);
    }
    return entry->second;
  }

 private:
  static constexpr size_t kGenerationSize = 1 << 15;

  // By tenant, rows, columns and digest.
  std::map<std::tuple<uint32_t, int, int, std::string>, int32_t> recent_keys_, older_keys_;
  uint32_t serial_ = 0;
};

}  // namespace tiercel
