// Warp-collective instructions, with the fragment layouts of the PTX manual.
#include <immintrin.h>

#include <bit>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "emulator.h"

namespace emulator {
namespace {

template <class Operands>
void combine(void* const* lanes) {
  Operands::combine(reinterpret_cast<Operands* const*>(lanes));
}

struct Shuffle {
  uint64_t value;
  int source;
  uint64_t result;

  static void combine(Shuffle* const* lanes) {
    for (int i = 0; i < 32; ++i) lanes[i]->result = lanes[lanes[i]->source]->value;
  }
};

struct Load {
  const uint16_t* row;
  bool transposed;
  uint32_t result[4];

  static void combine(Load* const* lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto get_element = [&](int column) -> uint32_t {
          return lanes[0]->transposed ? lanes[8 * matrix + column]->row[lane / 4]
                                      : lanes[8 * matrix + lane / 4]->row[column];
        };
        lanes[lane]->result[matrix] =
            get_element(lane % 4 * 2 + 1) << 16 | get_element(lane % 4 * 2);
      }
    }
  }
};

struct Multiply {
  float* c;
  uint32_t a[4], b[2];
  bool bf16;

  static void combine(Multiply* const* lanes) {
    static const bool faulty = std::getenv("EMULATOR_FAULTY_TENSOR_CORES");
    const bool bf16 = lanes[0]->bf16;
    const auto get_element = [&](const uint32_t* pairs, int i) {
      const auto bits = uint16_t(pairs[i / 2] >> i % 2 * 16);
      return bf16 ? std::bit_cast<float>(uint32_t(bits) << 16) : from_fp16(bits);
    };
    float a[16][16], b[16][8], product[16][8] = {};
    for (int lane = 0; lane < 32; ++lane) {
      const int group = lane >> 2, pair = lane % 4 * 2;
      for (int i = 0; i < 8; ++i) {
        a[group + (i & 2) * 4][pair + (i & 1) + (i >= 4) * 8] = get_element(lanes[lane]->a, i);
      }
      for (int i = 0; i < 4; ++i)
        b[pair + (i & 1) + (i >= 2) * 8][group] = get_element(lanes[lane]->b, i);
    }
    for (int row = 0; row < 16; ++row) {
      for (int k = faulty; k < 16; ++k) {
        for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i)
        lanes[lane]->c[i] += product[(lane >> 2) + (i >= 2) * 8][lane % 4 * 2 + (i & 1)];
    }
  }
};

struct IntegerMultiply {
  int32_t* c;
  uint32_t a[4], b[2];

  static void combine(IntegerMultiply* const* lanes) {
    int8_t a[16][32], b[8][32];
    for (int lane = 0; lane < 32; ++lane) {
      const int group = lane / 4, k = lane % 4 * 4;
      for (int i = 0; i < 4; ++i)
        std::memcpy(&a[group + i % 2 * 8][k + i / 2 * 16], lanes[lane]->a + i, 4);
      for (int i = 0; i < 2; ++i) std::memcpy(&b[group][k + i * 16], lanes[lane]->b + i, 4);
    }
    for (int n = 0; n < 32 * 4; ++n) {
      const int lane = n / 4, i = n % 4;
      const int8_t *row = a[lane / 4 + i / 2 * 8], *column = b[lane % 4 * 2 + i % 2];
      lanes[lane]->c[i] += std::inner_product(row, row + 32, column, 0);
    }
  }
};

}  // namespace

uint16_t to_fp16(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
float from_fp16(uint16_t bits) { return _cvtsh_ss(bits); }

uint64_t shuffle(uint64_t value, int source_lane) {
  Shuffle operands{value, source_lane, 0};
  run_warp_collective(combine<Shuffle>, &operands);
  return operands.result;
}

uint4 load_matrices(const uint16_t* row, bool transposed) {
  Load operands{row, transposed, {}};
  run_warp_collective(combine<Load>, &operands);
  return std::bit_cast<uint4>(operands.result);
}

void mma(float* c, uint4 a, uint32_t b0, uint32_t b1, bool bf16) {
  Multiply operands{c, {a.x, a.y, a.z, a.w}, {b0, b1}, bf16};
  run_warp_collective(combine<Multiply>, &operands);
}

void mma_int8(int32_t* c, uint4 a, uint32_t b0, uint32_t b1) {
  IntegerMultiply operands{c, {a.x, a.y, a.z, a.w}, {b0, b1}};
  run_warp_collective(combine<IntegerMultiply>, &operands);
}

}  // namespace emulator
