// Computes both matrix products of Kernels::attend with AMX.
#pragma once

#include "backends/cpu/attention.h"
#include "backends/cpu/extensions/amx_microkernel.h"

namespace tiercel::cpu {
namespace {

// Requires heads whose width is a multiple of kRegisterRowBytes.
class AmxPageAccumulator : PageAccumulator {
  static_assert(kPageSize == kRegisterRowBytes && kValueSliceWidth == kRegisterRowBytes);

 public:
  // `prefetcher` starts at the next page.
  AmxPageAccumulator(const KvHeadView& head, const uint8_t* page, int position,
                     Prefetcher prefetcher)
      : PageAccumulator(head, page, position, prefetcher),
        key_bytes_((use_16bit_keys_ ? 2 : 1) * kPageSize * width_),
        next_page_{prefetcher.next, sizeof(PageHeader) + key_bytes_ + kPageSize * width_} {}

  [[gnu::noinline, gnu::flatten]] void accumulate(const QuantizedRows& q,
                                                  const RowScale* residual_scales,
                                                  const Query* queries, SoftmaxState softmax,
                                                  float* out) {
    const int height = configure_registers(q.row_count);
    const int register_steps = (use_16bit_keys_ ? 4 : 2) * width_ / kRegisterRowBytes;
    StepPrefetcher prefetcher(next_page_, register_steps * count_row_groups(q.row_count, height));
    next_page_.size = 0;
    const auto on_step = [&] { prefetcher.advance(); };
    alignas(kCacheLineBytes) TileSums sums[kMaxGroupRows], cross_terms[kMaxGroupRows];

    for_each_register_group(q.row_count, [&](int row_count, int first) {
      const int8_t* quantized = q.values + first * q.stride;
      multiply_register_group<AmxOperands::kBiasedByInt8, false>(keys_, width_, quantized, q.stride,
                                                                 row_count, height, sums, on_step);
      if (use_16bit_keys_) {
        multiply_register_group<AmxOperands::kBiasedByInt8, false>(
            keys_, 2 * width_, quantized + width_, q.stride, row_count, height, cross_terms,
            on_step);
      }
      for (int row = 0; row < row_count; ++row) {
        TileSums total;
        unroll<kTileVectors>([&](int v) {
          total[v] = sums[row][v] + q.scales[first + row].offset;
          if (use_16bit_keys_)
            total[v] += (cross_terms[row][v] + residual_scales[first + row].offset) >> 8;
        });
        write_scores<1>(&total, q, queries, first + row);
      }
    });
    update_maxima(q.row_count, softmax.maxima);
    for (int row = 0; row < q.row_count; ++row) compute_weights(row, softmax.denominators[row]);
    // This multiplies the whole page. The slots that a query cannot see have zero weight.
    for_each_register_group(q.row_count, [&](int row_count, int first) {
      for (int slice = 0; slice < width_; slice += kValueSliceWidth) {
        multiply_register_group<AmxOperands::kInt8ByUnsigned, false>(
            keys_ + key_bytes_ + slice * kPageSize, kPageSize, weights_ + first * kPageSize,
            kPageSize, row_count, height, sums, on_step);
        for (int row = 0; row < row_count; ++row)
          add_to_numerators<1, kValueSliceWidth>(sums + row, first + row, width_, out + slice);
      }
    });
  }

 private:
  const int key_bytes_;
  PrefetchRange next_page_;
};

}  // namespace
}  // namespace tiercel::cpu
