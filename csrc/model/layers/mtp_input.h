// The input of a multi-token prediction (MTP) head's layer.
#pragma once

#include "model/forward_context.h"
#include "model/weights.h"

namespace tiercel {

// Holds a hidden state for each row of a pass, and combines some of them with the next tokens.
class MtpInput {
 public:
  MtpInput(Backend&, const ModelConfig&, int max_tokens);

  // Replaces the hidden states with norm(residual) of the active rows.
  void save_hidden_states(ForwardContext&, const Norm&);

  // residual = fc([embedding_norm(residual), hidden_norm(hidden states at `hidden_rows`)]). The
  // indices ascend. The selected hidden states move to the front, and the others are discarded.
  void forward(ForwardContext&, const MtpWeights&, std::span<const int> hidden_rows);

 private:
  const TensorView hidden_states_;  // [max_tokens, hidden_size]
  const TensorView concatenated_;   // [max_tokens, 2 * hidden_size]
  int saved_count_ = 0;
};

}  // namespace tiercel
