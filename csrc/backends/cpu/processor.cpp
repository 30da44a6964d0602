#include "backends/cpu/processor.h"

#include "backends/cpu/dispatch.h"
#include "backends/hartley.h"

namespace tiercel::cpu {

Processor::Processor(int thread_count, std::string_view isa, bool profiled,
                     std::vector<NumaNode> numa_nodes)
    : kernels(select_kernels(isa)),
      pool(thread_count, profiled),
      numa(std::move(numa_nodes), pool) {}

void Processor::lock() {
  std::unique_lock guard(mutex_);
  const uint64_t ticket = next_ticket_++;
  ticket_changed_.wait(guard, [&] { return current_ticket_ == ticket; });
}

void Processor::unlock() {
  const std::lock_guard guard(mutex_);
  ++current_ticket_;
  ticket_changed_.notify_all();
}

Rotation Processor::get_rotation(int width, const float* prescale) {
  const int slice_count = count_rotation_slices(width);
  std::vector<float>& table = hartley_tables_[width];
  if (table.empty()) {
    for (int row = 0; row <= slice_count / 2; ++row) {
      for (int column = 0; column < slice_count; ++column) {
        const HartleyTwiddle twiddle = compute_hartley_twiddle(width, row * column);
        table.push_back(2 * column < slice_count ? twiddle.cosine : twiddle.negated_sine);
      }
    }
  }
  return {width, slice_count, prescale, table.data()};
}

void Processor::reserve_scratch(size_t float_count) {
  if (float_count <= scratch_stride_) return;
  const size_t stride = size_t(pad_width(int(float_count)));
  scratch_.reserve(stride * pool.size());
  scratch_stride_ = stride;
}

}  // namespace tiercel::cpu
