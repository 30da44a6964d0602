// One tenant's waiting sequences, ordered both by arrival and by the prefill that they need.
#pragma once

#include <map>
#include <utility>

#include "scheduler/sequence.h"

namespace tiercel {

// It does not own the sequences. Every operation takes logarithmic time.
class WaitingQueue {
 public:
  using SizeKey = std::pair<int, uint64_t>;  // uncached tokens when it was added, then arrival

  void add(Sequence& sequence, int uncached_tokens) {
    by_arrival_[sequence.arrival_index] =
        by_size_.emplace(SizeKey(uncached_tokens, sequence.arrival_index), &sequence).first;
  }

  // Returns whether the sequence was in the queue.
  bool remove(const Sequence& sequence) {
    const auto node = by_arrival_.extract(sequence.arrival_index);
    if (node) by_size_.erase(node.mapped());
    return bool(node);
  }

  bool empty() const { return by_arrival_.empty(); }
  Sequence& oldest() const { return *by_arrival_.begin()->second->second; }
  const std::map<SizeKey, Sequence*>& by_size() const { return by_size_; }

 private:
  std::map<SizeKey, Sequence*> by_size_;
  std::map<uint64_t, std::map<SizeKey, Sequence*>::iterator> by_arrival_;
};

}  // namespace tiercel
