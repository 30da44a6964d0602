#include "backends/cpu/extensions/extension.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "backends/cpu/buffer.h"
#include "tensor/weight_format.h"

namespace tiercel::cpu {
namespace {

// These give a partial register, a whole one, two that overlap, and several groups of rows.
constexpr int kCheckedRowCounts[] = {9, 16, 25, 48};
constexpr int kCheckedWidth = 128;

class ExtensionCheck {
 public:
  ExtensionCheck(const Kernels& extension, const Kernels& base, int row_count)
      : extension_(extension), base_(base), row_count_(row_count) {
    for (int row = 0; row < row_count; ++row) {
      const auto first = x_.begin() + row * kCheckedWidth;
      const int sum = std::accumulate(first, first + kCheckedWidth, 0);
      row_scales_.push_back({0x1p-14f * float(1 + row % 3), -base.zero_point * sum});
    }
  }

  void check_q8_matmul() {
    const std::vector<uint8_t> weights = make_biased_values(kWeightTileRows * kCheckedWidth);
    compare_outputs("q8 matmul", [&](const Kernels& kernels, float* out) {
      kernels.matmul({weights.data(), scales_.data(), nullptr, kCheckedWidth}, get_int8_rows(),
                     nullptr, Epilogue::kStore, out, kCheckedWidth, {weights.data(), 0});
    });
  }

  void check_q4_matmul() {
    constexpr auto kFormat = WeightFormat::kQ4;
    const std::vector<float> columns = make_values<float>(kCheckedWidth * kWeightTileRows, 127);
    const Buffer<float> scratch(kCheckedWidth * kWeightTileRows),
        packed(get_tile_bytes(kFormat, kCheckedWidth));
    auto* bytes = reinterpret_cast<uint8_t*>(packed.data());
    base_.pack_q4_tile(kFormat, columns.data(), kCheckedWidth, scratch.data(), bytes);
    const WeightTile tile{bytes + kWeightTileRows * sizeof(float), packed.data(), nullptr,
                          kCheckedWidth, kFormat};
    const size_t stride = kCheckedWidth + base_.get_input_extension_bytes(kFormat, kCheckedWidth);
    std::vector<int8_t> rows(row_count_ * stride);
    for (int row = 0; row < row_count_; ++row) {
      std::copy_n(&x_[row * kCheckedWidth], kCheckedWidth, &rows[row * stride]);
      base_.extend_input(kFormat, kCheckedWidth, &rows[row * stride]);
    }
    compare_outputs("q4 matmul", [&](const Kernels& kernels, float* out) {
      kernels.matmul(tile, {rows.data(), row_scales_.data(), stride, row_count_}, nullptr,
                     Epilogue::kStore, out, kCheckedWidth, {bytes, 0});
    });
  }

  // The operands are small integers, so their sums are exact in any order.
  void check_bf16_matmul(int input_bits) {
    constexpr size_t kRowBytes = kCheckedWidth * sizeof(float);
    const std::vector<float> x = make_values<float>(x_.size(), (1 << input_bits) - 1);
    std::vector<uint16_t> weights;
    for (const float weight : make_values<float>(kWeightTileRows * kCheckedWidth, 7))
      weights.push_back(to_bfloat16(weight));
    const auto* bytes = reinterpret_cast<const uint8_t*>(weights.data());
    compare_outputs("bf16 matmul", [&](const Kernels& kernels, float* out) {
      std::vector<int8_t> rows(row_count_ * kRowBytes);
      for (int row = 0; row < row_count_; ++row)
        kernels.convert_bf16_input(&x[row * kCheckedWidth], kCheckedWidth, &rows[row * kRowBytes]);
      kernels.matmul({bytes, scales_.data(), nullptr, kCheckedWidth, WeightFormat::kBf16},
                     {rows.data(), row_scales_.data(), kRowBytes, row_count_}, nullptr,
                     Epilogue::kStore, out, kCheckedWidth, {bytes, 0});
    });
  }

  void check_attention() {
    const std::vector<uint8_t> keys_and_values = make_biased_values(2 * kPageSize * kCheckedWidth);
    const Buffer<uint8_t> page(sizeof(PageHeader) + keys_and_values.size());
    auto& header = *reinterpret_cast<PageHeader*>(page.data());
    std::ranges::fill(header.key_scale, 0.25f);
    std::ranges::fill(header.value_scale_inverse, 1.0f);
    std::ranges::copy(keys_and_values, page.data() + sizeof(PageHeader));
    const int32_t page_index = 0;
    std::vector<Query> queries;
    for (int row = 0; row < row_count_; ++row)
      queries.push_back({&page_index, 0, kPageSize - row, nullptr, nullptr, nullptr});
    const Buffer<float> state(row_count_ * kAttentionStateFloats);
    std::vector<SoftmaxTotal> totals(row_count_);
    compare_outputs("attention", [&](const Kernels& kernels, float* out) {
      kernels.attend({page.data(), 0, kCheckedWidth, false}, get_int8_rows(), queries.data(), 0,
                     state.data(), {out, totals.data()});
    });
  }

 private:
  // Returns random integers in [-max_magnitude, max_magnitude].
  template <class T>
  std::vector<T> make_values(size_t count, int max_magnitude) {
    std::uniform_int_distribution<int> distribution(-max_magnitude, max_magnitude);
    std::vector<T> values(count);
    for (T& value : values) value = T(distribution(generator_));
    return values;
  }

  std::vector<uint8_t> make_biased_values(size_t count) {
    std::vector<uint8_t> values = make_values<uint8_t>(count, 127);
    for (uint8_t& value : values) value += 128;
    return values;
  }

  QuantizedRows get_int8_rows() const {
    return {x_.data(), row_scales_.data(), kCheckedWidth, row_count_};
  }

  // run(kernels, out) writes some or all of out [row_count][kCheckedWidth].
  template <class Run>
  void compare_outputs(const std::string& operation, Run run) const {
    std::vector<float> actual(x_.size()), expected(x_.size());
    run(extension_, actual.data());
    run(base_, expected.data());
    if (std::memcmp(actual.data(), expected.data(), actual.size() * sizeof(float)) != 0) {
      throw std::runtime_error("in the self-check, its " + operation + " of " +
                               std::to_string(row_count_) + " rows differs from that of " +
                               base_.isa);
    }
  }

  const Kernels &extension_, &base_;
  const int row_count_;
  std::minstd_rand generator_;
  const std::vector<int8_t> x_ = make_values<int8_t>(row_count_ * kCheckedWidth, 127);
  const std::vector<float> scales_ = std::vector<float>(kWeightTileRows, 0.5f);
  std::vector<RowScale> row_scales_;
};

}  // namespace

const Kernels* Extension::load_kernels() {
  std::call_once(load_flag_, [&] {
    try {
      const Kernels kernels = make_kernels_();
      for (const int row_count : kCheckedRowCounts) {
        ExtensionCheck check(kernels, base_, row_count);
        check.check_q8_matmul();
        check.check_q4_matmul();
        check.check_bf16_matmul(bf16_input_bits_);
        check.check_attention();
      }
      kernels_ = kernels;
    } catch (const std::runtime_error& error) {
      error_ = "cannot use the instruction set " + std::string(isa) + ": " + error.what();
    }
  });
  return kernels_ ? &*kernels_ : nullptr;
}

}  // namespace tiercel::cpu
