// Counter-based random bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tiercel {

inline constexpr uint64_t kSplitMixIncrement = 0x9e3779b97f4a7c15;

// SplitMix64's output function.
constexpr uint64_t splitmix64(uint64_t x) {
  x += kSplitMixIncrement;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The result depends only on the arguments, so preemption and chunking do not change a sample.
constexpr uint64_t get_random_bits(uint64_t seed, uint32_t choice_index, size_t position) {
  return splitmix64(splitmix64(splitmix64(seed) ^ choice_index) ^ position);
}

}  // namespace tiercel
