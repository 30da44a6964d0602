#include "backends/cpu/dispatch.h"

#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "backends/cpu/extensions/extension.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace tiercel::cpu {

extern const Kernels kernels_avx512_vnni, kernels_avx2_vnni, kernels_avx2, kernels_neon,
    kernels_portable;
Kernels make_kernels_amx(), make_kernels_avx512_bf16(), make_kernels_neon_i8mm();

namespace {

#if defined(__x86_64__)

bool has_amx() {
  constexpr unsigned kBf16TileAndInt8Bits = 1 << 22 | 1 << 24 | 1 << 25;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kBf16TileAndInt8Bits) == kBf16TileAndInt8Bits;
}

// Linux sends SIGILL to a process that uses AMX without permission. The permission covers every
// thread. Headers before Linux 5.16 lack these constants.
Kernels enable_amx() {
  constexpr long kRequestPermission = 0x1023, kTileDataFeature = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileDataFeature) != 0) {
    throw std::system_error(errno, std::generic_category(),
                            "it needs Linux 5.16 or newer and no undersized sigaltstack, and "
                            "arch_prctl(ARCH_REQ_XCOMP_PERM) failed");
  }
  return make_kernels_amx();
}

#endif

// An instruction set that the processor has: either a complete table, or an extension of one.
struct Candidate {
  Candidate(const Kernels& kernels) : isa(kernels.isa), table(&kernels) {}
  Candidate(Extension& lazy_table) : isa(lazy_table.isa), extension(&lazy_table) {}

  // Returns null if this process cannot use it.
  const Kernels* load_kernels() const { return extension ? extension->load_kernels() : table; }

  std::string_view isa;
  const Kernels* table = nullptr;
  Extension* extension = nullptr;
};

// Returns the candidates in order of preference.
std::vector<Candidate> detect_candidates() {
  std::vector<Candidate> candidates;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    static Extension amx("amx", enable_amx, kernels_avx512_vnni);
    if (has_amx()) candidates.push_back(amx);
    candidates.push_back(kernels_avx512_vnni);
    // This one is never the default, because it rounds a bf16 layer's input to 8 bits.
    static Extension bf16("avx512_bf16", make_kernels_avx512_bf16, kernels_avx512_vnni, 8);
    if (__builtin_cpu_supports("avx512bf16")) candidates.push_back(bf16);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#if defined(TIERCEL_HAS_AVX2_VNNI)
    if (__builtin_cpu_supports("avxvnni")) candidates.push_back(kernels_avx2_vnni);
#endif
    candidates.push_back(kernels_avx2);
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    static Extension i8mm("neon_i8mm", make_kernels_neon_i8mm, kernels_neon);
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) candidates.push_back(i8mm);
    candidates.push_back(kernels_neon);
  }
#endif
  candidates.push_back(kernels_portable);
  return candidates;
}

}  // namespace

std::vector<const Kernels*> get_supported_kernels() {
  std::vector<const Kernels*> tables;
  for (const Candidate& candidate : detect_candidates()) {
    if (const Kernels* kernels = candidate.load_kernels()) tables.push_back(kernels);
  }
  return tables;
}

std::vector<std::string> get_isa_warnings() {
  std::vector<std::string> warnings;
  for (const Candidate& candidate : detect_candidates()) {
    if (!candidate.load_kernels()) warnings.push_back(candidate.extension->get_error());
  }
  return warnings;
}

const Kernels& select_kernels(std::string_view isa) {
  for (const Candidate& candidate : detect_candidates()) {
    if (!isa.empty() && isa != candidate.isa) continue;
    if (const Kernels* kernels = candidate.load_kernels()) return *kernels;
    if (!isa.empty()) throw std::invalid_argument(candidate.extension->get_error());
  }
  std::string names;
  for (const Kernels* kernels : get_supported_kernels())
    names += (names.empty() ? "" : ", ") + std::string(kernels->isa);
  throw std::invalid_argument("isa must be one that this processor supports (" + names +
                              "), got '" + std::string(isa) + "'");
}

}  // namespace tiercel::cpu
