// Selects one of the compiled instruction sets at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/cpu/kernels.h"

namespace tiercel::cpu {

// Returns the kernel tables that this process can run, with the default first.
std::vector<const Kernels*> get_supported_kernels();

// Returns a message for each instruction set that the processor has, but this process cannot use.
std::vector<std::string> get_isa_warnings();

// Returns the table named `isa`, or the default if `isa` is empty. It runs no code of any other
// extension. Throws std::invalid_argument if this process cannot run `isa`.
const Kernels& select_kernels(std::string_view isa);

}  // namespace tiercel::cpu
