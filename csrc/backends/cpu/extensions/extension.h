// An instruction set that replaces a few kernels of another, and is checked against it before use.
//
// Each of the other sources in this directory implements one. Like kernels.cpp, it is compiled with
// its own flags and must not call an inline function with external linkage. The build defines the
// TIERCEL_* macros that name its base table and its function that returns the new table.
#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "backends/cpu/kernels.h"

namespace tiercel::cpu {

class Extension {
 public:
  // `make_kernels` may throw std::runtime_error. The self-check's bf16 inputs are integers of
  // `bf16_input_bits` bits, which the extension must not round.
  Extension(const char* name, Kernels (*make_kernels)(), const Kernels& base,
            int bf16_input_bits = 12)
      : isa(name), make_kernels_(make_kernels), base_(base), bf16_input_bits_(bf16_input_bits) {}

  const char* const isa;

  // Returns the table, or null if it cannot be made or gives other bits than the base on random
  // inputs. Only the first call does any work. Thread-safe.
  const Kernels* load_kernels();

  // Returns the reason that load_kernels() returned null.
  const std::string& get_error() const { return error_; }

 private:
  Kernels (*const make_kernels_)();
  const Kernels& base_;
  const int bf16_input_bits_;
  std::once_flag load_flag_;
  std::optional<Kernels> kernels_;
  std::string error_;
};

}  // namespace tiercel::cpu
