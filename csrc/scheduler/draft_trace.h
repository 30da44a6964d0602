// A record of what a draft model predicted for one request, for diagnostics.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

namespace tiercel {

// The step thread writes it until the request has finished.
struct DraftTrace {
  struct Entry {
    std::vector<int32_t> tokens;  // the sequence, then `draft_count` draft tokens
    size_t draft_count;
    std::vector<float> logits = {};  // that follow `tokens`
  };

  std::deque<Entry> entries;
};

}  // namespace tiercel
