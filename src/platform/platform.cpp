// Finding a platform by name or device. Platforms are never destroyed, since plans point to them.
#include "regard/platform.hpp"

#include <charconv>
#include <map>
#include <mutex>
#include <optional>

#include "core/text.hpp"
#include "platform/platforms.hpp"

namespace regard {
namespace {

const Platform& cpu() {
  static const Platform* const host = make_cpu_platform().release();
  return *host;
}

const Gpus& gpus() {
#if REGARD_WITH_CUDA
  static const Gpus* const found = new Gpus(find_gpus());
#else
  static const Gpus* const found =
      new Gpus{{}, "this build of Regard has no GPU backends; install it again with nvcc on PATH"};
#endif
  return *found;
}

const Platform& described_gpu(int compute_capability) {
  static std::mutex mutex;
  static auto* const described = new std::map<int, DescribedGpu>;
  const DeviceInfo info{
      .device = {DeviceType::cuda, 0},
      .product = concat("any SM ", compute_capability / 10, '.', compute_capability % 10, " GPU"),
      .compute_capability = compute_capability,
      .described = true,
  };
  const std::scoped_lock lock(mutex);
  return described->try_emplace(compute_capability, info).first->second;
}

std::optional<int> number_after(std::string_view prefix, std::string_view name) {
  if (!name.starts_with(prefix)) return std::nullopt;
  int number = 0;
  const char* end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + prefix.size(), end, number);
  return error == std::errc{} && stop == end && number >= 0 ? std::optional(number) : std::nullopt;
}

}  // namespace

const Platform& platform(Device device) {
  if (device.type == DeviceType::cpu) return cpu();
  const auto& [platforms, why_none] = gpus();
  if (platforms.empty()) fail("platform ", device, " is not available: ", why_none);
  if (device.index < 0 || device.index >= std::ssize(platforms)) {
    fail("platform ", device, " is not available: there are ", platforms.size(), " GPUs");
  }
  return *platforms[device.index];
}

const Platform& platform(std::string_view name) {
  constexpr Sizes kComputeCapabilities{.least = 10, .most = 999};
  if (name == "cpu") return cpu();
  if (name == "cuda") return platform(Device{DeviceType::cuda, 0});
  if (const auto index = number_after("cuda:", name)) return platform({DeviceType::cuda, *index});
  if (const auto sm = number_after("cuda:sm", name); sm && kComputeCapabilities.contains(*sm)) {
    return described_gpu(*sm);
  }
  fail("platform is '", name,
       "'; known platforms: cpu, cuda, cuda:N, or a described GPU such as cuda:sm90");
}

std::vector<const Platform*> available_platforms() {
  std::vector<const Platform*> all{&cpu()};
  for (const auto& gpu : gpus().platforms) all.push_back(gpu.get());
  return all;
}

bool built_with_cuda() { return REGARD_WITH_CUDA != 0; }

}  // namespace regard
