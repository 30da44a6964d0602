// The Hartley transform that mixes the power-of-two slices of a rotated row. Its matrix exists for
// every size, has entries of similar magnitude and, like Hadamard's, is its own inverse.
#pragma once

#include <cmath>
#include <numbers>

namespace tiercel {

// Returns the size of the transform for a row of `width` values: the odd factor of `width`.
constexpr int count_rotation_slices(int width) { return width / (width & -width); }

// Both include the normalization of the whole rotation, 1 / sqrt(width).
struct HartleyTwiddle {
  float cosine, negated_sine;
};

// Returns the twiddle factors of the angle 2 * pi * phase / count_rotation_slices(width).
inline HartleyTwiddle compute_hartley_twiddle(int width, int phase) {
  const int slice_count = count_rotation_slices(width);
  const double angle = 2 * std::numbers::pi * (phase % slice_count) / slice_count;
  const double norm = std::sqrt(double(width));
  return {float(std::cos(angle) / norm), float(-std::sin(angle) / norm)};
}

}  // namespace tiercel
