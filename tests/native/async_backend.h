// The CPU backend behind the GPU's contract: two steps may be in flight, tokens may be pending,
// and results reach host memory only in wait_for_step().
#pragma once

#include <deque>
#include <functional>

#include "backends/backend.h"
#include "check.h"

namespace tiercel {

class AsyncBackend final : public Backend {
 public:
  // `on_wait` is called on the step thread before each step completes.
  AsyncBackend(std::unique_ptr<Backend> cpu, int max_logit_rows, std::function<void()> on_wait)
      : Backend(max_logit_rows, true), cpu_(std::move(cpu)), on_wait_(std::move(on_wait)) {}

  void lock() override { cpu_->lock(); }
  void unlock() override { cpu_->unlock(); }
  TensorView allocate(int rows, int column_count) override {
    return cpu_->allocate(rows, column_count);
  }
  std::unique_ptr<PackedLora> pack_lora(const Linear& base, const LoraWeights& weights) override {
    return cpu_->pack_lora(base, weights);
  }
  void set_token_slots(int group, std::span<const TokenSlot> tokens) override {
    cpu_->set_token_slots(group, tokens);
  }
  void linear(TensorView in, const Norm* norm, const Linear& layer, Epilogue epilogue,
              TensorView out, std::span<const LoraRows> lora_rows) override {
    cpu_->linear(in, norm, layer, epilogue, out, lora_rows);
  }
  ExpertOps& get_expert_ops() override { return cpu_->get_expert_ops(); }
  RecurrentOps& get_recurrent_ops() override { return cpu_->get_recurrent_ops(); }
  void add_normalized(TensorView in, const Norm& norm, TensorView sum) override {
    cpu_->add_normalized(in, norm, sum);
  }
  void transform_rows(const RowTransform& transform, TensorView rows) override {
    cpu_->transform_rows(transform, rows);
  }
  void write_kv(const AttentionParams& layer, TensorView keys, TensorView values) override {
    cpu_->write_kv(layer, keys, values);
  }
  void attend(const AttentionParams& layer, TensorView queries, TensorView out) override {
    cpu_->attend(layer, queries, out);
  }
  void copy_page(int32_t source, int32_t destination) override {
    cpu_->copy_page(source, destination);
  }
  void clear_page(int32_t page) override { cpu_->clear_page(page); }
  void compact_rows(TensorView rows, std::span<const int> indices) override {
    cpu_->compact_rows(rows, indices);
  }
  void write_row(TensorView tensor, int row, std::span<const float> values) override {
    cpu_->write_row(tensor, row, values);
  }

  void embed(std::span<const EmbeddingLookup> lookups, TensorView out) override {
    std::vector<EmbeddingLookup> resolved(lookups.begin(), lookups.end());
    const std::vector<int32_t> tokens = resolve_pending(lookups[0].rows);
    resolved[0].rows = tokens;
    cpu_->embed(resolved, out);
  }

  void sample(TensorView logits, std::span<const SampleTask> tasks,
              std::span<Sample> out) override {
    CHECK(int(tasks.size()) <= max_logit_rows);
    std::vector<SampleTask> resolved(tasks.begin(), tasks.end());
    std::deque<std::vector<int32_t>> histories;
    for (SampleTask& task : resolved) {
      task.history = histories.emplace_back(resolve_pending(task.history));
    }
    last_samples_.assign(tasks.size(), {});
    cpu_->sample(logits, resolved, last_samples_);
    open_step_.push_back(
        [samples = last_samples_, out] { std::ranges::copy(samples, out.begin()); });
  }

  // Each row is added to its sum at delivery, in order, which gives the CPU backend's bits.
  void pool_rows(TensorView rows, const Norm& norm, std::span<const PoolTask> tasks) override {
    for (const PoolTask& task : tasks) {
      for (int row = task.first; row < task.first + task.count; ++row) {
        std::vector<float> values(rows.column_count);
        const PoolTask one_row{row, 1, values.data()};
        cpu_->pool_rows(rows, norm, {&one_row, 1});
        open_step_.push_back([values, sum = task.sum] {
          for (size_t i = 0; i < values.size(); ++i) sum[i] += values[i];
        });
      }
    }
  }

  void read_row(TensorView tensor, int row, std::span<float> out) override {
    std::vector<float> values(out.size());
    cpu_->read_row(tensor, row, values);
    open_step_.push_back([values, out] { std::ranges::copy(values, out.begin()); });
  }

  void submit_step() override {
    submitted_.push_back(std::exchange(open_step_, {}));
    CHECK(submitted_.size() <= 2);
  }

  void wait_for_step() override {
    CHECK(!submitted_.empty());
    on_wait_();
    for (const auto& deliver : submitted_.front()) deliver();
    submitted_.pop_front();
  }

 private:
  using Deliveries = std::vector<std::function<void()>>;

  std::vector<int32_t> resolve_pending(std::span<const int32_t> tokens) const {
    std::vector<int32_t> resolved;
    for (const int32_t token : tokens) {
      resolved.push_back(token >= 0 ? token : last_samples_.at(get_pending_row(token)).token);
    }
    return resolved;
  }

  const std::unique_ptr<Backend> cpu_;
  const std::function<void()> on_wait_;
  std::vector<Sample> last_samples_;
  Deliveries open_step_;
  std::deque<Deliveries> submitted_;
};

}  // namespace tiercel
