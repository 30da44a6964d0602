// A vision transformer and its mergers, written once over Backend.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <span>

#include "backends/backend.h"
#include "model/weights.h"

namespace tiercel {

struct PatchCoordinates {
  int32_t row, column;
};

// One image or tile, in host memory. The patches of each token are consecutive, in raster order.
struct VisionInput {
  TensorView patches;                             // [patches, patch_input_size]
  TensorView position_embeddings;                 // [patches, hidden_size]
  std::span<const PatchCoordinates> coordinates;  // [patches], for RoPE's axes 1 and 2
};

// Unlike Transformer, it runs a layer one block of rows at a time, in two passes: the first writes
// the KV of all patches, and the second attends. It can therefore yield the device within a layer,
// and only the residual and the QKV grow with the image.
class VisionEncoder {
 public:
  // All layers must have the same config. The backend needs KV pages for `max_patch_count` tokens.
  // `block_rows` is a power of two, so that a GPU does not pad a block into the next one.
  VisionEncoder(std::unique_ptr<Backend>, ModelWeights, int max_patch_count, int block_rows);

  const ModelConfig& config() const { return weights_.config; }
  int max_patch_count() const { return max_patch_count_; }

  // Writes `output` [tokens, embedding_size], which is host memory. Concurrent calls take turns.
  void encode_patches(const VisionInput&, TensorView output);

 private:
  using Clock = std::chrono::steady_clock;

  void upload_weights();
  void allocate_buffers();
  void for_each_block(int row_count, int block_rows, const std::function<void(int, int)>&);
  void run_layer(int index, std::span<const TokenSlot>);
  void apply_linear(TensorView in, const Norm*, const Linear&, const ClipBounds&, Epilogue,
                    TensorView out);
  void add_to_residual(TensorView in, const Linear&, const ClipBounds&, const Norm& output_norm,
                       TensorView residual);
  void run_merger(int index, const Norm& patch_norm, TensorView output);

  const std::unique_ptr<Backend> backend_;
  ModelWeights weights_;
  const int max_patch_count_, block_rows_;
  std::vector<int32_t> page_table_;
  std::mutex mutex_;                    // guards the members below, and the KV pages
  Clock::time_point time_slice_start_;  // when the backend was last locked

  TensorView residual_, qkv_;                            // a row for each patch
  TensorView patches_, attention_output_, activations_;  // a row for each patch of a block
  TensorView sublayer_output_, normalized_, gate_up_;    // likewise, for output norms and clipping
  TensorView merged_, merger_activations_, embeddings_;  // a row for each token of a block
};

}  // namespace tiercel
