// The config and the weights that a vision encoder has in addition to its transformer layers.
#pragma once

#include <vector>

#include "tensor/weight_views.h"

namespace tiercel {

// A merger turns each square of merge_size x merge_size patches into one token of the decoder.
struct VisionConfig {
  int patch_input_size;  // the values of one patch
  int merge_size;
  int output_size;  // the decoder's hidden_size
  bool has_patch_bias = false;
  bool has_final_norm = false;  // of each patch, before the main merger
  // If 0, a token's patches are concatenated. Otherwise their sum times this gets an RMS norm.
  float pool_scale = 0;
  bool has_standardization = false;  // If so, that sum is first shifted and scaled per channel.
  bool has_merger_mlp = false;       // two matrices with biases and a GELU, instead of one matrix
  // If so, the input and output of each layer's matrices are clamped. Requires output norms.
  bool has_clipping = false;
  // The layers whose output goes to a merger of its own, which normalizes the concatenation.
  std::vector<int> deepstack_layers = {};

  int patches_per_token() const { return merge_size * merge_size; }
  int get_merged_size(int hidden_size) const {
    return pool_scale > 0 ? hidden_size : patches_per_token() * hidden_size;
  }
  int embedding_size() const { return output_size * (1 + int(deepstack_layers.size())); }
};

// Each vector has the lower bound of every column, then the upper bound of every column.
struct ClipBounds {
  FloatVector input, output;
};

struct LayerClipBounds {
  ClipBounds qkv_proj, o_proj, gate_up_proj, down_proj;
};

struct MergerWeights {
  Norm norm;  // of the merged patches
  Linear hidden_proj, output_proj;
};

// A tensor that the config does not have is left empty.
struct VisionWeights {
  Linear patch_proj;
  std::vector<LayerClipBounds> clip_bounds;  // [layer]
  FloatVector pool_offset, pool_factors;     // The sum of patches x becomes (x + offset) * factors.
  std::vector<MergerWeights> mergers;        // the main one, then one for each deepstack layer
};

}  // namespace tiercel
