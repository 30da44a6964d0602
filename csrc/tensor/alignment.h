// The block sizes that tensors, weights and KV pages are laid out in.
#pragma once

namespace tiercel {

inline constexpr int kWidthAlignment = 64;  // Row widths are padded to a multiple of this.
inline constexpr int kWeightTileRows = 64;  // output features in one tile of a packed matrix
inline constexpr int kPageSize = 64;        // tokens in one KV page

// A padded row count is a whole number of tiles, and attention multiplies a page's keys as one
// tile.
static_assert(kWidthAlignment == kWeightTileRows && kPageSize == kWeightTileRows);

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int pad_width(int width) { return ceil_div(width, kWidthAlignment) * kWidthAlignment; }

}  // namespace tiercel
