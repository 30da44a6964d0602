// The special values of a token ID.
#pragma once

#include <cstdint>

namespace tiercel {

inline constexpr int32_t kNoToken = -1;

// A pending token refers to the token that `row` of the latest Backend::sample() produces. The
// device resolves it, so that a step can start before the host has the previous step's tokens.
constexpr int32_t make_pending_token(int32_t row) { return -2 - row; }
constexpr int32_t get_pending_row(int32_t token) { return -2 - token; }

}  // namespace tiercel
