#include "instructions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "../check.h"

namespace x86_emulator {
namespace {

constexpr int kTileCount = 8, kMaxRows = 16, kMaxRowBytes = 64;

// The offsets of the fields in a tile configuration.
constexpr int kRowBytesOffset = 16, kRowCountOffset = 48;

thread_local uint8_t config_bytes[64];
thread_local uint8_t tiles[kTileCount][kMaxRows][kMaxRowBytes];

template <class T>
T read_element(const void* array, int index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write_element(void* array, int index, T value) {
  std::memcpy(static_cast<char*>(array) + index * sizeof(T), &value, sizeof(T));
}

int get_row_bytes(int tile) { return read_element<uint16_t>(config_bytes + kRowBytesOffset, tile); }
int get_row_count(int tile) { return config_bytes[kRowCountOffset + tile]; }

void check_tile(int tile) {
  CHECK(config_bytes[0] == 1 && tile < kTileCount);
  CHECK(get_row_count(tile) > 0 && get_row_bytes(tile) % 4 == 0);
}

void check_product_shapes(int sums, int a, int b) {
  for (const int tile : {sums, a, b}) check_tile(tile);
  CHECK(sums != a && sums != b && a != b);
  CHECK(get_row_count(sums) == get_row_count(a) && get_row_bytes(sums) == get_row_bytes(b));
  CHECK(get_row_bytes(a) == 4 * get_row_count(b));
}

// Adds the products of four bytes to one lane of `sums`, with wraparound.
template <class A, class B>
void add_byte_products(void* sums, int lane, const void* a, int a_lane, const void* b) {
  auto sum = read_element<uint32_t>(sums, lane);
  for (int i = 0; i < 4; ++i) {
    sum += static_cast<const A*>(a)[4 * a_lane + i] * static_cast<const B*>(b)[4 * lane + i];
  }
  write_element(sums, lane, sum);
}

template <class A, class B>
void multiply_byte_tiles(int sums, int a, int b) {
  check_product_shapes(sums, a, b);
  const int depth = get_row_count(b), column_count = get_row_bytes(sums) / 4;
  for (int row = 0; row < get_row_count(sums); ++row) {
    for (int k = 0; k < depth; ++k) {
      for (int column = 0; column < column_count; ++column)
        add_byte_products<A, B>(tiles[sums][row], column, tiles[a][row], k, tiles[b][k]);
    }
  }
}

float flush_subnormal(float x) { return std::abs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

// Returns sum + a[a_index] * b[b_index] for bfloat16 arrays, with one rounding and no subnormals.
float add_bf16_product(float sum, const void* a, int a_index, const void* b, int b_index) {
  const auto widen = [](const void* array, int index) {
    return flush_subnormal(
        std::bit_cast<float>(uint32_t(read_element<uint16_t>(array, index)) << 16));
  };
  return flush_subnormal(std::fma(widen(a, a_index), widen(b, b_index), flush_subnormal(sum)));
}

}  // namespace

void run_vpdpbusd(void* sums, const void* unsigned_bytes, const void* signed_bytes,
                  int lane_count) {
  for (int lane = 0; lane < lane_count; ++lane)
    add_byte_products<uint8_t, int8_t>(sums, lane, unsigned_bytes, lane, signed_bytes);
}

// The odd element of each pair is added first.
void run_vdpbf16ps(void* sums, const void* a, const void* b, int lane_count) {
  for (int lane = 0; lane < lane_count; ++lane) {
    auto sum = read_element<float>(sums, lane);
    for (const int index : {2 * lane + 1, 2 * lane})
      sum = add_bf16_product(sum, a, index, b, index);
    write_element(sums, lane, sum);
  }
}

void run_ldtilecfg(const void* config) {
  run_tilerelease();
  std::memcpy(config_bytes, config, sizeof config_bytes);
  CHECK(config_bytes[0] == 1);
  CHECK(std::count(config_bytes + 1, config_bytes + kRowBytesOffset, 0) == kRowBytesOffset - 1);
  for (int tile = 0; tile < 16; ++tile) {
    CHECK(get_row_bytes(tile) <= (tile < kTileCount ? kMaxRowBytes : 0));
    CHECK(get_row_count(tile) <= kMaxRows);
    CHECK((get_row_bytes(tile) == 0) == (get_row_count(tile) == 0));
  }
}

void run_sttilecfg(void* config) { std::memcpy(config, config_bytes, sizeof config_bytes); }

void run_tilerelease() {
  std::memset(config_bytes, 0, sizeof config_bytes);
  std::memset(tiles, 0, sizeof tiles);
}

void run_tilezero(int tile) {
  check_tile(tile);
  std::memset(tiles[tile], 0, sizeof tiles[tile]);
}

void run_tileloadd(int tile, const void* base, size_t stride) {
  run_tilezero(tile);
  for (int row = 0; row < get_row_count(tile); ++row) {
    std::memcpy(tiles[tile][row], static_cast<const char*>(base) + row * stride,
                get_row_bytes(tile));
  }
}

void run_tilestored(int tile, void* base, size_t stride) {
  check_tile(tile);
  for (int row = 0; row < get_row_count(tile); ++row)
    std::memcpy(static_cast<char*>(base) + row * stride, tiles[tile][row], get_row_bytes(tile));
}

void run_tdpbsud(int sums, int a, int b) { multiply_byte_tiles<int8_t, uint8_t>(sums, a, b); }
void run_tdpbusd(int sums, int a, int b) { multiply_byte_tiles<uint8_t, int8_t>(sums, a, b); }

// The even and the odd elements have separate sums, which start at zero.
void run_tdpbf16ps(int sums, int a, int b) {
  check_product_shapes(sums, a, b);
  const int depth = get_row_count(b), column_count = get_row_bytes(sums) / 4;
  for (int row = 0; row < get_row_count(sums); ++row) {
    for (int column = 0; column < column_count; ++column) {
      float even = 0, odd = 0;
      for (int k = 0; k < depth; ++k) {
        even = add_bf16_product(even, tiles[a][row], 2 * k, tiles[b][k], 2 * column);
        odd = add_bf16_product(odd, tiles[a][row], 2 * k + 1, tiles[b][k], 2 * column + 1);
      }
      const float sum = flush_subnormal(read_element<float>(tiles[sums][row], column));
      write_element(tiles[sums][row], column, flush_subnormal(sum + flush_subnormal(even + odd)));
    }
  }
}

}  // namespace x86_emulator
