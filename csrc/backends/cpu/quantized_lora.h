// The LoRA weights of one linear layer, quantized to int8: y += lora_b (lora_a x).
//
// lora_a is rotated like q8 weights, so with a q8 layer both read the same quantized input.
#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/processor.h"

namespace tiercel::cpu {

// Allocates from huge pages, which a single matrix's LoRA weights are too small to get. A step with
// many adapters would otherwise miss the TLB on every few tiles.
class LoraArena {
 public:
  // Returns zeroed memory. A slab is unmapped when all of its allocations have been released.
  std::shared_ptr<uint8_t> allocate_bytes(size_t size);

 private:
  std::weak_ptr<Buffer<uint8_t>> slab_;
  size_t slab_size_ = 0, used_size_ = 0;
};

class QuantizedLora final : public PackedLora {
 public:
  QuantizedLora(Processor&, LoraArena&, const Linear& base, const LoraWeights&);

  // Returns the rank, padded to the four columns that the microkernel reads at a time.
  int get_padded_rank() const { return padded_rank_; }

  // Computes lora_a x for one input row, and quantizes it into `out` [padded rank], as an input
  // row of Kernels::expand_lora(). Uses `scratch` [padded rank].
  RowScale shrink(const Kernels&, const int8_t* x, RowScale, float* scratch, int8_t* out) const;

  // Returns the rows of lora_b that correspond to tile `index` of the layer.
  LoraTile get_tile(int index) const {
    return {lora_b_ + size_t(index) * get_tile_bytes(), get_tile_bytes(), block_rank_,
            &first_columns_[index * kWeightTileRows / kLoraBlockRows]};
  }

 private:
  int get_tile_bytes() const { return kWeightTileRows * (int(sizeof(float)) + block_rank_); }
  void find_block_columns(const LoraWeights&, int row_count);

  const int width_, padded_rank_;
  int block_rank_ = 4;               // LoraTile::rank
  std::vector<int> first_columns_;   // for each block of kLoraBlockRows rows
  std::shared_ptr<uint8_t> memory_;  // lora_a [padded rank][width] as value + 128, then lora_b
  uint8_t* lora_b_;                  // the bytes of each LoraTile
};

}  // namespace tiercel::cpu
