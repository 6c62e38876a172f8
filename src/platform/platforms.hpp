// The built-in platforms, as the lookup in platform.cpp sees them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "regard/platform.hpp"

namespace regard {

std::unique_ptr<Platform> make_cpu_platform();

/// Elements below which waking other threads costs more than it saves.
inline constexpr std::int64_t kParallelElements = 1 << 16;

void rotate_on_cpu(const Rotation& rotation);

/// An NVIDIA GPU known only by its description: it can be selected for, but not run on.
class DescribedGpu : public Platform {
 public:
  explicit DescribedGpu(DeviceInfo info) : info_(std::move(info)) {}

  std::string name() const override;
  const DeviceInfo& info() const override { return info_; }
  std::vector<std::string> candidates(const Config& config) const override;

  Buffer allocate(std::size_t bytes) const override;
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) const override;
  double time(const std::function<void(Stream)>& work) const override;
  void write_kv(const CacheWrite& write, Stream stream) const override;
  void merge(const Merge& merge, Stream stream) const override;
  void rotary(const Rotation& rotation, Stream stream) const override;

 private:
  [[noreturn]] void refuse() const;

  DeviceInfo info_;
};

/// The GPUs that are present, and why there are none if so.
struct Gpus {
  std::vector<std::unique_ptr<Platform>> platforms;
  std::string why_none;
};

/// Defined only in a build with CUDA.
Gpus find_gpus();

}  // namespace regard
