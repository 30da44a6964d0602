// Shared memory barriers (mbarrier). An asynchronous copy poisons its destination immediately and
// completes only when it is awaited.
#include <cstring>
#include <map>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

struct Copy {
  void* target;
  const void* source;
  int size;
};

std::map<Barrier*, std::vector<Copy>> committed_copies;

bool has_phase_ended(void* address, int parity) {
  Barrier& barrier = *static_cast<Barrier*>(address);
  if (barrier.pending_count == 0) {
    if (const auto node = committed_copies.extract(&barrier)) {
      for (const auto& [target, source, size] : node.mapped()) {
        std::memcpy(target, source, size);
        barrier.committed_bytes -= size;
      }
    }
    if (barrier.committed_bytes != 0) fail("a barrier expects other bytes than were copied");
    barrier.pending_count = barrier.arrival_count, barrier.parity ^= 1;
  }
  return barrier.parity != parity;
}

}  // namespace

void init_barrier(Barrier* barrier, int arrival_count) {
  *barrier = {arrival_count, arrival_count, 0, 0};
}

void arrive_at(Barrier* barrier) {
  has_phase_ended(barrier, 0);
  --barrier->pending_count;
}

void wait_for_phase(Barrier* barrier, int parity) { wait_until(has_phase_ended, barrier, parity); }

void start_copy(void* shared, const void* global, int size, Barrier* barrier) {
  if ((uintptr_t(shared) | uintptr_t(global) | size) % 16) fail("a bulk copy is misaligned");
  require_device_range(global, size);
  std::memset(shared, 0xff, size);
  committed_copies[barrier].push_back({shared, global, size});
}

void commit_copies(Barrier* barrier, int size) {
  arrive_at(barrier);
  barrier->committed_bytes = size;
}

void require_no_copies() {
  if (!committed_copies.empty()) fail("a block ended with a copy in flight");
}

}  // namespace emulator
