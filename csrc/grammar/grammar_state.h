// One request's grammar, as the step thread and the BitmaskThreadPool share it.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "grammar/grammar_matcher.h"

namespace tiercel {

// While `is_ready` is false, a pool thread owns the other members.
struct GrammarState {
  std::unique_ptr<GrammarMatcher> matcher;
  std::string error;  // why the matcher failed, or empty
  std::atomic<bool> is_ready = true;
};

}  // namespace tiercel
