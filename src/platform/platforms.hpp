// The built-in platforms, as the lookup in platform.cpp sees them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "regard/platform.hpp"

namespace regard {

/// Backend names, best first.
std::vector<std::string> cpu_order();
std::vector<std::string> gpu_order(int compute_capability, const Config& config);

std::unique_ptr<Platform> make_cpu_platform();

/// An NVIDIA GPU known only by its description: it can be selected for, but not run on.
class DescribedGpu : public Platform {
 public:
  explicit DescribedGpu(DeviceInfo info) : info_(std::move(info)) {}

  std::string name() const override;
  const DeviceInfo& info() const override { return info_; }
  std::vector<std::string> candidates(const Config& config) const override;

  Buffer allocate(std::size_t bytes) const override;
  void copy(Direction direction, void* to, const void* from, std::size_t bytes,
            Stream stream) const override;
  double time(const std::function<void(Stream)>& work) const override;
  void write_kv(const CacheWrite& write, Stream stream) const override;
  void merge(const Merge& merge, Stream stream) const override;
  void rotary(const Rotation& rotation, Stream stream) const override;

 private:
  [[noreturn]] void refuse() const;

  DeviceInfo info_;
};

/// The devices of one kind that are present, and why there are none if so.
struct DeviceFamily {
  DeviceType type{};
  int dlpack_type = 0;  // Of a plugin's arrays, if it has one.
  std::vector<std::unique_ptr<Platform>> devices{};
  std::string why_none{};
};

/// Defined only in a build with CUDA.
DeviceFamily find_gpus();

/// Throws if its name or DLPack type is taken, by a known family or by one of `also`.
void check_new_family(const DeviceFamily& family, std::span<const DeviceFamily> also);
void add_family(DeviceFamily family);

/// Whether it is built in or has been added, be a device of it present or not.
bool is_known(DeviceType type);

/// Null if no plugin has added such a family.
const DeviceFamily* added_family(DeviceType type);
const DeviceFamily* added_family_for_dlpack(int dlpack_type);

}  // namespace regard
