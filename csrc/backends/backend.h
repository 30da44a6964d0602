// The operations that a forward pass is written in.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backends/expert_ops.h"
#include "backends/op_params.h"
#include "backends/recurrent_ops.h"
#include "backends/sampling.h"

namespace tiercel {

// The KV cache that a backend allocates. The default is the smallest, for use without attention.
struct KvCacheConfig {
  std::vector<KvGroupSpec> groups = {{{{1, 1, 1}}}};
  int page_count = 1;
  std::vector<Rope> ropes = {};
  size_t state_slot_size = 0;  // see StateLayout
  int state_slot_count = 0;

  // A GPU keeps fp16 keys and values unless it was opened for 8 bits.
  KvCacheConfig with_gpu_kv_bits(int bits) const {
    KvCacheConfig config = *this;
    for (KvGroupSpec& group : config.groups) group.heads.use_16bit_keys |= bits > 8;
    return config;
  }

  // Returns the size of a page, given the device's size of one layer in a page.
  size_t get_page_bytes(size_t (*get_layer_bytes)(const HeadShape&)) const {
    size_t bytes = 0;
    for (const KvGroupSpec& group : groups) {
      bytes = std::max(bytes, group.layer_count * get_layer_bytes(group.heads));
    }
    return bytes;
  }
};

struct EmbeddingLookup {
  const EmbeddingTable* table;
  std::span<const int32_t> rows;  // an index into `table` for each token; may be pending tokens
};

// Rows [first, first + count) are added in order to `sum` [column_count], which is host memory.
struct PoolTask {
  int first, count;
  float* sum;
};

// One model's activations and KV pages on a device. Every operation is batch-invariant: a row's
// result does not depend on the other rows. The exceptions are on a GPU: bf16 matmuls, and
// pool_rows().
//
// Operations take effect in order, and have read their host arguments when they return. What they
// write to host memory is valid once wait_for_step() has returned for their step.
class Backend {
 public:
  Backend(int logit_row_limit, bool asynchronous)
      : max_logit_rows(logit_row_limit), is_asynchronous(asynchronous) {}
  virtual ~Backend() = default;

  const int max_logit_rows;    // in one call of sample()
  const bool is_asynchronous;  // If so, a second step may be submitted before the first completes.

  // A CPU backend for the experts that do not fit on a GPU, or null.
  std::unique_ptr<Backend> host_backend;

  // The lock is held for every call, so that models can share a device.
  virtual void lock() = 0;
  virtual void unlock() = 0;

  // Allocates a float32 tensor that lasts as long as the backend. An operation may overwrite the
  // allocated rows that follow the slice that it is given.
  virtual TensorView allocate(int row_count, int column_count) = 0;

  // Allocates a tensor for the output of attend() or of an activation, which only a linear()
  // without a norm may read. That quantizes its input anyway, so a backend may choose a narrower
  // dtype.
  virtual TensorView allocate_operand(int row_count, int column_count) {
    return allocate(row_count, column_count);
  }

  // Each points a view of host memory at the backend's own copy, if the backend needs one.
  virtual void upload_weights(Linear&) {}
  virtual void upload_weights(Norm&, int /*width*/) {}
  virtual void upload_weights(EmbeddingTable&) {}
  virtual void upload_weights(FloatVector&) {}

  virtual std::unique_ptr<PackedLora> pack_lora(const Linear& base, const LoraWeights&) = 0;

  // Sets the slot of each row, for write_kv() and attend() in the layers of one cache group.
  virtual void set_token_slots(int group, std::span<const TokenSlot>) = 0;

  // Sets each row of `out` to the sum of its lookups.
  virtual void embed(std::span<const EmbeddingLookup>, TensorView out) = 0;

  // out = epilogue(layer(norm(in))). `norm` may be null.
  virtual void linear(TensorView in, const Norm* norm, const Linear& layer, Epilogue,
                      TensorView out, std::span<const LoraRows>) = 0;

  virtual ExpertOps& get_expert_ops() = 0;
  virtual RecurrentOps& get_recurrent_ops() = 0;

  // sum += norm(in). The norm is skipped if it has no weight.
  virtual void add_normalized(TensorView in, const Norm&, TensorView sum) = 0;

  // Updates `rows` in place. They are float32, except that a kind with factors also takes an
  // operand.
  virtual void transform_rows(const RowTransform&, TensorView rows) = 0;

  // `keys` and `values` are [tokens, kv_heads * head_size], and may be the same view.
  virtual void write_kv(const AttentionParams&, TensorView keys, TensorView values) = 0;

  // `queries` and `out` are [tokens, query_heads * head_size].
  virtual void attend(const AttentionParams&, TensorView queries, TensorView out) = 0;

  virtual void copy_page(int32_t source, int32_t destination) = 0;

  // Attention multiplies a page's unwritten slots by zero, so they must not decode as NaN. A page
  // must therefore be cleared before it is used with another HeadShape than it last had.
  virtual void clear_page(int32_t page) = 0;

  void apply_page_copies(std::span<const PageCopy> copies) {
    for (const auto [source, destination] : copies) {
      if (source == kNoPage) {
        clear_page(destination);
      } else {
        copy_page(source, destination);
      }
    }
  }

  // Moves the rows at `indices`, which ascend, to the front of the tensor.
  virtual void compact_rows(TensorView, std::span<const int> indices) = 0;

  // `logits` is [tasks, vocab_size].
  virtual void sample(TensorView logits, std::span<const SampleTask> tasks,
                      std::span<Sample> out) = 0;

  // Normalizes the rows, and adds ranges of them to host memory.
  virtual void pool_rows(TensorView, const Norm&, std::span<const PoolTask>) = 0;

  // Each copies the first values.size() columns of one row of a float32 tensor.
  virtual void write_row(TensorView, int row, std::span<const float> values) = 0;
  virtual void read_row(TensorView, int row, std::span<float> values) = 0;

  // Each copies whole float32 rows between a tensor and host memory. A download waits for all
  // earlier operations.
  virtual void download_rows(TensorView from, TensorView host) {
    for (int row = 0; row < from.row_count; ++row) {
      auto* values = static_cast<float*>(host.slice_rows(row, 1).data);
      read_row(from, row, {values, size_t(from.column_count)});
    }
  }
  virtual void upload_rows(TensorView host, TensorView to) {
    for (int row = 0; row < to.row_count; ++row) {
      const auto* values = static_cast<const float*>(host.slice_rows(row, 1).data);
      write_row(to, row, {values, size_t(to.column_count)});
    }
  }

  // Calls `run_layers`, or repeats the operations that it made in an earlier step of the same
  // shape. They must depend only on `row_count`, and a backend may be given only one such function.
  virtual void run_repeatable(int /*row_count*/, const std::function<void()>& run_layers) {
    run_layers();
  }

  // Starts the operations that are queued, and returns whether any is still running.
  virtual bool flush_and_poll() { return false; }
  virtual void submit_step() {}
  virtual void wait_for_step() {}  // the oldest that was submitted and has not been waited for

  void synchronize() {
    submit_step();
    wait_for_step();
  }
};

}  // namespace tiercel
