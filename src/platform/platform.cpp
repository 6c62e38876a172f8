// Finding a platform by name or device. Platforms are never destroyed, since plans point to them.
#include "regard/platform.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <mutex>
#include <optional>

#include "core/text.hpp"
#include "platform/platforms.hpp"
#include "regard/selection.hpp"

namespace regard {
namespace {

const Platform& cpu() {
  static const Platform* const host = make_cpu_platform().release();
  return *host;
}

const DeviceFamily& gpus() {
#if REGARD_WITH_CUDA
  static const DeviceFamily* const found = new DeviceFamily(find_gpus());
#else
  static const DeviceFamily* const found = new DeviceFamily{
      .type = DeviceType::cuda,
      .why_none = "this build of Regard has no GPU backends; install it again with nvcc on PATH"};
#endif
  return *found;
}

struct Added {
  std::mutex mutex;
  std::vector<const DeviceFamily*> families;
};

Added& added() {
  static auto* const state = new Added;
  return *state;
}

std::vector<const DeviceFamily*> added_so_far() {
  const std::scoped_lock lock(added().mutex);
  return added().families;
}

/// With those of `REGARD_PLUGINS`, which the registry loads as it is made.
std::vector<const DeviceFamily*> all_added() {
  Registry::global();
  return added_so_far();
}

const Platform& member(const DeviceFamily& family, int index) {
  const Device device{family.type, index};
  if (family.devices.empty()) fail("platform ", device, " is not available: ", family.why_none);
  if (index < 0 || index >= std::ssize(family.devices)) {
    fail("platform ", device, " is not available: the last is ", family.devices.back()->name());
  }
  return *family.devices[index];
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
  if (device.type == DeviceType::cuda) return member(gpus(), device.index);
  const DeviceFamily* family = added_family(device.type);
  if (family == nullptr) fail("device ", device, " belongs to no platform");
  return member(*family, device.index);
}

const Platform& platform(std::string_view name) {
  constexpr Sizes kComputeCapabilities{.least = 10, .most = 999};
  if (name == "cpu") return cpu();
  if (name == "cuda") return platform(Device{DeviceType::cuda, 0});
  if (const auto index = number_after("cuda:", name)) return platform({DeviceType::cuda, *index});
  if (const auto sm = number_after("cuda:sm", name); sm && kComputeCapabilities.contains(*sm)) {
    return described_gpu(*sm);
  }
  std::string others;
  for (const DeviceFamily* family : all_added()) {
    const std::string_view kind = name_of(family->type);
    const auto index = name == kind ? 0 : number_after(concat(kind, ':'), name);
    if (index) return member(*family, *index);
    others += concat(kind, ", ");
  }
  fail("platform is '", name, "'; known platforms: cpu, cuda, cuda:N, ", others,
       "or a described GPU such as cuda:sm90");
}

std::vector<const Platform*> available_platforms() {
  std::vector<const Platform*> all{&cpu()};
  for (const auto& gpu : gpus().devices) all.push_back(gpu.get());
  for (const DeviceFamily* family : all_added()) {
    for (const auto& device : family->devices) all.push_back(device.get());
  }
  return all;
}

void check_new_family(const DeviceFamily& family, std::span<const DeviceFamily> also) {
  constexpr std::array kBuiltInDlpackTypes{1, 2, 3, 13};  // CPU; CUDA, its host and managed memory.
  const std::string_view name = name_of(family.type);
  if (is_known(family.type) || std::ranges::count(also, family.type, &DeviceFamily::type) != 0) {
    fail("there is already a platform named '", name, "'");
  }
  const int code = family.dlpack_type;
  if (code != 0 && (std::ranges::count(kBuiltInDlpackTypes, code) != 0 ||
                    added_family_for_dlpack(code) != nullptr ||
                    std::ranges::count(also, code, &DeviceFamily::dlpack_type) != 0)) {
    fail("platform '", name, "' has the DLPack device type ", code, ", which is another's");
  }
}

void add_family(DeviceFamily family) {
  const std::scoped_lock lock(added().mutex);
  added().families.push_back(new DeviceFamily(std::move(family)));
}

bool is_known(DeviceType type) {
  return type == DeviceType::cpu || type == DeviceType::cuda || added_family(type) != nullptr;
}

const DeviceFamily* added_family(DeviceType type) {
  for (const DeviceFamily* family : added_so_far()) {
    if (family->type == type) return family;
  }
  return nullptr;
}

const DeviceFamily* added_family_for_dlpack(int dlpack_type) {
  for (const DeviceFamily* family : added_so_far()) {
    if (family->dlpack_type == dlpack_type && dlpack_type != 0) return family;
  }
  return nullptr;
}

void Platform::append(const Batch& /*batch*/, const Tensors& /*tensors*/,
                      const NewTokens& /*tokens*/, Stream /*stream*/) const {
  fail("the arrays are on ", name(), ", which has attention but cannot store a step's new tokens");
}

Sampler Platform::sampler(const LayerCall& call) const {
  constexpr double kSampleSeconds = 5e-3;  // A sample holds this much work, to hide its start.
  constexpr double kMostRuns = 500;
  const int runs =
      static_cast<int>(std::clamp(kSampleSeconds / call.rough_seconds, 1.0, kMostRuns));
  return [this, call, runs] {
    const double total = time([&](Stream stream) {
      for (int layer = 0; layer < runs; ++layer) call.run(layer, stream);
    });
    return total / runs;
  };
}

bool built_with_cuda() { return REGARD_WITH_CUDA != 0; }

}  // namespace regard
