// Recovers the codes and scales of MXFP4 and NVFP4 weights from their dequantized values. Any
// reader of float rows can therefore supply them, after fusing, reordering or scaling whole rows.
#pragma once

#include <cstdint>

namespace tiercel::cpu {

// Writes `weights` [width] as row `tile_row` of an fp4 tile, which starts with its scales. Returns
// false if fp4 cannot represent them up to float32 rounding. A group that is below 2^-29 of the
// row's largest weight may become zero.
bool pack_fp4_row(const float* weights, int width, int tile_row, uint8_t* tile);

}  // namespace tiercel::cpu
