// Selects the code for a KvFormat.
#pragma once

#include "backends/cuda/fp16_pages.cuh"
#include "backends/cuda/int8_pages.cuh"

namespace tiercel::cuda {

template <class Pages>
DEVICE uint8_t* get_page_keys(const KvLayer& layer, int page, int kv_head) {
  debug_assert(page != kNoPage, "a kernel accessed a KV page behind the sliding window");
  return layer.base + page * layer.page_bytes + kv_head * Pages::kFormat.get_head_bytes();
}

// Returns select(pages), where `pages` is the Fp16Pages or Int8Pages of `format`.
template <int kWidth = kWidthAlignment, class Select>
auto dispatch_format(KvFormat format, Select select) {
  if constexpr (kWidth < kMaxHeadSize) {
    if (format.width > kWidth) return dispatch_format<2 * kWidth>(format, select);
  }
  return format.is_int8 ? select(Int8Pages<kWidth>()) : select(Fp16Pages<kWidth>());
}

}  // namespace tiercel::cuda
