// Converts a Python ModelConfig, and binds the packed tensors to a model's weights.
#pragma once

#include "bindings.h"
#include "model/weights.h"

namespace tiercel::python {

// Throws std::invalid_argument if the engine cannot run `config`.
ModelConfig read_model_config(const py::handle& config);

// Checks every tensor's size. The result has views of `tensors`, which the caller keeps alive.
ModelWeights read_weights(const py::handle& config, const py::dict& tensors);

// Exposes the tensor table.
void bind_weights(py::module_&);

}  // namespace tiercel::python
