// Grammars, over llguidance's Python matcher. Bitmask threads take the GIL to call it, and it
// releases the GIL while it computes a bitmask.
#include <mutex>

#include "bindings.h"
#include "grammar/grammar.h"
#include "grammar/grammar_state.h"

namespace tiercel::python {
namespace {

// Drops a reference later, on the main thread, since the step thread must not wait for the GIL.
void defer_decref(PyObject* object) {
  struct Queue {
    std::mutex mutex;
    std::vector<PyObject*> objects;
    bool is_scheduled = false;
  };
  static Queue& queue = *new Queue;  // An engine may outlive static destructors.
  const auto drain = [](void*) {
    std::vector<PyObject*> objects;
    {
      const std::lock_guard lock(queue.mutex);
      objects.swap(queue.objects);
      queue.is_scheduled = false;
    }
    for (PyObject* unused : objects) Py_DECREF(unused);
    return 0;
  };
  const std::lock_guard lock(queue.mutex);
  queue.objects.push_back(object);
  if (!queue.is_scheduled) queue.is_scheduled = Py_AddPendingCall(drain, nullptr) == 0;
}

// Its methods are called without the GIL.
class LlguidanceParser final : public TokenParser {
 public:
  LlguidanceParser(py::object matcher, std::shared_ptr<std::mutex> lexer_mutex)
      : matcher_(matcher.release()), lexer_mutex_(std::move(lexer_mutex)) {}
  ~LlguidanceParser() override { defer_decref(matcher_.ptr()); }

  std::unique_ptr<TokenParser> clone() const override {
    std::unique_ptr<TokenParser> copy;
    call_with_gil([&] {
      copy = std::make_unique<LlguidanceParser>(matcher_.attr("deep_copy")(), lexer_mutex_);
    });
    return copy;
  }

  void advance(size_t rollback_count, std::span<const int32_t> tokens,
               std::span<uint32_t> bitmask) override {
    call_with_gil([&] {
      // A failure puts the matcher in an error state, which it never leaves.
      if (rollback_count > 0) matcher_.attr("rollback")(rollback_count);
      for (const int32_t token : tokens) matcher_.attr("consume_token")(token);
      if (!bitmask.empty()) {
        matcher_.attr("unsafe_compute_mask_ptr")(uintptr_t(bitmask.data()), bitmask.size_bytes());
      }
      if (matcher_.attr("is_error")().cast<bool>()) {
        throw std::runtime_error(matcher_.attr("get_error")().cast<std::string>());
      }
    });
  }

 private:
  void call_with_gil(const auto& function) const {
    const std::lock_guard lock(*lexer_mutex_);
    const py::gil_scoped_acquire acquired;
    try {
      function();
    } catch (const py::error_already_set& error) {
      throw std::runtime_error(error.what());
    }
  }

  const py::handle matcher_;  // an owned reference to an llguidance.LLMatcher
  // deep_copy() shares the lexer, whose own lock consume_token() would wait for with the GIL held.
  const std::shared_ptr<std::mutex> lexer_mutex_;
};

struct SharedTokenBytes {
  std::shared_ptr<const TokenBytes> token_bytes;
};

}  // namespace

void bind_grammar(py::module_& module) {
  using namespace py::literals;

  py::class_<GrammarState, std::shared_ptr<GrammarState>>(module, "GrammarState")
      .def_property_readonly("error", [](const GrammarState& grammar_state) {
        return grammar_state.is_ready ? grammar_state.error : "";
      });

  py::class_<SharedTokenBytes>(module, "TokenBytes")
      .def(py::init([](TokenBytes token_bytes) {
             return SharedTokenBytes{std::make_shared<TokenBytes>(std::move(token_bytes))};
           }),
           "token_bytes"_a);

  py::class_<Grammar>(module, "Grammar")
      .def(py::init([](const SharedTokenBytes& tokens, py::object matcher) {
             auto owner = std::make_unique<LlguidanceParser>(std::move(matcher),
                                                             std::make_shared<std::mutex>());
             const py::gil_scoped_release released;
             return Grammar(tokens.token_bytes, std::move(owner));
           }),
           "token_bytes"_a, "matcher"_a)
      .def("create_state", [](const Grammar& grammar) {
        auto grammar_state = std::make_shared<GrammarState>();
        grammar_state->matcher = grammar.create_matcher();
        return grammar_state;
      });
}

}  // namespace tiercel::python
