// A plugin that declares every feature there is, by setting all bits.
#include <regard/plugin.h>

#include <array>
#include <cstdint>

const RegardPlugin* regard_plugin() {
  static constexpr RegardBackend kBackend{
      .size = sizeof(RegardBackend),
      .name = "greedy",
      .features = ~std::uint64_t{0},
      .run = [](void*, const RegardRun*, RegardMessage*) -> RegardStatus { return REGARD_FAILED; },
  };
  static constexpr std::array<const RegardBackend*, 2> kBackends{&kBackend, nullptr};
  static constexpr RegardPlugin kPlugin{REGARD_PLUGIN_HEADER, .name = "greedy",
                                        .backends = kBackends.data()};
  return &kPlugin;
}
