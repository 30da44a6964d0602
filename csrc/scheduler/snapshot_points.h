// Chooses where in a prompt the recurrent state is worth a snapshot.
#pragma once

#include <vector>

#include "scheduler/scheduler_output.h"
#include "scheduler/waiting_queue.h"

namespace tiercel {

// Returns the candidates for a chunk, in any order; some may lie outside it. `waiting` is the queue
// of the sequence's tenant.
std::vector<SnapshotPoint> list_snapshot_points(const ScheduledChunk&, const WaitingQueue& waiting);

}  // namespace tiercel
