// Rearranges a matrix from the CPU's tiles into the GPU's layouts.
#include "backends/cuda/fragments.cuh"

namespace tiercel::cuda {
namespace {

// The CPU layout stores nibble i of a word at bit i % 4 * 8 + i / 4 * 4.
DEVICE uint32_t reorder_nibbles(uint32_t word) {
  uint32_t result = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    result |= (word >> (i % 4 * 8 + i / 4 * 4) & 15) << (i % 2 * 16 + i / 2 * 4);
  }
  return result;
}

// backends/cpu/kernels.h describes the tiles. Each is a table of words, [line][kWeightTileRows].
KERNEL(4 * kWarpSize, 1) repack_weights(ARGUMENTS(RepackArgs) args) {
  synchronize_with_previous_kernel();
  const WeightMatrix& matrix = args.matrix;
  const int step = blockIdx.x, lane = get_lane_id();
  const int strip = (args.first_tile + int(blockIdx.y)) * 4 + get_warp_id();
  const auto* tile = reinterpret_cast<const uint32_t*>(args.tiles + blockIdx.y * args.tile_bytes);

  for (int high = 0; high < 2; ++high) {
    const int row = get_low_row(strip, lane) + 32 * high;
    const auto get_word = [&](int line) {
      return tile[line * kWeightTileRows + row % kWeightTileRows];
    };
    if (step == 0 && lane % 4 == 0) {
      matrix.scales[row] = __uint_as_float(get_word(0));
      matrix.offset_scales[row] = __uint_as_float(get_word(1));
    }
    if (is_4bit(matrix.format)) {
      uint8_t* out = get_strip_step(matrix, matrix.format, strip, step);
      const int block = (is_q4(matrix.format) ? 2 : 1) + 9 * step;
      const auto get_nibbles = [&](int half) {
        const uint32_t word = get_word(block + 1 + 4 * half + lane % 4);
        return is_rotated(matrix.format) ? word : reorder_nibbles(word);
      };
      access_as<uint2>(out + lane * sizeof(uint4) + high * sizeof(uint2)) = {get_nibbles(0),
                                                                             get_nibbles(1)};
      if (lane % 4 == 0)
        access_as<uint32_t>(out + kWarpSize * sizeof(uint4) + 2 * lane + 4 * high) =
            get_word(block);
    } else if (matrix.format == WeightFormat::kQ8) {
      const int column = step * kStepColumns + lane % 4 * 16;
      const auto to_signed = [&](int i) { return get_word(1 + column / 4 + i) ^ 0x80808080u; };
      access_as<uint4>(
          matrix.values + get_tile_offset(matrix, row / kWeightTileRows, column / kLineBytes) +
          get_swizzled_offset(get_row_line(row % kWeightTileRows), column % kLineBytes)) = {
          to_signed(0), to_signed(1), to_signed(2), to_signed(3)};
    } else {
      for (int half = 0; half < 2; ++half) {
        const int column = get_first_column(step, half, lane), a = 1 + column / 2;
        access_as<uint4>(matrix.values + 2 * (size_t(row) * matrix.width + column)) = {
            get_word(a), get_word(a + 1), get_word(a + 2), get_word(a + 3)};
      }
    }
  }
}

}  // namespace

Kernel<RepackArgs> get_repack_kernel() { return make_kernel(repack_weights); }

}  // namespace tiercel::cuda
