#include <array>
#include <chrono>
#include <cstring>
#include <fstream>
#include <new>
#include <thread>

#include "platform/cpu/operations.hpp"
#include "platform/platforms.hpp"

namespace regard {
namespace {

constexpr std::align_val_t kCacheLine{64};

std::string processor_name() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  // Reading into a string would take a lack of memory for the end of the file.
  for (std::array<char, 4096> buffer{}; cpuinfo.getline(buffer.data(), buffer.size());) {
    const std::string line = buffer.data();
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

class CpuPlatform final : public Platform {
 public:
  std::string name() const override { return "cpu"; }
  const DeviceInfo& info() const override { return info_; }

  std::vector<std::string> candidates(const Config& /*config*/) const override {
    return cpu_order();
  }

  Buffer allocate(std::size_t bytes) const override {
    return {::operator new(bytes, kCacheLine),
            [](void* memory) { ::operator delete(memory, kCacheLine); }};
  }

  void copy(Direction /*direction*/, void* to, const void* from, std::size_t bytes,
            Stream /*stream*/) const override {
    if (bytes != 0) std::memcpy(to, from, bytes);
  }

  double time(const std::function<void(Stream)>& work) const override {
    const auto start = std::chrono::steady_clock::now();
    work(nullptr);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  void write_kv(const CacheWrite& write, Stream /*stream*/) const override {
    write_kv_on_cpu(write);
  }

  void merge(const Merge& merge, Stream /*stream*/) const override { merge_on_cpu(merge); }

  void rotary(const Rotation& rotation, Stream /*stream*/) const override {
    rotate_on_cpu(rotation);
  }

  void append(const Batch& batch, const Tensors& tensors, const NewTokens& tokens,
              Stream /*stream*/) const override {
    append_on_cpu(batch, tensors, tokens);
  }

 private:
  DeviceInfo info_{.product = processor_name(),
                   .cores = static_cast<int>(std::thread::hardware_concurrency())};
};

}  // namespace

std::unique_ptr<Platform> make_cpu_platform() { return std::make_unique<CpuPlatform>(); }

}  // namespace regard
