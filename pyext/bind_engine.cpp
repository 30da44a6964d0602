// The engine, built from a model's config and its packed tensors.
#include <pybind11/native_enum.h>

#include <cmath>
#include <cstring>

#include "bindings.h"
#include "engine/engine.h"
#include "image_spans.h"
#include "weights.h"

namespace tiercel::python {
namespace {

using namespace py::literals;

// An engine joins its bitmask threads, which may be waiting for the GIL.
struct DeleteWithoutGil {
  void operator()(Engine* engine) const {
    const py::gil_scoped_release released;
    delete engine;
  }
};

// The arrays are declared first so that they outlive the step thread.
struct LoadedEngine {
  py::dict tensors, draft_tensors;
  RetainedArrays image_arrays;
  std::unique_ptr<Engine, DeleteWithoutGil> engine;
};

// Sets `state_slot_count` to 0 if the model has no recurrent layer. Offloads the experts of the
// first `offloaded_layer_count` MoE layers.
std::unique_ptr<Backend> make_model_backend(const Device& device, ModelWeights& weights,
                                            int page_count, int& state_slot_count,
                                            int offloaded_layer_count) {
  const auto* gpu = std::get_if<std::shared_ptr<Gpu>>(&device);
  require_in_range("offloaded_layer_count", offloaded_layer_count, 0,
                   gpu ? list_moe_configs(weights.config).size() : 0);
  for (int index = 0; LayerConfig& layer : weights.config.layers) {
    if (auto* moe = std::get_if<MoeConfig>(&layer.mlp))
      moe->is_offloaded = index++ < offloaded_layer_count;
  }
  const size_t state_slot_size = weights.kv_layout.state.slot_size;
  if (state_slot_size == 0) state_slot_count = 0;
  require_in_range("page_count", page_count, 1, INT32_MAX);
  require_in_range("state_slot_count", state_slot_count, state_slot_size > 0, INT32_MAX);
  const py::gil_scoped_release released;
  auto backend = make_backend(device, {weights.kv_layout.groups, page_count, weights.config.ropes,
                                       state_slot_size, state_slot_count});
  if (offloaded_layer_count > 0) backend->host_backend = make_backend((*gpu)->cpu);
  return backend;
}

DraftModelSpec read_draft_spec(const Device& device, const py::object& draft,
                               const py::dict& tensors) {
  const auto get_size = [&](const char* name) { return draft.attr("plan").attr(name).cast<int>(); };
  DraftModelSpec spec{nullptr, read_weights(draft.attr("config"), tensors),
                      get_size("max_model_len"), get_size("page_count"),
                      get_size("state_slot_count")};
  require(spec.weights.lm_head.rows > 0, "the draft model has no lm_head");
  const int position_count = spec.weights.config.position_count;
  require_in_range("the draft model's max_model_len", spec.max_model_len, 1,
                   position_count > 0 ? position_count : INT32_MAX);
  spec.backend = make_model_backend(device, spec.weights, spec.page_count, spec.state_slot_count,
                                    get_size("offloaded_layer_count"));
  return spec;
}

LoadedEngine load_engine(const Device& device, const py::object& config, const py::dict& arrays,
                         int max_model_len, int page_count, int max_num_batched_tokens,
                         int max_num_seqs, bool speculation, int state_slot_count,
                         const py::object& draft, int draft_token_count,
                         int offloaded_layer_count) {
  LoadedEngine loaded{arrays.attr("copy")(), {}, {}, {}};
  ModelWeights weights = read_weights(config, loaded.tensors);
  auto backend =
      make_model_backend(device, weights, page_count, state_slot_count, offloaded_layer_count);
  std::optional<DraftModelSpec> draft_spec;
  if (!draft.is_none()) {
    loaded.draft_tensors = draft.attr("tensors").attr("copy")();
    draft_spec = read_draft_spec(device, draft, loaded.draft_tensors);
  }
  {
    const py::gil_scoped_release released;  // A GPU takes seconds to load the weights.
    loaded.engine.reset(new Engine(std::move(backend), std::move(weights),
                                   {max_model_len, page_count, max_num_batched_tokens, max_num_seqs,
                                    speculation, state_slot_count, draft_token_count},
                                   std::move(draft_spec)));
  }
  return loaded;
}

void add_lora_weights(LoadedEngine& self, LoraAdapter& adapter, const std::string& name,
                      const Array<float>& lora_a, const Array<float>& lora_b) {
  const Linear& matrix = get_layer_matrix(self.engine->weights(), name);
  require(lora_a.ndim() == 2 && lora_b.ndim() == 2 && lora_a.shape(0) > 0 &&
              lora_a.shape(0) == lora_b.shape(1) && lora_a.shape(1) == matrix.columns &&
              lora_b.shape(0) == matrix.rows,
          name + " needs lora_a of shape [rank, " + std::to_string(matrix.columns) +
              "] and lora_b of shape [" + std::to_string(matrix.rows) + ", rank]");
  const py::gil_scoped_release released;
  self.engine->add_lora_weights(adapter, matrix,
                                {lora_a.data(), lora_b.data(), int(lora_a.shape(0))});
}

py::bytes to_bytes(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

py::bytes normalize_vector(std::string_view floats) {
  std::vector<float> values(floats.size() / sizeof(float));
  std::memcpy(values.data(), floats.data(), values.size() * sizeof(float));
  double squares = 0;
  for (const double value : values) squares += value * value;
  const float length = std::max(float(std::sqrt(squares)), 1e-12f);
  for (float& value : values) value /= length;
  return to_bytes(values);
}

// Returns a tuple, which is the cheapest to create and unpack for every token. It contains no
// array, so that a node need not import NumPy.
py::tuple to_python(EngineOutput& output) {
  return py::make_tuple(
      output.request_id, output.sample.token, output.is_prompt_token,
      output.finish_reason == FinishReason::kNone ? py::none() : py::cast(output.finish_reason),
      output.num_cached_tokens, output.sample.logprob, output.sample.top,
      output.values.empty() ? py::object(py::none()) : to_bytes(output.values));
}

}  // namespace

void bind_engine(py::module_& module) {
  py::native_enum<FinishReason>(module, "FinishReason", "enum.Enum")
      .value("STOP", FinishReason::kStop)
      .value("LENGTH", FinishReason::kLength)
      .value("FAILED", FinishReason::kFailed)
      .finalize();

  py::native_enum<Pooling>(module, "Pooling", "enum.Enum")
      .value("FIRST", Pooling::kFirst)
      .value("MEAN", Pooling::kMean)
      .value("LAST", Pooling::kLast)
      .finalize();

  py::class_<EngineStats>(module, "EngineStats")
      .def_readonly("num_running", &EngineStats::num_running)
      .def_readonly("num_waiting", &EngineStats::num_waiting)
      .def_readonly("num_used_pages", &EngineStats::num_used_pages)
      .def_readonly("num_steps", &EngineStats::num_steps)
      .def_readonly("num_preemptions", &EngineStats::num_preemptions)
      .def_readonly("num_batched_tokens", &EngineStats::num_batched_tokens)
      .def_readonly("num_overlapped_steps", &EngineStats::num_overlapped_steps)
      .def_readonly("num_draft_tokens", &EngineStats::num_draft_tokens)
      .def_readonly("num_accepted_tokens", &EngineStats::num_accepted_tokens)
      .def_readonly("num_draft_model_rows", &EngineStats::num_draft_model_rows)
      .def_readonly("step_seconds", &EngineStats::step_seconds);

  module.def("normalize_vector", &normalize_vector, "floats"_a);

  py::class_<LoraAdapter, std::shared_ptr<LoraAdapter>>(module, "LoraAdapter").def(py::init());

  py::class_<DraftTrace, std::shared_ptr<DraftTrace>>(module, "DraftTrace")
      .def(py::init())
      .def("list_entries", [](const DraftTrace& trace) {
        py::list entries;
        for (const auto& [tokens, draft_count, logits] : trace.entries) {
          entries.append(py::make_tuple(tokens, draft_count, to_bytes(logits)));
        }
        return entries;
      });

  py::class_<ArrayImageSpan>(module, "ImageSpan")
      .def(py::init<int, Array<float>, const py::bytes&, int, int>(), "start"_a, "embeddings"_a,
           "digest"_a, "rows"_a, "columns"_a);

  py::class_<LoadedEngine>(module, "Engine")
      .def(py::init(&load_engine), "device"_a.none(false), "config"_a, "tensors"_a, py::kw_only(),
           "max_model_len"_a, "page_count"_a, "max_num_batched_tokens"_a, "max_num_seqs"_a,
           "speculation"_a = true, "state_slot_count"_a = 16, "draft"_a = py::none(),
           "draft_token_count"_a = 0, "offloaded_layer_count"_a = 0)
      .def(
          "submit_request",
          [](LoadedEngine& self, uint64_t id, std::vector<int32_t> prompt, int max_tokens,
             const SamplingParams& sampling, std::vector<int32_t> stop_token_ids, uint32_t tenant,
             bool prompt_logprobs, bool return_logits, std::shared_ptr<GrammarState> grammar_state,
             std::shared_ptr<LoraAdapter> adapter, std::vector<int> snapshot_hints,
             std::shared_ptr<DraftTrace> draft_trace, const std::vector<ArrayImageSpan>& spans) {
            if (!spans.empty()) self.image_arrays.release_unused();
            PromptImages images(self.image_arrays.retain_spans(spans), int(prompt.size()));
            self.engine->submit_request(
                {id, std::move(prompt), max_tokens, sampling, std::move(stop_token_ids), tenant,
                 prompt_logprobs, return_logits, std::move(grammar_state), Pooling::kNone,
                 INT32_MAX, std::move(adapter), /*defer_output=*/false, std::move(snapshot_hints),
                 std::move(draft_trace), std::move(images)});
          },
          "id"_a, "prompt"_a, "max_tokens"_a, "sampling"_a, py::kw_only(),
          "stop_token_ids"_a = py::tuple(), "tenant"_a = 0, "prompt_logprobs"_a = false,
          "return_logits"_a = false, "grammar_state"_a = py::none(), "adapter"_a = py::none(),
          "snapshot_hints"_a = py::tuple(), "draft_trace"_a = py::none(), "images"_a = py::tuple())
      .def(
          "submit_pooling_request",
          [](LoadedEngine& self, uint64_t id, std::vector<int32_t> tokens, Pooling pooling,
             int second_segment_start, uint32_t tenant, std::shared_ptr<LoraAdapter> adapter,
             bool defer_output) {
            Request request;
            request.defer_output = defer_output;
            request.id = id;
            request.prompt = std::move(tokens);
            request.pooling = pooling;
            request.second_segment_start = second_segment_start;
            request.tenant = tenant;
            request.adapter = std::move(adapter);
            self.engine->submit_request(std::move(request));
          },
          "id"_a, "tokens"_a, "pooling"_a, py::kw_only(), "second_segment_start"_a = INT32_MAX,
          "tenant"_a = 0, "adapter"_a = py::none(), "defer_output"_a = false)
      .def("add_lora_weights", &add_lora_weights, "adapter"_a, "name"_a, "lora_a"_a, "lora_b"_a)
      .def(
          "cancel_request",
          [](LoadedEngine& self, uint64_t id) { self.engine->cancel_request(id); }, "id"_a)
      .def("fileno", [](const LoadedEngine& self) { return self.engine->get_file_descriptor(); })
      .def("drain_outputs",
           [](LoadedEngine& self) {
             py::list outputs;
             for (EngineOutput& output : self.engine->drain_outputs())
               outputs.append(to_python(output));
             // Afterwards, because the last output may have arrived during this call.
             self.image_arrays.release_unused();
             return outputs;
           })
      .def("get_stats", [](const LoadedEngine& self) { return self.engine->get_stats(); });
}

}  // namespace tiercel::python
