#include "backends/cpu/cpu_backend.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <unordered_map>
#include <utility>

#include "backends/cpu/experts.h"
#include "backends/cpu/linear.h"
#include "backends/cpu/paged_attention.h"
#include "backends/cpu/quantized_lora.h"
#include "backends/cpu/recurrent.h"
#include "backends/cpu/sampler.h"

namespace tiercel {
namespace {

constexpr int kMaxLogitRows = 64;

float from_float16(uint16_t bits) {
  // Shifted into a float32's fields, the value is off only by the difference of the exponent
  // biases.
  const float magnitude = std::bit_cast<float>(uint32_t(bits & 0x7fff) << 13) * 0x1p112f;
  const float value = (bits & 0x7c00) == 0x7c00 ? NAN : magnitude;
  return bits & 0x8000 ? -value : value;
}

// Adds a row of the table to `sum`, unless the table is packed.
void add_dense_row(const EmbeddingTable& table, int row, float* sum) {
  if (table.is_packed()) return;
  const auto add = [&](const auto* values, auto to_float) {
    values += size_t(row) * table.columns;
    for (int i = 0; i < table.columns; ++i) sum[i] += to_float(values[i]) * table.factor;
  };
  const auto* values_16bit = static_cast<const uint16_t*>(table.data);
  if (table.type == DType::kFloat32) add(static_cast<const float*>(table.data), std::identity());
  if (table.type == DType::kFloat16)
    add(values_16bit, [](uint16_t bits) { return from_float16(bits); });
  if (table.type == DType::kBFloat16)
    add(values_16bit, [](uint16_t bits) { return from_bfloat16(bits); });
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(std::shared_ptr<cpu::Processor> cpu, const KvCacheConfig& config)
      : Backend(kMaxLogitRows, /*asynchronous=*/false),
        cpu_(std::move(cpu)),
        pages_(*cpu_, config.page_count,
               config.get_page_bytes(cpu::PagedAttention::get_layer_bytes)),
        rope_cache_(*cpu_, config.ropes),
        experts_(*cpu_),
        recurrence_(*cpu_, config.state_slot_size, config.state_slot_count) {
    for (const KvGroupSpec& group : config.groups)
      attention_.emplace_back(*cpu_, pages_, rope_cache_, group);
  }

  void lock() override { cpu_->lock(); }
  void unlock() override { cpu_->unlock(); }

  TensorView allocate(int row_count, int column_count) override {
    // An odd number of cache lines maps consecutive rows to different cache sets.
    const size_t stride = pad_width(column_count) + cpu::kCacheLineBytes / sizeof(float);
    return {activations_.emplace_back(row_count * stride).data(), DType::kFloat32, row_count,
            column_count, stride};
  }

  using Backend::upload_weights;
  void upload_weights(Linear& layer) override {
    cpu_->numa.distribute_weights(
        {layer.packed, get_packed_size(layer.format, layer.rows, layer.columns)});
  }

  std::unique_ptr<PackedLora> pack_lora(const Linear& base, const LoraWeights& weights) override {
    return std::make_unique<cpu::QuantizedLora>(*cpu_, lora_arena_, base, weights);
  }

  void set_token_slots(int group, std::span<const TokenSlot> slots) override {
    attention_[group].set_token_slots(slots);
  }

  void embed(std::span<const EmbeddingLookup> lookups, TensorView output) override {
    const cpu::MatrixView out(output);
    const EmbeddingTable& token_table = *lookups[0].table;  // Only the first table may be packed.
    cpu::Rotation rotation{};
    if (token_table.is_packed()) {
      cpu::validate_weight_format(token_table.packed.format);
      rotation = cpu::get_input_rotation(*cpu_, token_table.packed);
    }
    cpu_->reserve_scratch(3 * pad_width(token_table.columns));
    cpu_->pool.run("embed", out.row_count, [&](int row, int thread) {
      std::fill_n(out[row], token_table.columns, 0.0f);
      if (token_table.is_packed()) {
        cpu::add_packed_row(cpu_->kernels, token_table.packed, rotation, lookups[0].rows[row],
                            token_table.factor, cpu_->get_scratch(thread), out[row]);
      }
      for (const EmbeddingLookup& lookup : lookups)
        add_dense_row(*lookup.table, lookup.rows[row], out[row]);
    });
  }

  void add_normalized(TensorView input, const Norm& norm, TensorView output) override {
    const cpu::MatrixView in(input), sum(output);
    const int width = input.column_count;
    cpu_->reserve_scratch(pad_width(width));
    cpu_->pool.run("norm", in.row_count, [&](int row, int thread) {
      add_normalized_row(in[row], width, norm, thread, sum[row]);
    });
  }

  void transform_rows(const RowTransform& transform, TensorView tensor) override {
    const cpu::MatrixView rows(tensor), factors(transform.factors);
    const int width = tensor.column_count;
    cpu_->pool.run("transform", rows.row_count, [&](int row, int) {
      float* const x = rows[row];
      switch (transform.kind) {
        case RowTransform::Kind::kClear:
          std::fill_n(x, width, 0.0f);
          break;
        case RowTransform::Kind::kScale:
          std::transform(x, x + width, x, [scalar = *transform.scalar.values](float value) {
            return value * scalar;
          });
          break;
        case RowTransform::Kind::kAdd:
          std::transform(x, x + width, factors[row], x, std::plus());
          break;
        case RowTransform::Kind::kMultiply:
          std::transform(x, x + width, factors[row], x, std::multiplies());
          break;
        case RowTransform::Kind::kSigmoidGate:
          cpu_->kernels.apply_sigmoid_gate(factors[row], transform.factors.column_count == 1, width,
                                           x);
          break;
        case RowTransform::Kind::kSoftcap:
          cpu_->kernels.apply_softcap(transform.softcap, pad_width(width), x);
          break;
        case RowTransform::Kind::kClamp:
          for (int i = 0; i < width; ++i) {
            const float value = x[i], lower = factors[0][i], upper = factors[1][i];
            x[i] = std::min(std::max(value, lower), upper);
          }
          break;
        case RowTransform::Kind::kGeGlu:
          cpu_->kernels.apply_geglu(factors[row], pad_width(width), x);
          break;
      }
    });
  }

  void linear(TensorView in, const Norm* norm, const Linear& layer, Epilogue epilogue,
              TensorView out, std::span<const LoraRows> lora_rows) override {
    cpu::linear(*cpu_, cpu::MatrixView(in), norm, layer, epilogue, cpu::MatrixView(out), lora_rows,
                &next_layers_.try_emplace(layer.packed, layer).first->second);
    next_layers_[std::exchange(previous_weights_, layer.packed)] = layer;
  }

  ExpertOps& get_expert_ops() override { return experts_; }
  RecurrentOps& get_recurrent_ops() override { return recurrence_; }

  void write_kv(const AttentionParams& layer, TensorView keys, TensorView values) override {
    attention_[layer.kv.group].write_kv(layer, cpu::MatrixView(keys), cpu::MatrixView(values));
  }

  void attend(const AttentionParams& layer, TensorView queries, TensorView out) override {
    attention_[layer.kv.group].attend(layer, cpu::MatrixView(queries), cpu::MatrixView(out));
  }

  void copy_page(int32_t source, int32_t destination) override {
    pages_.copy_page(source, destination);
  }
  void clear_page(int32_t page) override { pages_.clear_page(page); }

  void compact_rows(TensorView tensor, std::span<const int> indices) override {
    const cpu::MatrixView rows(tensor);
    for (int row = 0; row < int(indices.size()); ++row) {
      if (indices[row] != row) std::copy_n(rows[indices[row]], tensor.column_count, rows[row]);
    }
  }

  void sample(TensorView logits, std::span<const SampleTask> tasks,
              std::span<Sample> out) override {
    while (int(samplers_.size()) < cpu_->pool.size()) {
      samplers_.emplace_back(cpu_->kernels, logits.column_count);
    }
    const cpu::MatrixView rows(logits);
    if (tasks.size() == 1) {
      out[0] = samplers_[0].sample(rows[0], tasks[0], &cpu_->pool);
      return;
    }
    cpu_->pool.run("sample", int(tasks.size()), [&](int row, int thread) {
      out[row] = samplers_[thread].sample(rows[row], tasks[row], nullptr);
    });
  }

  void pool_rows(TensorView tensor, const Norm& norm, std::span<const PoolTask> tasks) override {
    const cpu::MatrixView rows(tensor);
    const int width = tensor.column_count;
    cpu_->reserve_scratch(pad_width(width));
    cpu_->pool.run("pool", int(tasks.size()), [&](int task, int thread) {
      const auto [first, count, sum] = tasks[task];
      for (int row = first; row < first + count; ++row) {
        add_normalized_row(rows[row], width, norm, thread, sum);
      }
    });
  }

  void write_row(TensorView tensor, int row, std::span<const float> values) override {
    std::ranges::copy(values, cpu::MatrixView(tensor)[row]);
  }

  void read_row(TensorView tensor, int row, std::span<float> values) override {
    std::copy_n(cpu::MatrixView(tensor)[row], values.size(), values.begin());
  }

 private:
  void add_normalized_row(float* row, int width, const Norm& norm, int thread, float* sum) {
    float* x = cpu_->get_scratch(thread);
    cpu::load_row(*cpu_, row, width, norm.weight ? &norm : nullptr, x);
    for (int i = 0; i < width; ++i) sum[i] += x[i];
  }

  const std::shared_ptr<cpu::Processor> cpu_;
  cpu::KvPages pages_;
  cpu::RopeCache rope_cache_;
  cpu::Experts experts_;
  cpu::Recurrence recurrence_;
  cpu::LoraArena lora_arena_;
  std::vector<cpu::PagedAttention> attention_;  // by cache group
  std::vector<cpu::Buffer<float>> activations_;
  // For the packed weights of each layer, the layer that last ran after it.
  std::unordered_map<const uint8_t*, Linear> next_layers_;
  const uint8_t* previous_weights_ = nullptr;
  std::vector<CpuSampler> samplers_;  // by thread
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(std::shared_ptr<cpu::Processor> cpu,
                                          const KvCacheConfig& config) {
  return std::make_unique<CpuBackend>(std::move(cpu), config);
}

}  // namespace tiercel
