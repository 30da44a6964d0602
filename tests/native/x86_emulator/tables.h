// The kernel tables that are compiled over this directory's immintrin.h, on x86-64 only.
#pragma once

#include "backends/cpu/dispatch.h"

namespace tiercel::cpu {

#if defined(__x86_64__)
extern const Kernels kernels_emulated_avx512_vnni, kernels_emulated_avx2_vnni;
Kernels make_kernels_emulated_amx(), make_kernels_emulated_avx512_bf16();

inline bool can_run_emulated_kernels() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

inline std::vector<Kernels> get_supported_and_emulated_kernels() {
  std::vector<Kernels> tables;
  for (const Kernels* kernels : get_supported_kernels()) tables.push_back(*kernels);
#if defined(__x86_64__)
  if (can_run_emulated_kernels()) {
    tables.insert(tables.end(), {kernels_emulated_avx512_vnni, kernels_emulated_avx2_vnni,
                                 make_kernels_emulated_amx(), make_kernels_emulated_avx512_bf16()});
  }
#endif
  return tables;
}

}  // namespace tiercel::cpu
