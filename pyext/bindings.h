// Types and helpers that the source files of tiercel._engine share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <variant>

#include "backends/gpu.h"

namespace tiercel::python {

namespace py = pybind11;

// An input array. It is converted if its dtype or layout differs.
template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

// Memory that is used in place. Arguments of this type are declared noconvert().
using Bytes = py::array_t<uint8_t, py::array::c_style>;

// Raises ValueError unless `condition` is true.
inline void require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void require_in_range(const char* name, int64_t value, int64_t min, int64_t max) {
  if (value >= min && value <= max) return;
  throw std::invalid_argument(std::string(name) + " must be between " + std::to_string(min) +
                              " and " + std::to_string(max) + ", got " + std::to_string(value));
}

inline std::string format_shape(const py::array& array) {
  std::string text;
  for (int axis = 0; axis < array.ndim(); ++axis) {
    text += (axis ? ", " : "") + std::to_string(array.shape(axis));
  }
  return "[" + text + "]";
}

// The result is valid as long as `owner` is.
inline std::span<const uint8_t> get_byte_span(const py::buffer& owner) {
  const py::buffer_info info = owner.request();
  require(info.ndim == 1 && info.strides[0] == 1,
          "packed weights must be a contiguous 1-D array of bytes");
  return {static_cast<const uint8_t*>(info.ptr), size_t(info.size)};
}

using Device = std::variant<std::shared_ptr<cpu::Processor>, std::shared_ptr<Gpu>>;

std::unique_ptr<Backend> make_backend(const Device&, const KvCacheConfig& = {});

// Releases the GIL and then locks a Processor or a Backend, so that other Python threads run while
// this one waits for it and uses it.
template <class Lockable>
class GilReleasingLock {
 public:
  explicit GilReleasingLock(Lockable& lockable) : lock_(lockable) {}

 private:
  py::gil_scoped_release gil_release_;
  std::lock_guard<Lockable> lock_;
};

// Each raises ValueError for invalid arguments. `packed` must be exactly one packed matrix.
Linear make_linear_view(std::span<const uint8_t> packed, WeightFormat, int rows, int columns);
WeightFormat parse_weight_format(const std::string& name);
HeadShape make_head_shape(int query_heads, int kv_heads, int head_size);

void bind_devices(py::module_&);
void bind_matmul(py::module_&);
void bind_kv_cache(py::module_&);
void bind_sampling(py::module_&);
void bind_grammar(py::module_&);
void bind_kv_layout(py::module_&);
void bind_engine(py::module_&);
void bind_vision(py::module_&);

}  // namespace tiercel::python
