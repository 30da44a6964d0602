// The coefficients of the activation functions, which all backends share.
//
// Each activation is x / (1 + 2^(-x * p(x^2))) for a polynomial p. The suffix of a coefficient's
// name is its degree in x^2.
#pragma once

namespace tiercel {

inline constexpr float kSiluCoefficient0 = 1.44269504f;  // log2(e)

// A minimax fit of the normal CDF's log-odds for x^2 up to kGeluMaxSquare, to which x^2 is clamped.
// The result is within 5e-5 of the exact GELU.
inline constexpr float kGeluCoefficient0 = 2.30112134f;
inline constexpr float kGeluCoefficient1 = 0.106775726f;
inline constexpr float kGeluCoefficient2 = -0.00101426330f;
inline constexpr float kGeluMaxSquare = 25.0f;

// The tanh approximation of GELU, rewritten in this form.
inline constexpr float kGeluTanhCoefficient0 = 2.30220820f;
inline constexpr float kGeluTanhCoefficient1 = 0.102943240f;

// The clamped SwiGLU is gate * sigmoid(1.702 * gate) * (up + 1), after `gate` is clamped to at most
// the limit and `up` to plus or minus the limit.
inline constexpr float kClampedSwiGluCoefficient0 = 1.702f * kSiluCoefficient0;
inline constexpr float kClampedSwiGluLimit = 7.0f;

}  // namespace tiercel
