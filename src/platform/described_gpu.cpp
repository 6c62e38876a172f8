#include "core/text.hpp"
#include "platform/platforms.hpp"

namespace regard {

std::string DescribedGpu::name() const {
  return info_.described ? concat("cuda:sm", info_.compute_capability)
                         : "cuda:" + std::to_string(info_.device.index);
}

std::vector<std::string> DescribedGpu::candidates(const Config& config) const {
  return gpu_order(info_.compute_capability, config);
}

void DescribedGpu::refuse() const {
  fail<DeviceError>("platform ", name(), " is only a description; nothing can run on it");
}

Buffer DescribedGpu::allocate(std::size_t /*bytes*/) const { refuse(); }

void DescribedGpu::copy(Direction /*direction*/, void* /*to*/, const void* /*from*/,
                        std::size_t /*bytes*/, Stream /*stream*/) const {
  refuse();
}

double DescribedGpu::time(const std::function<void(Stream)>& /*work*/) const { refuse(); }

void DescribedGpu::write_kv(const CacheWrite& /*write*/, Stream /*stream*/) const { refuse(); }

void DescribedGpu::merge(const Merge& /*merge*/, Stream /*stream*/) const { refuse(); }

void DescribedGpu::rotary(const Rotation& /*rotation*/, Stream /*stream*/) const { refuse(); }

}  // namespace regard
