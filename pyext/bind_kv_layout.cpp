// The sizes of a model's KV cache, for the memory plan.
#include "backends/cpu/paged_attention.h"
#include "backends/cuda/kv_format.h"
#include "bindings.h"
#include "kv/kv_cache_manager.h"
#include "weights.h"

namespace tiercel::python {

void bind_kv_layout(py::module_& module) {
  using namespace py::literals;

  py::class_<KvCacheLayout>(module, "KvCacheLayout")
      .def(py::init(
               [](const py::handle& config) { return plan_kv_layout(read_model_config(config)); }),
           "config"_a)
      .def("get_state_slot_bytes",
           [](const KvCacheLayout& layout) { return layout.state.slot_size * sizeof(float); })
      .def(
          "get_page_bytes",
          [](const KvCacheLayout& layout, bool on_gpu, int gpu_kv_bits) {
            const KvCacheConfig config{layout.groups};
            return on_gpu ? config.with_gpu_kv_bits(gpu_kv_bits)
                                .get_page_bytes(cuda::get_kv_layer_bytes)
                          : config.get_page_bytes(cpu::PagedAttention::get_layer_bytes);
          },
          py::kw_only(), "on_gpu"_a, "gpu_kv_bits"_a = 16)
      .def(
          "count_required_pages",
          [](const KvCacheLayout& layout, int token_count, int max_num_batched_tokens) {
            return count_required_pages(layout.groups, kPageSize, max_num_batched_tokens,
                                        token_count);
          },
          "token_count"_a, "max_num_batched_tokens"_a);
}

}  // namespace tiercel::python
