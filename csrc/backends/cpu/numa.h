// The placement of threads and memory on a machine with several NUMA nodes.
//
// Placement affects only speed, and a container may forbid these system calls, so their errors are
// ignored. With no nodes, every function does nothing.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/thread_pool.h"

namespace tiercel::cpu {

struct NumaNode {
  int id;
  std::vector<int> cpus;
  int thread_count;  // The pool's threads are assigned to the nodes in order.
};

class NumaPlacement {
 public:
  NumaPlacement() {}

  // Restricts each worker to the CPUs of its node. Thread 0 is any caller, so it is left alone: the
  // first node has a free core for it. Throws std::invalid_argument if the nodes do not fit `pool`.
  NumaPlacement(std::vector<NumaNode>, ThreadPool& pool);

  // Returns the node for `address` in a matrix that occupies [begin, end). Requires nodes.
  int find_node(uintptr_t address, uintptr_t begin, uintptr_t end) const;

  // Migrates each resident page of a matrix to the node of the thread that reads it. A memory
  // policy could not do that: mbind() does not apply to a shared file mapping, and a thread's
  // policy does not move what is already in the page cache. Pages that another process maps stay.
  void distribute_weights(std::span<const uint8_t>) const;

  // Makes the pages of an anonymous mapping alternate between the nodes, as they are first touched.
  void interleave_memory(std::span<uint8_t>) const;

 private:
  std::vector<NumaNode> nodes_;
  std::vector<int> thread_node_ids_;
};

}  // namespace tiercel::cpu
