// tiercel._engine. server/tiercel/_engine.pyi documents it.
#include "bindings.h"
#include "weights.h"

PYBIND11_MODULE(_engine, module) {
  tiercel::python::bind_devices(module);
  tiercel::python::bind_matmul(module);
  tiercel::python::bind_kv_cache(module);
  tiercel::python::bind_sampling(module);
  tiercel::python::bind_grammar(module);
  tiercel::python::bind_weights(module);
  tiercel::python::bind_kv_layout(module);
  tiercel::python::bind_engine(module);
  tiercel::python::bind_vision(module);
}
