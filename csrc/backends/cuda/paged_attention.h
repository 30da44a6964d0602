// The KV cache on the GPU, and the launches that write and read it.
#pragma once

#include "backends/cuda/attention_plan.h"
#include "backends/cuda/stream.h"

namespace tiercel::cuda {

// Has the same interface as cpu::PagedAttention.
class PagedAttention {
 public:
  PagedAttention(Stream&, HeadShape, uint8_t* pages, size_t page_bytes, const std::vector<Rope>&);

  void set_token_slots(std::span<const TokenSlot>);
  void write_kv(const AttentionParams&, TensorView keys, TensorView values);
  void attend(const AttentionParams&, TensorView queries, TensorView out);

  // Appends what the launches take from the current token slots.
  void append_shape(Stream::Shape& shape) const {
    shape.insert(shape.end(), {uint64_t(slots_), uint64_t(partials_), uint64_t(tasks_[0].capacity),
                               uint64_t(tasks_[1].capacity), uint64_t(merged_rows_.capacity)});
  }

 private:
  struct DeviceRope {
    const float* frequencies;
    const int32_t* axes;
    int pairs;
    float magnitude;
  };
  // A staged list, with a grid size that is constant within the list's size bucket.
  template <class T>
  struct GridList {
    const DeviceList<T>* list = nullptr;
    int capacity = 0;
  };

  template <class T>
  GridList<T> stage_for_grid(const std::vector<T>&);
  KvLayer prepare_layer(const AttentionParams&);

  // Returns `tensor` as a kernel argument with one row per token slot, padded to the bucket size.
  MatrixView get_token_rows(const TensorView& tensor) const {
    return to_matrix_view(tensor.slice_rows(0, cos_sin_.count));
  }

  Stream& stream_;
  const HeadShape shape_;
  const KvFormat format_;
  const size_t page_bytes_, partial_floats_;  // the latter per token and segment
  const AttentionLimits limits_;
  uint8_t* const pages_;
  std::vector<DeviceRope> ropes_;  // the identity, followed by the model's
  ScratchBuffer cos_sin_memory_, partial_memory_;

  const DeviceList<KvSlot>* slots_ = nullptr;
  const DeviceList<int32_t>* page_tables_ = nullptr;
  const DeviceList<QueryRow>* query_rows_ = nullptr;
  GridList<AttentionTask> tasks_[2];  // small, then large
  GridList<QueryRow> merged_rows_;
  float* partials_ = nullptr;
  MatrixView cos_sin_;             // [row][rope][2][width]
  std::vector<bool> has_cos_sin_;  // per RoPE: whether this step has computed its table
};

}  // namespace tiercel::cuda
