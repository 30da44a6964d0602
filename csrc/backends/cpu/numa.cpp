#include "backends/cpu/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <stdexcept>
#include <string>

#include "backends/cpu/buffer.h"

namespace tiercel::cpu {
namespace {

constexpr int kMaxNodeCount = 1024;  // the kernel's limit

}  // namespace

NumaPlacement::NumaPlacement(std::vector<NumaNode> nodes, ThreadPool& pool)
    : nodes_(std::move(nodes)) {
  int64_t thread_count = 0;
  for (const NumaNode& node : nodes_) {
    if (node.id < 0 || node.id >= kMaxNodeCount || node.thread_count < 1) {
      throw std::invalid_argument("invalid NUMA node " + std::to_string(node.id) + " with " +
                                  std::to_string(node.thread_count) + " threads");
    }
    thread_count += node.thread_count;
  }
  if (!nodes_.empty() && thread_count != pool.size()) {
    throw std::invalid_argument("numa_nodes have " + std::to_string(thread_count) +
                                " threads, expected " + std::to_string(pool.size()));
  }
  for (const NumaNode& node : nodes_) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (const int cpu : node.cpus) CPU_SET(cpu, &cpus);
    for (int index = 0; index < node.thread_count; ++index) {
      pool.set_worker_affinity(int(thread_node_ids_.size()), cpus);
      thread_node_ids_.push_back(node.id);
    }
  }
}

// The kernel migrates a huge page as a whole, so all of one must have the same node. One that is
// inside the matrix goes to the thread whose range of tiles contains its middle. The others, which
// several matrices share, alternate between the nodes.
int NumaPlacement::find_node(uintptr_t address, uintptr_t begin, uintptr_t end) const {
  const uintptr_t index = address / kHugePageBytes, start = index * kHugePageBytes;
  if (start < begin || start + kHugePageBytes > end) return nodes_[index % nodes_.size()].id;
  const size_t offset = start + kHugePageBytes / 2 - begin;
  return thread_node_ids_[offset * thread_node_ids_.size() / (end - begin)];
}

void NumaPlacement::distribute_weights(std::span<const uint8_t> weights) const {
  if (nodes_.empty()) return;
  const size_t page_bytes = sysconf(_SC_PAGESIZE);
  std::vector<uintptr_t> pages;
  std::vector<int> node_ids;
  const uintptr_t begin = uintptr_t(weights.data()), end = begin + weights.size();
  for (uintptr_t page = begin - begin % page_bytes; page < end; page += page_bytes) {
    pages.push_back(page);
    node_ids.push_back(find_node(page, begin, end));
  }
  std::vector<int> statuses(pages.size());
  syscall(SYS_move_pages, 0, pages.size(), pages.data(), node_ids.data(), statuses.data(),
          MPOL_MF_MOVE);
}

void NumaPlacement::interleave_memory(std::span<uint8_t> memory) const {
  if (nodes_.empty()) return;
  constexpr int kWordBits = sizeof(unsigned long) * CHAR_BIT;
  unsigned long mask[kMaxNodeCount / kWordBits] = {};
  for (const NumaNode& node : nodes_) mask[node.id / kWordBits] |= 1ul << node.id % kWordBits;
  // The kernel reads one bit fewer than the count that it is given.
  syscall(SYS_mbind, memory.data(), memory.size(), long(MPOL_INTERLEAVE), mask,
          long(kMaxNodeCount + 1), 0);
}

}  // namespace tiercel::cpu
