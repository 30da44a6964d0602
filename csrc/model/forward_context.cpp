#include "model/forward_context.h"

#include <algorithm>
#include <numeric>

namespace tiercel {

ForwardContext::ForwardContext(Backend& backend, const ModelConfig& config, int max_tokens)
    : backend_(backend),
      residual_(backend.allocate(max_tokens, config.hidden_size)),
      sublayer_output_(std::ranges::any_of(config.layers, &LayerConfig::has_output_norms)
                           ? backend.allocate(max_tokens, config.hidden_size)
                           : TensorView{}) {}

TensorView ForwardContext::allocate_step_tensor(int width) {
  return step_tensors_.emplace_back(backend_.allocate(residual_.row_count, width));
}

void ForwardContext::begin_step(const Batch& batch) {
  batch_ = &batch;
  std::vector<int> rows(batch.token_ids.size());
  std::iota(rows.begin(), rows.end(), 0);
  activate_rows(rows);
}

void ForwardContext::drop_non_output_rows(TensorView live_tensor) {
  if (int(batch_->output_rows.size()) == row_count_) return;
  backend_.compact_rows(residual(), batch_->output_rows);
  if (live_tensor.data) backend_.compact_rows(live_tensor, batch_->output_rows);
  for (const TensorView& tensor : step_tensors_) {
    backend_.compact_rows(slice_active_rows(tensor), batch_->output_rows);
  }
  activate_rows(batch_->output_rows);
}

void ForwardContext::project_residual(const Norm& norm, const Linear& matrix, Epilogue epilogue,
                                      TensorView out) {
  apply_linear(residual(), norm.weight ? &norm : nullptr, matrix, epilogue, out);
}

void ForwardContext::add_to_residual(TensorView in, const Linear& matrix, const Norm& output_norm) {
  if (!output_norm.weight) {
    return apply_linear(in, nullptr, matrix, Epilogue::kAccumulate, residual());
  }
  const TensorView output = slice_active_rows(sublayer_output_);
  apply_linear(in, nullptr, matrix, Epilogue::kStore, output);
  add_to_residual(output, output_norm);
}

void ForwardContext::add_to_residual(TensorView output, const Norm& output_norm) {
  backend_.add_normalized(output, output_norm, residual());
}

void ForwardContext::add_to_residual(TensorView values) {
  backend_.transform_rows({.kind = RowTransform::Kind::kAdd, .factors = values}, residual());
}

void ForwardContext::scale_residual(const FloatVector& scalar) {
  backend_.transform_rows({.kind = RowTransform::Kind::kScale, .scalar = scalar}, residual());
}

void ForwardContext::activate_rows(std::span<const int> rows) {
  row_count_ = int(rows.size());
  adapter_runs_.clear();
  for (int index = 0; index < row_count_; ++index) {
    const LoraAdapter* adapter = batch_->adapters[rows[index]];
    if (adapter_runs_.empty() || adapter_runs_.back().adapter != adapter) {
      adapter_runs_.push_back({adapter, index, 0});
    }
    ++adapter_runs_.back().count;
  }
  for (int group = 0; group < int(batch_->slots.size()); ++group) {
    std::vector<TokenSlot> slots;
    for (const int row : rows) slots.push_back(batch_->slots[group][row]);
    backend_.set_token_slots(group, slots);
  }
}

void ForwardContext::apply_linear(TensorView in, const Norm* norm, const Linear& matrix,
                                  Epilogue epilogue, TensorView out) {
  std::vector<LoraRows> lora_rows;
  for (const auto [adapter, first, count] : adapter_runs_) {
    if (!adapter) continue;
    const auto entry = adapter->weights.find(&matrix);
    if (entry != adapter->weights.end()) lora_rows.push_back({entry->second.get(), first, count});
  }
  backend_.linear(in, norm, matrix, epilogue, out, lora_rows);
}

}  // namespace tiercel
