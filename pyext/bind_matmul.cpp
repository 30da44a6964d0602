// Weight packing and matmul on NumPy arrays.
#include "backends/cpu/packing.h"
#include "bindings.h"
#include "row_transfer.h"

namespace tiercel::python {
namespace {

using namespace py::literals;

void validate_matrix_shape(int64_t rows, int64_t columns) {
  require_in_range("rows", rows, 1, 1 << 24);
  require_in_range("columns", columns, 1, cpu::kMaxColumns);
}

void pack_rows(cpu::Processor& cpu, const Array<float>& weights, const Array<float>& balance,
               int first_row, Bytes& packed, const std::string& format_name) {
  const WeightFormat format = parse_weight_format(format_name);
  require(weights.ndim() == 2, "weights must be [rows, columns], got " + format_shape(weights));
  validate_matrix_shape(first_row + weights.shape(0), weights.shape(1));
  const int rows = int(weights.shape(0)), columns = int(weights.shape(1));
  require(balance.size() == columns,
          "balance must be [" + std::to_string(columns) + "], got " + format_shape(balance));
  require(first_row >= 0 && first_row % kWeightTileRows == 0,
          "first_row must be a non-negative multiple of TILE, got " + std::to_string(first_row));
  const size_t min_size = get_packed_size(format, first_row + rows, columns);
  require(size_t(packed.size()) >= min_size, "packed must have at least " +
                                                 std::to_string(min_size) + " bytes, got " +
                                                 std::to_string(packed.size()));
  uint8_t* out = packed.mutable_data();
  const GilReleasingLock lock(cpu);
  cpu::pack_rows(cpu, format, weights.data(), rows, columns, balance.data(), first_row, out);
}

class Matmul {
 public:
  Matmul(const Device& device, Bytes packed, int rows, int columns, const std::string& format)
      : packed_(std::move(packed)),
        layer_(
            make_linear_view(get_byte_span(packed_), parse_weight_format(format), rows, columns)),
        backend_(make_backend(device)) {
    const GilReleasingLock lock(*backend_);
    backend_->upload_weights(layer_);
    in_ = backend_->allocate(kTransferBlockRows, columns);
    out_ = backend_->allocate(kTransferBlockRows, rows);
  }

  Array<float> operator()(const Array<float>& x) {
    require(x.ndim() == 2 && x.shape(1) == layer_.columns,
            "x must be [tokens, " + std::to_string(layer_.columns) + "], got " + format_shape(x));
    Array<float> out({x.shape(0), py::ssize_t(layer_.rows)});
    run_in_row_blocks(*backend_, x.shape(0), {{in_, x}}, {{out_, out}}, [&](int, int count) {
      backend_->linear(in_.slice_rows(0, count), nullptr, layer_, Epilogue::kStore,
                       out_.slice_rows(0, count), {});
    });
    return out;
  }

 private:
  const Bytes packed_;
  Linear layer_;
  const std::unique_ptr<Backend> backend_;
  TensorView in_, out_;
};

}  // namespace

WeightFormat parse_weight_format(const std::string& name) {
  if (name == "q8") return WeightFormat::kQ8;
  if (name == "q4") return WeightFormat::kQ4;
  if (name == "q4_unrotated") return WeightFormat::kQ4Unrotated;
  if (name == "fp4") return WeightFormat::kFp4;
  if (name == "bf16") return WeightFormat::kBf16;
  throw std::invalid_argument("format must be q8, q4, q4_unrotated, fp4 or bf16, got '" + name +
                              "'");
}

Linear make_linear_view(std::span<const uint8_t> packed, WeightFormat format, int rows,
                        int columns) {
  validate_matrix_shape(rows, columns);
  const size_t expected_size = get_packed_size(format, rows, columns);
  require(packed.size() == expected_size, "a packed matrix of [" + std::to_string(rows) + ", " +
                                              std::to_string(columns) + "] must have " +
                                              std::to_string(expected_size) + " bytes, got " +
                                              std::to_string(packed.size()));
  require(reinterpret_cast<uintptr_t>(packed.data()) % alignof(float) == 0,
          "a packed matrix must be aligned to 4 bytes");
  return {packed.data(), nullptr, rows, columns, format};
}

void bind_matmul(py::module_& module) {
  static_assert(kWeightTileRows == kPageSize && kWeightTileRows == kWidthAlignment,
                "TILE is all three in Python");
  module.attr("TILE") = kWeightTileRows;
  module.def(
      "get_packed_size",
      [](int rows, int columns, const std::string& format) {
        validate_matrix_shape(rows, columns);
        return get_packed_size(parse_weight_format(format), rows, columns);
      },
      "rows"_a, "columns"_a, "format"_a);
  module.def("pack_rows", pack_rows, "cpu"_a, "weights"_a, "balance"_a, "first_row"_a,
             "packed"_a.noconvert(), "format"_a);
  py::class_<Matmul>(module, "Matmul")
      .def(py::init<const Device&, Bytes, int, int, const std::string&>(), "device"_a.none(false),
           "packed"_a.noconvert(), "rows"_a, "columns"_a, "format"_a)
      .def("__call__", &Matmul::operator(), "x"_a);
}

}  // namespace tiercel::python
