// Packs and unpacks the weights of a linear layer.
//
// q8: weights and activations are multiplied by the same rotation, which leaves their product
// unchanged and removes outliers. One scale per weight row and one per token then suffice, so the
// inner loop uses only integers. q4 rounds each group of kQ4GroupSize rotated values to 16 equally
// spaced int8 values. Weights that were already quantized in such groups are not rotated, and their
// grids are finer. fp4 does not round: it stores weights that were dequantized from MXFP4 or NVFP4.
// The packed bytes are
//   float prescale[pad_width(columns)]
//   for each tile: float scales[kWeightTileRows], then the values of a WeightTile
#pragma once

#include <cstring>

#include "backends/cpu/processor.h"
#include "tensor/weight_format.h"

namespace tiercel::cpu {

// With more columns, a sum of int8 products could overflow 32 bits.
inline constexpr int kMaxColumns = 1 << 17;

// Throws std::invalid_argument for a format that the CPU kernels do not implement. An operation
// calls this before it starts its tasks, which cannot throw and so trap on such a format.
void validate_weight_format(WeightFormat);

WeightTile get_weight_tile(const Linear&, int index);

inline const float* get_input_prescale(const Linear& layer) {
  return reinterpret_cast<const float*>(layer.packed);
}

// Returns the rotation of the layer's input, for a rotated format or a LoRA adapter.
inline Rotation get_input_rotation(Processor& cpu, const Linear& layer) {
  return cpu.get_rotation(pad_width(layer.columns), get_input_prescale(layer));
}

// Writes `quantized` [width] as row `tile_row` of a q8 tile's values.
inline void store_q8_row(const int8_t* quantized, int width, int tile_row, uint8_t* values) {
  for (int k = 0; k < width; k += 4) {
    uint32_t word;
    std::memcpy(&word, quantized + k, 4);
    word ^= 0x80808080u;
    std::memcpy(values + k * kWeightTileRows + tile_row * 4, &word, 4);
  }
}

// Packs `weights` as the rows from `first_row`, which is a multiple of kWeightTileRows. In a
// rotated format, column c of the weights is divided by balance[c], and the activations are
// multiplied by it at run time. Throws std::invalid_argument if the format is unknown, a weight
// is not finite, or fp4 cannot represent a row.
void pack_rows(Processor&, WeightFormat, const float* weights, int rows, int columns,
               const float* balance, int first_row, uint8_t* packed);

// Adds `factor` times one row of the weights to `sum` [columns]. `rotation` is the result of
// get_input_rotation(), and `scratch` is [3 * pad_width(columns)]. The layer has no column_order.
void add_packed_row(const Kernels&, const Linear&, Rotation rotation, int row, float factor,
                    float* scratch, float* sum);

}  // namespace tiercel::cpu
