// The paged KV cache and attention on NumPy arrays.
#include <limits>

#include "bindings.h"
#include "row_transfer.h"

namespace tiercel::python {
namespace {

using namespace py::literals;

class KvCache {
 public:
  KvCache(const Device& device, int page_count, int query_heads, int kv_heads, int head_size,
          int layer_count, std::vector<float> rope_frequencies)
      : shape_(make_head_shape(query_heads, kv_heads, head_size)),
        layer_count_(layer_count),
        page_count_(page_count) {
    require_in_range("layers", layer_count, 1, 4096);
    require_in_range("pages", page_count, 1, std::numeric_limits<int32_t>::max());
    require_in_range("len(rope_frequencies)", int64_t(rope_frequencies.size()), 0, head_size / 2);
    backend_ =
        make_backend(device, {{{{shape_}, layer_count}}, page_count, {Rope{rope_frequencies}}});
    const GilReleasingLock lock(*backend_);
    for (TensorView& block : blocks_) {
      block = backend_->allocate(kTransferBlockRows, query_heads * head_size);
    }
  }

  void write(const std::vector<int32_t>& pages, int start, const Array<float>& keys,
             const Array<float>& values, int layer) {
    validate_heads("keys", keys, shape_.kv_heads);
    validate_heads("values", values, shape_.kv_heads);
    require(keys.shape(0) == values.shape(0), "keys and values must have the same shape, got " +
                                                  format_shape(keys) + " and " +
                                                  format_shape(values));
    const std::vector<TokenSlot> slots = make_token_slots(pages, start, keys.shape(0));
    const AttentionParams params = make_attention_params(layer);
    const TensorView key_block = blocks_[0], value_block = blocks_[1];
    run_in_row_blocks(*backend_, keys.shape(0), {{key_block, keys}, {value_block, values}}, {},
                      [&](int first, int count) {
                        backend_->set_token_slots(0, std::span(slots).subspan(first, count));
                        backend_->write_kv(params, key_block.slice_rows(0, count),
                                           value_block.slice_rows(0, count));
                      });
  }

  Array<float> attend(const std::vector<int32_t>& pages, int start, const Array<float>& queries,
                      int layer) {
    validate_heads("queries", queries, shape_.query_heads);
    const std::vector<TokenSlot> slots = make_token_slots(pages, start, queries.shape(0));
    const AttentionParams params = make_attention_params(layer);
    const TensorView query_block = blocks_[0], out_block = blocks_[1];
    Array<float> out({queries.shape(0), queries.shape(1), queries.shape(2)});
    run_in_row_blocks(*backend_, queries.shape(0), {{query_block, queries}}, {{out_block, out}},
                      [&](int first, int count) {
                        backend_->set_token_slots(0, std::span(slots).subspan(first, count));
                        backend_->attend(params, query_block.slice_rows(0, count),
                                         out_block.slice_rows(0, count));
                      });
    return out;
  }

  void copy_page(int32_t source, int32_t target) {
    require_in_range("source", source, 0, page_count_ - 1);
    require_in_range("target", target, 0, page_count_ - 1);
    const GilReleasingLock lock(*backend_);
    backend_->copy_page(source, target);
  }

 private:
  void validate_heads(const std::string& name, const Array<float>& array, int head_count) const {
    require(array.ndim() == 3 && array.shape(1) == head_count && array.shape(2) == shape_.head_size,
            name + " must be [tokens, " + std::to_string(head_count) + ", " +
                std::to_string(shape_.head_size) + "], got " + format_shape(array));
  }

  AttentionParams make_attention_params(int layer) const {
    require_in_range("layer", layer, 0, layer_count_ - 1);
    return {.kv = {0, layer}, .rope = 0};
  }

  std::vector<TokenSlot> make_token_slots(const std::vector<int32_t>& pages, int start,
                                          py::ssize_t count) const {
    for (const int32_t page : pages) require_in_range("each of pages", page, 0, page_count_ - 1);
    require(start >= 0 && size_t(start + count) <= pages.size() * kPageSize,
            "positions [" + std::to_string(start) + ", " + std::to_string(start + count) +
                ") are outside the page table's [0, " + std::to_string(pages.size() * kPageSize) +
                ")");
    std::vector<TokenSlot> slots;
    for (int position = start; position < start + count; ++position) {
      slots.push_back({pages.data(), position, position + 1});
    }
    return slots;
  }

  const HeadShape shape_;
  const int layer_count_, page_count_;
  std::unique_ptr<Backend> backend_;
  TensorView blocks_[2];  // keys and values in write(), queries and output in attend()
};

}  // namespace

HeadShape make_head_shape(int query_heads, int kv_heads, int head_size) {
  require_in_range("query_heads", query_heads, 1, 4096);
  require_in_range("kv_heads", kv_heads, 1, query_heads);
  require_in_range("head_size", head_size, 1, cpu::kMaxHeadWidth);
  require(query_heads % kv_heads == 0, "query_heads (" + std::to_string(query_heads) +
                                           ") must be a multiple of kv_heads (" +
                                           std::to_string(kv_heads) + ")");
  return {query_heads, kv_heads, head_size};
}

void bind_kv_cache(py::module_& module) {
  py::class_<KvCache>(module, "KVCache")
      .def(py::init<const Device&, int, int, int, int, int, std::vector<float>>(),
           "cpu"_a.none(false), py::kw_only(), "pages"_a, "query_heads"_a, "kv_heads"_a,
           "head_size"_a, "layers"_a = 1, "rope_frequencies"_a = py::tuple())
      .def("write", &KvCache::write, "pages"_a, "start"_a, "keys"_a, "values"_a, "layer"_a = 0)
      .def("attend", &KvCache::attend, "pages"_a, "start"_a, "queries"_a, "layer"_a = 0)
      .def("copy_page", &KvCache::copy_page, "source"_a, "target"_a);
}

}  // namespace tiercel::python
