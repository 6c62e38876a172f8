// Any text is refused with `InvalidArgument`, or is a profile that survives being written again.
#include <cstdint>
#include <cstdlib>

#include "regard/errors.hpp"
#include "select/profile_text.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace regard::selecting;
  regard::Profile profile;
  try {
    profile = parse_profile({reinterpret_cast<const char*>(data), size});
  } catch (const regard::InvalidArgument&) {
    return 0;
  }
  if (parse_profile(format_profile(profile)).layers != profile.layers) std::abort();
  return 0;
}
