// Runs a block's threads as fibers.
#include <sys/mman.h>

#include <algorithm>
#include <span>

#include "emulator.h"

// Saves the current fiber's callee-saved registers and stack pointer (x86-64 System V ABI), and
// restores those of another fiber.
extern "C" void emulator_switch_context(void** save, void* load);
asm(R"(
  .text
  .type emulator_switch_context, @function
emulator_switch_context:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
)");

namespace emulator {

uint3 thread_index, block_index;
dim3 block_size, grid_size;

namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = (128 << 10) + 192;  // The offset avoids cache set conflicts.

enum class State { kReady, kAtWarp, kAtBlock, kWaiting, kDone };

struct Fiber {
  void* stack;
  State state;
  void (*combine)(void* const*);
  void* operands;  // or the argument of is_ready
  bool (*is_ready)(void*, int);
  int value;
};

// The runtime's mutex allows only one grid to run at a time.
Fiber fibers[kMaxThreads];
void* scheduler;
void (*running_kernel)(const void*);
const void* running_args;
void* running_shared;
bool has_waited_for_previous;

Fiber& get_current_fiber() { return fibers[thread_index.x]; }

void suspend_fiber(State state) {
  get_current_fiber().state = state;
  emulator_switch_context(&get_current_fiber().stack, scheduler);
}

void run_fiber() {
  running_kernel(running_args);
  suspend_fiber(State::kDone);
}

// Runs a warp until all its lanes are blocked, which maximizes the skew between warps. Returns
// whether any lane ran.
bool run_warp(int first, bool reversed) {
  Fiber* const lanes = fibers + first;
  for (bool ran = false;;) {
    int waiting = 0, blocked = 0;
    for (int i = 0; i < 32; ++i) {
      Fiber& fiber = lanes[reversed ? 31 - i : i];
      thread_index.x = unsigned(&fiber - fibers);
      if (fiber.state == State::kReady ||
          (fiber.state == State::kWaiting && fiber.is_ready(fiber.operands, fiber.value))) {
        emulator_switch_context(&scheduler, fiber.stack);
        ran = true;
      }
      waiting += fiber.state == State::kAtWarp, blocked += fiber.state == State::kWaiting;
    }
    if (waiting == 0 || blocked > 0) return ran;
    void* operands[32];
    for (int lane = 0; lane < 32; ++lane) {
      if (waiting < 32 || lanes[lane].combine != lanes[0].combine)
        fail("a warp diverged at a collective");
      operands[lane] = lanes[lane].operands;
      lanes[lane].state = State::kReady;
    }
    lanes[0].combine(operands);
  }
}

void run_block(int threads, bool reversed) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  for (int i = 0; i < threads; ++i) {
    void** top = reinterpret_cast<void**>(stacks + (i + 1) * kStackBytes);
    top[-1] = nullptr, top[-2] = reinterpret_cast<void*>(run_fiber);
    fibers[i] = {top - 8, State::kReady, nullptr, nullptr, nullptr, 0};
  }
  for (;;) {
    bool ran = false;
    for (int first = 0; first < threads; first += 32)
      ran |= run_warp(reversed ? threads - 32 - first : first, reversed);
    const std::span block(fibers, threads);
    if (std::ranges::count(block, State::kDone, &Fiber::state) == threads) break;
    if (std::ranges::count(block, State::kAtBlock, &Fiber::state) == threads) {
      for (Fiber& fiber : block) fiber.state = State::kReady;
    } else if (!ran) {
      fail("deadlock: some threads wait at a barrier that the others never reach");
    }
  }
  require_no_copies();
}

}  // namespace

void run_grid(dim3 grid, dim3 block, void* shared, void (*kernel)(const void*), const void* args) {
  static bool reversed = false;  // Alternates, to expose dependence on execution order.
  reversed = !reversed;
  has_waited_for_previous = false, grid_size = grid;
  block_size = block, running_shared = shared, running_kernel = kernel, running_args = args;
  for (unsigned count = grid.x * grid.y, i = 0; i < count; ++i) {
    const unsigned index = reversed ? count - 1 - i : i;
    block_index = {index % grid.x, index / grid.x, 0};
    run_block(int(block.x), reversed != index % 2);
  }
  if (!has_waited_for_previous) fail("a grid ended without wait_for_previous_kernel()");
}

void* get_dynamic_shared() { return running_shared; }
void wait_for_previous_kernel() { has_waited_for_previous = true; }
void wait_at_block_barrier() { suspend_fiber(State::kAtBlock); }

void wait_until(bool (*is_ready)(void*, int), void* argument, int value) {
  if (is_ready(argument, value)) return;
  get_current_fiber().is_ready = is_ready, get_current_fiber().operands = argument,
  get_current_fiber().value = value;
  suspend_fiber(State::kWaiting);
}

void run_warp_collective(void (*combine)(void* const*), void* operands) {
  get_current_fiber().combine = combine, get_current_fiber().operands = operands;
  suspend_fiber(State::kAtWarp);
}

}  // namespace emulator
