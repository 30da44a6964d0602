// The threads, instruction set and scratch memory that CPU operations use.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "backends/cpu/buffer.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/numa.h"
#include "backends/cpu/thread_pool.h"

namespace tiercel::cpu {

// Several models may share one Processor. The caller of an operation holds its lock. That is a FIFO
// ticket lock, so busy models alternate instead of competing for the cores.
class Processor {
 public:
  Processor(int thread_count, std::string_view isa, bool profiled = false,
            std::vector<NumaNode> numa_nodes = {});
  Processor(int thread_count, const Kernels& table) : kernels(table), pool(thread_count, false) {}

  const Kernels& kernels;
  ThreadPool pool;
  const NumaPlacement numa;

  void lock();
  void unlock();

  // Returns the rotation for a padded width. It is valid as long as the Processor and `prescale`
  // are.
  Rotation get_rotation(int width, const float* prescale);

  // Reserves at least `float_count` floats of scratch for each thread, valid until the next call.
  void reserve_scratch(size_t float_count);
  float* get_scratch(int thread) const { return scratch_.data() + thread * scratch_stride_; }

  // Each returns memory for one operation's quantized input, valid until the next call.
  int8_t* reserve_quantized_values(size_t bytes) { return quantized_values_.reserve(bytes); }
  RowScale* reserve_quantized_scales(size_t row_count) {
    return quantized_scales_.reserve(row_count);
  }

 private:
  std::map<int, std::vector<float>> hartley_tables_;  // by width
  Buffer<float> scratch_;
  size_t scratch_stride_ = 0;
  Buffer<int8_t> quantized_values_;
  Buffer<RowScale> quantized_scales_;

  std::mutex mutex_;
  std::condition_variable ticket_changed_;
  uint64_t next_ticket_ = 0, current_ticket_ = 0;
};

}  // namespace tiercel::cpu
