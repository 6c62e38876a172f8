#include "backends/cpu/isa.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include "core/text.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace regard::cpu {
namespace {

#ifdef __x86_64__
/// EAX, EBX, ECX and EDX. Older compilers' `__builtin_cpu_supports` knows neither F16C nor AMX.
std::array<unsigned, 4> cpuid(unsigned leaf) {
  std::array<unsigned, 4> words{};
  auto& [eax, ebx, ecx, edx] = words;
  __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx);
  return words;
}

bool has_f16c() { return (cpuid(1)[2] & bit_F16C) != 0; }

bool has_amx() {
  constexpr unsigned kTilesAndBfloat16 = 1U << 24 | 1U << 22;
  return (cpuid(7)[3] & kTilesAndBfloat16) == kTilesAndBfloat16;
}

/// Linux lets a process use the tiles only once it has asked, which enlarges its signal frames.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

/// Best first.
std::vector<Isa> compiled_isas() {
  std::vector<Isa> isas;
#ifdef __x86_64__
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
  isas = {{"amx_bf16", &amx_bf16::kKernels, has_bf16 && has_amx() && may_use_amx()},
          {"avx512_bf16", &avx512_bf16::kKernels, has_bf16},
          {"avx512", &avx512::kKernels, has_avx512},
          {"avx2", &avx2::kKernels, has_avx2}};
#endif
  isas.push_back({"portable", &portable::kKernels, true});
  return isas;
}

}  // namespace

const Isa& choose_isa() {
  static const std::vector<Isa> isas = compiled_isas();
  const char* forced = std::getenv("REGARD_CPU_ISA");  // NOLINT(concurrency-mt-unsafe)
  if (forced == nullptr || *forced == '\0') return *std::ranges::find_if(isas, &Isa::supported);

  const auto named = std::ranges::find(isas, std::string_view(forced), &Isa::name);
  if (named != isas.end() && named->supported) return *named;
  std::vector<std::string_view> offered;
  for (const Isa& isa : isas) {
    if (isa.supported) offered.push_back(isa.name);
  }
  fail("REGARD_CPU_ISA is '", forced, "', which ",
       named == isas.end() ? "is unknown" : "this machine lacks", "; it can be ", join(offered));
}

}  // namespace regard::cpu
