// The vision encoder, built from its config and its packed tensors.
#include <bit>

#include "bindings.h"
#include "model/layers/vision_encoder.h"
#include "weights.h"

namespace tiercel::python {
namespace {

using namespace py::literals;

constexpr int kMaxPatchCount = 1 << 20;

// The tensors are declared first so that they outlive the encoder.
struct LoadedVisionEncoder {
  py::dict tensors;
  std::unique_ptr<VisionEncoder> encoder;
};

LoadedVisionEncoder load_vision_encoder(const Device& device, const py::object& config,
                                        const py::dict& tensors, int max_patch_count,
                                        int block_rows) {
  require_in_range("max_patch_count", max_patch_count, 1, kMaxPatchCount);
  require_in_range("block_rows", block_rows, 1, kMaxPatchCount);
  require(std::has_single_bit(unsigned(block_rows)),
          "block_rows must be a power of two, got " + std::to_string(block_rows));
  LoadedVisionEncoder loaded{tensors.attr("copy")(), {}};
  ModelWeights weights = read_weights(config, loaded.tensors);
  require(weights.config.vision.has_value(), "config.vision must not be None");
  {
    const py::gil_scoped_release released;
    auto backend = make_backend(
        device,
        {weights.kv_layout.groups, ceil_div(max_patch_count, kPageSize), weights.config.ropes});
    loaded.encoder = std::make_unique<VisionEncoder>(std::move(backend), std::move(weights),
                                                     max_patch_count, block_rows);
  }
  return loaded;
}

void require_matrix_shape(const char* name, const py::array& array, int row_count,
                          int column_count) {
  require(array.ndim() == 2 && array.shape(0) == row_count && array.shape(1) == column_count,
          std::string(name) + " must have shape [" + std::to_string(row_count) + ", " +
              std::to_string(column_count) + "], got " + format_shape(array));
}

TensorView view_matrix(const Array<float>& array) {
  return {const_cast<float*>(array.data()), DType::kFloat32, int(array.shape(0)),
          int(array.shape(1)), size_t(array.shape(1))};
}

Array<float> encode_patches(LoadedVisionEncoder& self, const Array<float>& patches,
                            const Array<float>& position_embeddings,
                            const Array<int32_t>& coordinates) {
  const ModelConfig& config = self.encoder->config();
  const VisionConfig& vision = *config.vision;
  require_in_range("the patch count", py::len(patches), 1, self.encoder->max_patch_count());
  const int patch_count = int(patches.shape(0));
  require(patch_count % vision.patches_per_token() == 0,
          "the patch count (" + std::to_string(patch_count) + ") must be a multiple of " +
              std::to_string(vision.patches_per_token()));
  require_matrix_shape("patches", patches, patch_count, vision.patch_input_size);
  require_matrix_shape("position_embeddings", position_embeddings, patch_count, config.hidden_size);
  require_matrix_shape("coordinates", coordinates, patch_count, 2);
  const VisionInput input{
      view_matrix(patches),
      view_matrix(position_embeddings),
      {reinterpret_cast<const PatchCoordinates*>(coordinates.data()), size_t(patch_count)}};
  Array<float> embeddings({patch_count / vision.patches_per_token(), vision.embedding_size()});
  {
    const TensorView output = view_matrix(embeddings);
    const py::gil_scoped_release released;
    self.encoder->encode_patches(input, output);
  }
  return embeddings;
}

}  // namespace

void bind_vision(py::module_& module) {
  py::class_<LoadedVisionEncoder>(module, "VisionEncoder")
      .def(py::init(&load_vision_encoder), "device"_a.none(false), "config"_a, "tensors"_a,
           py::kw_only(), "max_patch_count"_a, "block_rows"_a)
      .def_property_readonly(
          "merge_size",
          [](const LoadedVisionEncoder& self) { return self.encoder->config().vision->merge_size; })
      .def("encode_patches", &encode_patches, "patches"_a, "position_embeddings"_a,
           "coordinates"_a);
}

}  // namespace tiercel::python
