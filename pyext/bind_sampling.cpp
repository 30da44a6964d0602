// Sampling parameters, and the sampler on NumPy arrays.
#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "bindings.h"

namespace tiercel::python {
namespace {

using namespace py::literals;

SamplingParams make_sampling_params(float temperature, float top_p, int top_k, float min_p,
                                    float presence_penalty, float frequency_penalty,
                                    float repetition_penalty,
                                    const std::map<int32_t, float>& logit_bias, uint64_t seed,
                                    uint32_t choice_index, std::optional<int> top_logprobs) {
  require(top_logprobs.value_or(0) >= 0,
          "top_logprobs must be at least 0, got " + std::to_string(top_logprobs.value_or(0)));
  return {temperature,
          top_p,
          top_k,
          min_p,
          presence_penalty,
          frequency_penalty,
          repetition_penalty,
          {logit_bias.begin(), logit_bias.end()},
          seed,
          choice_index,
          top_logprobs.value_or(-1)};
}

Sample sample(const Device& device, const Array<float>& logits, const SamplingParams& params,
              std::vector<int32_t> prompt, const std::vector<int32_t>& generated) {
  require(logits.ndim() == 1 && logits.size() > 0,
          "logits must be [vocab_size], got " + format_shape(logits));
  const int vocab_size = int(logits.size()), prompt_length = int(prompt.size());
  std::vector<int32_t> history = std::move(prompt);
  history.insert(history.end(), generated.begin(), generated.end());
  params.validate(vocab_size);
  validate_tokens(history, vocab_size);

  const std::span values(logits.data(), vocab_size);
  require(std::ranges::none_of(values, [](float x) { return std::isnan(x); }),
          "logits contains NaN");
  const SampleTask task{&params, history, prompt_length};
  Sample result;
  const auto backend = make_backend(device);
  const GilReleasingLock lock(*backend);
  const TensorView row = backend->allocate(1, vocab_size);
  backend->write_row(row, 0, values);
  backend->sample(row, {&task, 1}, {&result, 1});
  backend->synchronize();
  require(result.token != kNoToken, "the maximum of logits is not finite");
  return result;
}

}  // namespace

void bind_sampling(py::module_& module) {
  py::class_<SamplingParams>(module, "Sampling")
      .def(py::init(&make_sampling_params), py::kw_only(), "temperature"_a = 1.0, "top_p"_a = 1.0,
           "top_k"_a = 0, "min_p"_a = 0.0, "presence_penalty"_a = 0.0, "frequency_penalty"_a = 0.0,
           "repetition_penalty"_a = 1.0, "logit_bias"_a = py::dict(), "seed"_a = 0, "choice"_a = 0,
           "top_logprobs"_a = py::none());
  py::class_<Sample>(module, "Sample")
      .def_readonly("token", &Sample::token)
      .def_readonly("logprob", &Sample::logprob)
      .def_readonly("top", &Sample::top);
  module.def("sample", sample, "cpu"_a.none(false), "logits"_a, "sampling"_a,
             "prompt"_a = py::tuple(), "generated"_a = py::tuple());
}

}  // namespace tiercel::python
