#include "backends/cpu/quantized_lora.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace tiercel::cpu {
namespace {

// Quantizes `values` to int8, and returns the scale.
float quantize_unrotated(const float* values, int count, int8_t* quantized) {
  float abs_max = 0x1p-40f;
  for (int i = 0; i < count; ++i) abs_max = std::max(abs_max, std::abs(values[i]));
  const float inverse = 127 / abs_max;
  for (int i = 0; i < count; ++i)
    quantized[i] = int8_t(values[i] * inverse + std::copysign(0.5f, values[i]));
  return abs_max / 127;
}

}  // namespace

std::shared_ptr<uint8_t> LoraArena::allocate_bytes(size_t size) {
  const auto round_up = [](size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; };
  std::shared_ptr<Buffer<uint8_t>> slab = slab_.lock();
  if (!slab || used_size_ + size > slab_size_) {
    // With room for several allocations, the unused end of a slab is a small part of it.
    const size_t slab_size = round_up(8 * size, kHugePageBytes);
    slab_ = slab = std::make_shared<Buffer<uint8_t>>(slab_size);
    slab_size_ = slab_size, used_size_ = 0;
  }
  uint8_t* const start = slab->data() + used_size_;
  used_size_ += round_up(size, kCacheLineBytes);
  return {slab, start};
}

// Sets block_rank_ and first_columns_, so that each block's columns include its nonzero weights.
void QuantizedLora::find_block_columns(const LoraWeights& weights, int row_count) {
  for (int first_row = 0; first_row < pad_width(row_count); first_row += kLoraBlockRows) {
    int first = padded_rank_, end = 0;
    for (int row = first_row; row < std::min(row_count, first_row + kLoraBlockRows); ++row) {
      for (int column = 0; column < weights.rank; ++column) {
        if (weights.lora_b[size_t(row) * weights.rank + column] == 0) continue;
        first = std::min(first, column), end = std::max(end, column + 1);
      }
    }
    first_columns_.push_back(first);
    block_rank_ = std::max(block_rank_, ceil_div(std::max(0, end - first), 4) * 4);
  }
  for (int& first : first_columns_) first = std::min(first, padded_rank_ - block_rank_);
}

QuantizedLora::QuantizedLora(Processor& cpu, LoraArena& arena, const Linear& base,
                             const LoraWeights& weights)
    : width_(pad_width(base.columns)), padded_rank_(ceil_div(weights.rank, 4) * 4) {
  find_block_columns(weights, base.rows);
  const size_t lora_a_bytes = size_t(padded_rank_) * width_;
  memory_ = arena.allocate_bytes(lora_a_bytes +
                                 size_t(ceil_div(base.rows, kWeightTileRows)) * get_tile_bytes());
  uint8_t* const lora_a = memory_.get();
  lora_b_ = std::fill_n(lora_a, lora_a_bytes, 128);
  const auto* activation_prescale = reinterpret_cast<const float*>(base.packed);
  std::vector<float> weight_prescale(width_), x(3 * width_ + padded_rank_),
      lora_a_scales(padded_rank_);
  std::vector<int8_t> quantized(std::max(width_, padded_rank_));
  for (int i = 0; i < base.columns; ++i) weight_prescale[i] = 1 / activation_prescale[i];
  const Rotation rotation = cpu.get_rotation(width_, weight_prescale.data());

  // The scale of each row of lora_a is folded into lora_b, so that one scale suits all of lora_a x.
  for (int row = 0; row < weights.rank; ++row) {
    std::ranges::fill(x, 0.0f);
    std::copy_n(weights.lora_a + size_t(row) * base.columns, base.columns, x.data());
    lora_a_scales[row] =
        cpu.kernels.quantize(rotation, x.data(), x.data() + width_, quantized.data()).scale;
    for (int i = 0; i < width_; ++i) lora_a[size_t(row) * width_ + i] = uint8_t(quantized[i] + 128);
  }
  for (int row = 0; row < pad_width(base.rows); ++row) {
    std::fill_n(x.data(), padded_rank_, 0.0f);
    for (int i = 0; i < weights.rank && row < base.rows; ++i) {
      x[i] = weights.lora_b[size_t(row) * weights.rank + i] * lora_a_scales[i];
    }
    uint8_t* tile = lora_b_ + size_t(row / kWeightTileRows) * get_tile_bytes();
    const int tile_row = row % kWeightTileRows;
    reinterpret_cast<float*>(tile)[tile_row] = quantize_unrotated(
        x.data() + first_columns_[row / kLoraBlockRows], block_rank_, quantized.data());
    uint8_t* block = tile + kWeightTileRows * sizeof(float) +
                     tile_row / kLoraBlockRows * kLoraBlockRows * block_rank_;
    for (int k = 0; k < block_rank_; k += 4)
      std::memcpy(block + k * kLoraBlockRows + row % kLoraBlockRows * 4, &quantized[k], 4);
  }
}

RowScale QuantizedLora::shrink(const Kernels& kernels, const int8_t* x, RowScale x_scale,
                               float* scratch, int8_t* out) const {
  kernels.dot_rows(memory_.get(), padded_rank_, width_, x, x_scale.offset, scratch);
  const float scale = quantize_unrotated(scratch, padded_rank_, out);
  for (int i = 0; i < padded_rank_; ++i) out[i] = int8_t(out[i] + 128);
  return {scale * x_scale.scale, 0};
}

}  // namespace tiercel::cpu
