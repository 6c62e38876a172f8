#include "select/names.hpp"

#include <algorithm>
#include <array>

#include "core/text.hpp"

namespace regard::selecting {
namespace {

struct Alias {
  std::string_view name;
  std::string_view backend;
  bool vision_only = false;
};

/// vLLM's other names, FLASH_ATTN, FLEX_ATTENTION and TORCH_SDPA, differ from ours in case alone.
constexpr auto kAliases = std::to_array<Alias>({
    {"TRITON_ATTN", "cuda"},
    {"CPU_ATTN", "cpu"},
    {"FLASHINFER", "cudnn", true},
});

constexpr std::array<std::string_view, 5> kOptionalLibraries{"cudnn", "flash_attn", "flashinfer",
                                                             "flex_attention", "torch_sdpa"};

char lower(char letter) { return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter; }

const Alias* alias_for(std::string_view name, bool vision) {
  const auto* found = std::ranges::find_if(kAliases, [&](const Alias& alias) {
    return same_name(alias.name, name) && (vision || !alias.vision_only);
  });
  return found == kAliases.end() ? nullptr : found;
}

[[noreturn]] void refuse_unknown(Backends known, std::string_view name, std::string_view argument) {
  fail(argument, " is '", name,
       "'; known backends: ", join(known, [](const Backend* backend) { return backend->name(); }));
}

}  // namespace

bool same_name(std::string_view a, std::string_view b) {
  return std::ranges::equal(a, b, {}, lower, lower);
}

const Backend* named(Backends backends, std::string_view name) {
  const auto found = std::ranges::find_if(
      backends, [&](const Backend* backend) { return same_name(backend->name(), name); });
  return found == backends.end() ? nullptr : *found;
}

void check_new_name(Backends known, std::string_view name) {
  require_identifier("a backend", name);
  if (named(known, name) != nullptr) fail("backend '", name, "' is already registered");
  if (const Alias* alias = alias_for(name, false)) {
    fail("a backend cannot be named '", name, "', which is vLLM's name for ", alias->backend);
  }
}

Meaning interpret(Backends known, std::string_view name, bool vision, std::string_view argument) {
  const Alias* alias = alias_for(name, vision);
  const Backend* backend = named(known, alias == nullptr ? name : alias->backend);
  if (backend == nullptr) refuse_unknown(known, name, argument);
  if (alias == nullptr) return {backend};
  return {backend, concat("vLLM's ", alias->name, alias->vision_only ? " for vision" : "",
                          " means ", alias->backend, " here")};
}

void check_library_name(Backends known, std::string_view name, std::string_view argument) {
  const auto is_it = [&](std::string_view library) { return same_name(library, name); };
  if (named(known, name) == nullptr && std::ranges::none_of(kOptionalLibraries, is_it)) {
    refuse_unknown(known, name, argument);
  }
}

}  // namespace regard::selecting
