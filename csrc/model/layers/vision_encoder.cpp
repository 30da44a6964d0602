#include "model/layers/vision_encoder.h"

#include <algorithm>
#include <numeric>

namespace tiercel {
namespace {

// The encoder holds the device for this long, plus one block, before other models get a step.
constexpr std::chrono::milliseconds kVisionTimeSlice{25};

constexpr int kMergerBlockTokens = 256;

// Returns a view of `vector` as rows that start `stride` values apart. It must only be read.
TensorView view_as_rows(const FloatVector& vector, int row_count, int column_count, size_t stride) {
  return {const_cast<float*>(vector.values), DType::kFloat32, row_count, column_count, stride};
}

void clamp_rows(Backend& backend, const FloatVector& bounds, TensorView rows) {
  const TensorView factors = view_as_rows(bounds, 2, rows.column_count, rows.column_count);
  backend.transform_rows({.kind = RowTransform::Kind::kClamp, .factors = factors}, rows);
}

}  // namespace

VisionEncoder::VisionEncoder(std::unique_ptr<Backend> backend, ModelWeights weights,
                             int max_patch_count, int block_rows)
    : backend_(std::move(backend)),
      weights_(std::move(weights)),
      max_patch_count_(max_patch_count),
      block_rows_(block_rows),
      page_table_(ceil_div(max_patch_count, kPageSize)) {
  std::iota(page_table_.begin(), page_table_.end(), 0);
  const std::lock_guard lock(*backend_);
  upload_weights();
  allocate_buffers();
}

// The position embeddings stay in host memory, where the caller interpolates them.
void VisionEncoder::upload_weights() {
  for_each_tensor(weights_, [&](const TensorInfo& info, TensorRef ref) {
    if (Linear** matrix = std::get_if<Linear*>(&ref)) backend_->upload_weights(**matrix);
    if (Norm** norm = std::get_if<Norm*>(&ref)) backend_->upload_weights(**norm, info.columns);
    if (auto** vector = std::get_if<FloatVector*>(&ref)) backend_->upload_weights(**vector);
  });
}

void VisionEncoder::allocate_buffers() {
  const VisionConfig& vision = *config().vision;
  const LayerConfig& layer = config().layers[0];
  const auto& attention = std::get<AttentionConfig>(layer.mixer);
  const int hidden_size = config().hidden_size, merged_size = vision.get_merged_size(hidden_size);
  // A GPU may pad the last block, of patches or of tokens, to a whole one.
  const int row_count = ceil_div(max_patch_count_, block_rows_) * block_rows_;
  const int merger_rows = kMergerBlockTokens * vision.patches_per_token();
  residual_ = backend_->allocate(
      std::max(row_count, ceil_div(max_patch_count_, merger_rows) * merger_rows), hidden_size);
  qkv_ = backend_->allocate(row_count, attention.qkv_size());
  patches_ = backend_->allocate(block_rows_, vision.patch_input_size);
  attention_output_ = backend_->allocate_operand(block_rows_, attention.query_size());
  activations_ = backend_->allocate_operand(block_rows_,
                                            std::get<DenseMlpConfig>(layer.mlp).intermediate_size);
  if (layer.has_output_norms) sublayer_output_ = backend_->allocate(block_rows_, hidden_size);
  if (vision.has_clipping) {
    normalized_ = backend_->allocate(block_rows_, hidden_size);
    gate_up_ = backend_->allocate(block_rows_, weights_.layers[0].mlp.gate_up_proj.rows);
  }
  merged_ = backend_->allocate(kMergerBlockTokens, merged_size);
  if (vision.has_merger_mlp) {
    merger_activations_ = backend_->allocate_operand(kMergerBlockTokens, merged_size);
  }
  embeddings_ = backend_->allocate(kMergerBlockTokens, vision.output_size);
}

void VisionEncoder::encode_patches(const VisionInput& input, TensorView output) {
  const int patch_count = input.patches.row_count;
  std::vector<TokenSlot> slots;
  for (int index = 0; const auto [row, column] : input.coordinates) {
    slots.push_back({page_table_.data(), index, patch_count, {0, row - index, column - index}});
    ++index;
  }

  const std::lock_guard encoder_lock(mutex_);
  const std::lock_guard backend_lock(*backend_);
  time_slice_start_ = Clock::now();
  for_each_block(patch_count, block_rows_, [&](int first, int count) {
    const TensorView residual = residual_.slice_rows(first, count);
    const TensorView patches = patches_.slice_rows(0, count);
    backend_->upload_rows(input.position_embeddings.slice_rows(first, count), residual);
    backend_->upload_rows(input.patches.slice_rows(first, count), patches);
    backend_->linear(patches, nullptr, weights_.vision.patch_proj, Epilogue::kAccumulate, residual,
                     {});
  });
  const std::vector<int>& deepstack_layers = config().vision->deepstack_layers;
  for (int index = 0; index < int(weights_.layers.size()); ++index) {
    run_layer(index, slots);
    for (int level = 0; level < int(deepstack_layers.size()); ++level) {
      if (deepstack_layers[level] == index) run_merger(1 + level, {}, output);
    }
  }
  run_merger(0, weights_.final_norm, output);
}

// Calls run_block(first, count) for each block. The caller holds the backend's lock.
void VisionEncoder::for_each_block(int row_count, int block_rows,
                                   const std::function<void(int, int)>& run_block) {
  for (int first = 0; first < row_count; first += block_rows) {
    run_block(first, std::min(block_rows, row_count - first));
    backend_->synchronize();
    if (Clock::now() - time_slice_start_ < kVisionTimeSlice) continue;
    backend_->unlock();  // The CPU's lock is FIFO, so every waiting model runs one step.
    backend_->lock();
    time_slice_start_ = Clock::now();
  }
}

void VisionEncoder::run_layer(int index, std::span<const TokenSlot> slots) {
  const auto& attention = std::get<AttentionConfig>(config().layers[index].mixer);
  const Epilogue activation = std::get<DenseMlpConfig>(config().layers[index].mlp).activation;
  const LayerWeights& layer = weights_.layers[index];
  const LayerClipBounds& bounds = weights_.vision.clip_bounds[index];
  const int query_size = attention.query_size(), kv_size = attention.kv_size();
  const AttentionParams params{.rope = attention.rope_index,
                               .scale = attention.scale,
                               .query_norm = layer.mixer.q_norm,
                               .key_norm = layer.mixer.k_norm,
                               .has_value_norm = attention.has_value_norm};

  for_each_block(int(slots.size()), block_rows_, [&](int first, int count) {
    const TensorView qkv = qkv_.slice_rows(first, count);
    backend_->set_token_slots(0, slots.subspan(first, count));
    apply_linear(residual_.slice_rows(first, count), &layer.mixer_norms.input, layer.mixer.qkv_proj,
                 bounds.qkv_proj, Epilogue::kStore, qkv);
    backend_->write_kv(params, qkv.slice_columns(query_size, kv_size),
                       qkv.slice_columns(query_size + kv_size, kv_size));
  });
  for_each_block(int(slots.size()), block_rows_, [&](int first, int count) {
    const TensorView residual = residual_.slice_rows(first, count);
    const TensorView attention_output = attention_output_.slice_rows(0, count);
    const TensorView activations = activations_.slice_rows(0, count);
    backend_->set_token_slots(0, slots.subspan(first, count));
    backend_->attend(params, qkv_.slice_rows(first, count).slice_columns(0, query_size),
                     attention_output);
    add_to_residual(attention_output, layer.mixer.o_proj, bounds.o_proj, layer.mixer_norms.output,
                    residual);
    apply_linear(residual, &layer.mlp_norms.input, layer.mlp.gate_up_proj, bounds.gate_up_proj,
                 activation, activations);
    add_to_residual(activations, layer.mlp.down_proj, bounds.down_proj, layer.mlp_norms.output,
                    residual);
  });
}

// out = epilogue(matrix(norm(in))). With clipping, `epilogue` is kStore or kGeGlu, and `in` is
// clamped in place if there is no norm.
void VisionEncoder::apply_linear(TensorView in, const Norm* norm, const Linear& matrix,
                                 const ClipBounds& bounds, Epilogue epilogue, TensorView out) {
  if (!config().vision->has_clipping) return backend_->linear(in, norm, matrix, epilogue, out, {});
  if (norm) {
    const TensorView normalized = normalized_.slice_rows(0, in.row_count);
    backend_->transform_rows({.kind = RowTransform::Kind::kClear}, normalized);
    backend_->add_normalized(in, *norm, normalized);
    in = normalized;
  }
  const TensorView product = is_gated(epilogue) ? gate_up_.slice_rows(0, in.row_count) : out;
  clamp_rows(*backend_, bounds.input, in);
  backend_->linear(in, nullptr, matrix, Epilogue::kStore, product, {});
  clamp_rows(*backend_, bounds.output, product);
  if (is_gated(epilogue)) {
    backend_->transform_rows({.kind = RowTransform::Kind::kGeGlu, .factors = product}, out);
  }
}

// residual += output_norm(matrix(in)). The norm is skipped if it has no weight.
void VisionEncoder::add_to_residual(TensorView in, const Linear& matrix, const ClipBounds& bounds,
                                    const Norm& output_norm, TensorView residual) {
  if (!output_norm.weight) {
    return backend_->linear(in, nullptr, matrix, Epilogue::kAccumulate, residual, {});
  }
  const TensorView output = sublayer_output_.slice_rows(0, in.row_count);
  apply_linear(in, nullptr, matrix, bounds, Epilogue::kStore, output);
  backend_->add_normalized(output, output_norm, residual);
}

// Merges the residual's patches, and writes merger `index`'s columns of `output`.
void VisionEncoder::run_merger(int index, const Norm& patch_norm, TensorView output) {
  const VisionConfig& vision = *config().vision;
  const MergerWeights& merger = weights_.vision.mergers[index];
  const int hidden_size = config().hidden_size, patches_per_token = vision.patches_per_token();
  const TensorView columns = output.slice_columns(index * vision.output_size, vision.output_size);
  for_each_block(output.row_count, kMergerBlockTokens, [&](int first, int count) {
    TensorView merged = merged_.slice_rows(0, count);
    backend_->transform_rows({.kind = RowTransform::Kind::kClear}, merged);
    for (int patch = 0; patch < patches_per_token; ++patch) {
      // This patch of every token in the block.
      TensorView patches = residual_.slice_rows(first * patches_per_token + patch, count);
      patches.stride *= patches_per_token;
      const int column = vision.pool_scale > 0 ? 0 : patch * hidden_size;
      backend_->add_normalized(patches, patch_norm, merged.slice_columns(column, hidden_size));
    }
    if (vision.has_standardization) {
      const TensorView offset = view_as_rows(weights_.vision.pool_offset, count, hidden_size, 0);
      const TensorView factors = view_as_rows(weights_.vision.pool_factors, count, hidden_size, 0);
      backend_->transform_rows({.kind = RowTransform::Kind::kAdd, .factors = offset}, merged);
      backend_->transform_rows({.kind = RowTransform::Kind::kMultiply, .factors = factors}, merged);
    }
    const Norm* norm = merger.norm.weight ? &merger.norm : nullptr;
    if (vision.has_merger_mlp) {
      const TensorView activations = merger_activations_.slice_rows(0, count);
      backend_->linear(merged, norm, merger.hidden_proj, Epilogue::kGelu, activations, {});
      merged = activations;
      norm = nullptr;
    }
    const TensorView embeddings = embeddings_.slice_rows(0, count);
    backend_->linear(merged, norm, merger.output_proj, Epilogue::kStore, embeddings, {});
    backend_->download_rows(embeddings, columns.slice_rows(first, count));
  });
}

}  // namespace tiercel
