// later_host EXAMPLE_PLUGIN GREEDY_PLUGIN. Its `Config` has a feature that they have not heard of.
#include <algorithm>
#include <array>
#include <iostream>
#include <span>

#include "core/text.hpp"
#include "plugin/loader.hpp"
#include "regard/backend.hpp"

namespace regard {

Registry& Registry::global() {
  static Registry registry;
  return registry;
}

namespace {

void require(bool holds, std::string_view what) {
  if (!holds) fail("it is not so that ", what);
}

/// All scores are equal and key j has the value j, so causal row i is i / 2.
void check_result(const Platform& device) {
  constexpr int kTokens = 3;
  constexpr int kSize = 4;
  using Rows = std::array<std::array<float, kSize>, kTokens>;
  std::array<Rows, 3> host{};  // q and k, v, and out.
  for (int key = 0; key < kTokens; ++key) host[1][key].fill(static_cast<float>(key));
  const Buffer memory = device.allocate(sizeof(host));
  device.copy(Direction::to_device, memory.get(), host.data(), sizeof(host), nullptr);
  const auto part = [&](int index) {
    return TensorView::contiguous(static_cast<Rows*>(memory.get()) + index, DType::float32,
                                  {kTokens, 1, kSize}, device.info().device);
  };
  const Tensors tensors{.q = part(0), .k = part(0), .v = part(1), .out = part(2)};
  Registry::global().plan(make_request(tensors, {.causal = true}), device)->run(tensors);
  device.copy(Direction::to_host, host.data(), memory.get(), sizeof(host), nullptr);
  for (int row = 0; row < kTokens; ++row) {
    require(host[2][row].back() == static_cast<float>(row) / 2, "the plugin's result is right");
  }
}

void check_refusal(const Platform& device, std::size_t backends) {
  try {
    Registry::global().select({.head_size = 64, .has_future = true}, device);
  } catch (const Unsupported& refusal) {
    require(refusal.selection().rejected.size() == backends, "each backend is reported");
    for (const auto& [backend, reasons] : refusal.selection().rejected) {
      require(reasons.back().code == "future" &&
                  reasons.back().message.starts_with("the future is not supported"),
              concat(backend, " is refused the new feature, with a reason"));
    }
    return;
  }
  require(false, "the new feature is refused");
}

}  // namespace
}  // namespace regard

int main(int count, char** arguments) try {
  using namespace regard;
  for (const char* path : std::span(arguments, count).subspan(1)) {
    plugins::load(path, Registry::global());
  }
  for (const char* name : {"cpu", "example"}) {
    check_result(platform(name));
    check_refusal(platform(name), 2);
  }
  const Config known{.head_size = 64, .has_sink = true};
  require(Registry::global().select(known, platform("cpu"))->backend == "greedy",
          "a plugin keeps the features that it knew");
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
