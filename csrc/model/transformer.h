// The forward pass, written once over Backend.
#pragma once

#include <optional>
#include <span>

#include "model/forward_context.h"
#include "model/layers/attention.h"
#include "model/layers/mlp.h"
#include "model/layers/moe.h"
#include "model/layers/mtp_input.h"
#include "model/layers/per_layer_input.h"
#include "model/layers/recurrent.h"
#include "model/weights.h"

namespace tiercel {

class Transformer {
 public:
  // Uploads the weights to the backend, whose lock the caller must hold.
  Transformer(Backend&, ModelWeights, int max_tokens);

  Transformer(const Transformer&) = delete;  // `moe_` refers to `dense_mlp_`.

  const ModelWeights& weights() const { return weights_; }

  // Writes the KV of every row, and keeps the final hidden state of the batch's output rows.
  void forward(const Batch&);

  // Returns the logits [count, vocab_size] of outputs [first, first + count), which are valid until
  // the next call. `count` is at most the backend's max_logit_rows.
  TensorView compute_logits(int first, int count);

  // Sums the normalized final hidden states of ranges of the outputs.
  void pool_outputs(std::span<const PoolTask>);

  // Runs the MTP head, which replaces the outputs. Each row's token follows the hidden state at its
  // index in `hidden_rows`, which ascend. They index the hidden states of the latest forward()'s
  // rows. Afterwards, those are the batch's outputs, or the selected ones if it has no outputs.
  void forward_mtp_head(const Batch&, std::span<const int> hidden_rows);

  // Returns the logits of all of the MTP head's outputs, as compute_logits() does.
  TensorView compute_mtp_logits() {
    return project_logits(context_.residual(), weights_.mtp.final_norm);
  }

 private:
  TensorView project_logits(TensorView hidden_states, const Norm&);
  void embed_tokens(const Batch&);
  void upload_deepstack_features(const Batch&);
  void run_layers(const Batch&);
  void run_layer(size_t index);

  Backend& backend_;
  const ModelWeights weights_;
  ForwardContext context_;
  const Attention attention_;
  const RecurrentMixer recurrent_mixer_;
  const DenseMlp dense_mlp_;
  const Moe moe_;
  std::optional<PerLayerInput> per_layer_input_;
  std::optional<MtpInput> mtp_input_;
  const size_t last_writing_layer_;
  TensorView deepstack_features_;  // [max_tokens, deepstack_layer_count * hidden_size]
  TensorView logits_;              // [max_logit_rows, vocab_size]; empty without an lm_head
};

}  // namespace tiercel
