#include "model/layers/mtp_input.h"

namespace tiercel {

MtpInput::MtpInput(Backend& backend, const ModelConfig& config, int max_tokens)
    : hidden_states_(backend.allocate(max_tokens, config.hidden_size)),
      concatenated_(backend.allocate(max_tokens, 2 * config.hidden_size)) {}

void MtpInput::save_hidden_states(ForwardContext& context, const Norm& norm) {
  const TensorView hidden_states = context.slice_active_rows(hidden_states_);
  context.backend().transform_rows({.kind = RowTransform::Kind::kClear}, hidden_states);
  context.backend().add_normalized(context.residual(), norm, hidden_states);
  saved_count_ = hidden_states.row_count;
}

void MtpInput::forward(ForwardContext& context, const MtpWeights& weights,
                       std::span<const int> hidden_rows) {
  Backend& backend = context.backend();
  const int width = hidden_states_.column_count;
  if (int(hidden_rows.size()) < saved_count_) {
    backend.compact_rows(hidden_states_.slice_rows(0, saved_count_), hidden_rows);
    saved_count_ = int(hidden_rows.size());
  }
  // 2 x [rows, hidden_size] -> [rows, 2 * hidden_size] -> [rows, hidden_size]
  const TensorView concatenated = context.slice_active_rows(concatenated_);
  backend.transform_rows({.kind = RowTransform::Kind::kClear}, concatenated);
  backend.add_normalized(context.residual(), weights.embedding_norm,
                         concatenated.slice_columns(0, width));
  backend.add_normalized(context.slice_active_rows(hidden_states_), weights.hidden_norm,
                         concatenated.slice_columns(width, width));
  context.apply_linear(concatenated, nullptr, weights.fc, Epilogue::kStore, context.residual());
}

}  // namespace tiercel
