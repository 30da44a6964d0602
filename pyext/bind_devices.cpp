// Python bindings for the CPU and GPU devices.
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/dispatch.h"
#include "backends/cuda/kernels.h"
#include "bindings.h"

namespace tiercel::python {

using namespace py::literals;
using cpu::Processor;

std::unique_ptr<Backend> make_backend(const Device& device, const KvCacheConfig& config) {
  if (const auto* gpu = std::get_if<std::shared_ptr<Gpu>>(&device)) {
    return (*gpu)->make_backend(config);
  }
  return make_cpu_backend(std::get<std::shared_ptr<Processor>>(device), config);
}

void bind_devices(py::module_& module) {
  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* kernels : cpu::get_supported_kernels())
      names.emplace_back(kernels->isa);
    return names;
  });
  module.def("get_isa_warnings", &cpu::get_isa_warnings);
  py::class_<cpu::LoopStats>(module, "LoopStats")
      .def_readonly("loop_count", &cpu::LoopStats::loop_count)
      .def_readonly("task_count", &cpu::LoopStats::task_count)
      .def_readonly("barrier_count", &cpu::LoopStats::barrier_count)
      .def_readonly("serial_seconds", &cpu::LoopStats::serial_seconds)
      .def_readonly("work_seconds", &cpu::LoopStats::work_seconds)
      .def_readonly("span_seconds", &cpu::LoopStats::span_seconds);
  py::class_<cpu::NumaNode>(module, "NumaNode")
      .def(py::init<int, std::vector<int>, int>(), "id"_a, "cpus"_a, "thread_count"_a);
  py::class_<Processor, std::shared_ptr<Processor>>(module, "Processor")
      .def(py::init<int, std::string_view, bool, std::vector<cpu::NumaNode>>(), "threads"_a,
           "isa"_a = "", py::kw_only(), "profiled"_a = false, "numa_nodes"_a = py::tuple())
      .def("drain_profile",
           [](Processor& cpu) {
             require(cpu.pool.profiler.has_value(), "the processor is not profiled");
             const GilReleasingLock lock(cpu);
             return cpu.pool.profiler->drain_stats();
           })
      .def_property_readonly("cpu", [](std::shared_ptr<Processor> cpu) { return cpu; })
      .def_property_readonly("threads", [](const Processor& cpu) { return cpu.pool.size(); })
      .def_property_readonly("isa", [](const Processor& cpu) { return cpu.kernels.isa; });

  module.attr("GPU_LOGIT_ROWS") = cuda::kMaxSampleRows;
  module.def("has_cuda", &Gpu::is_built);
  py::class_<Gpu, std::shared_ptr<Gpu>>(module, "Gpu")
      .def(py::init<std::shared_ptr<Processor>, int, std::string, int>(), "cpu"_a.none(false),
           "index"_a, "cublas_path"_a, "kv_bits"_a, py::call_guard<py::gil_scoped_release>())
      .def_readonly("cpu", &Gpu::cpu)
      .def_readonly("index", &Gpu::index);
}

}  // namespace tiercel::python
