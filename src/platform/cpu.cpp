#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstring>
#include <fstream>
#include <limits>
#include <new>
#include <span>
#include <thread>

#include "core/parallel.hpp"
#include "core/scalar.hpp"
#include "platform/platforms.hpp"

namespace regard {
namespace {

constexpr std::align_val_t kCacheLine{64};
constexpr double kInfinity = std::numeric_limits<double>::infinity();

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

void write_cache(const TensorView& rows, const TensorView& cache, const TensorView& slots,
                 const KvScale& scale) {
  const std::int64_t size = rows.shape[2];
  const bool verbatim = rows.dtype == cache.dtype && scale.is_identity() && rows.strides[2] == 1 &&
                        cache.strides[3] == 1;
#pragma omp parallel for if (rows.elements() > kParallelElements)
  for (std::int64_t token = 0; token < rows.shape[0]; ++token) {
    const std::int64_t slot = index_at(slots, token);
    if (slot < 0 || size == 0) continue;
    const std::int64_t block = slot / cache.shape[1];
    const std::int64_t offset = slot % cache.shape[1];
    for (std::int64_t head = 0; head < rows.shape[1]; ++head) {
      if (verbatim) {
        std::memcpy(cache.at(block, offset, head), rows.at(token, head),
                    size * size_of(rows.dtype));
        continue;
      }
      const double divisor = scale_at(scale, head);
      for (std::int64_t c = 0; c < size; ++c) {
        const double stored = real_at(rows, token, head, c) / divisor;
        store_real(cache.at(block, offset, head, c), cache.dtype, stored);
      }
    }
  }
}

/// `weights` has room for one number a part.
void merge_row(const Merge& merge, std::int64_t i, std::int64_t j, std::int64_t k,
               std::span<double> weights) {
  const auto& [parts, result] = merge;
  double largest = std::numeric_limits<double>::lowest();
  for (const Partial& part : parts) largest = std::max(largest, real_at(part.lse, i, j, k));
  double sum = 0;
  for (std::size_t n = 0; n < parts.size(); ++n) {
    sum += weights[n] = std::exp(real_at(parts[n].lse, i, j, k) - largest);
  }
  store_real(result.lse.at(i, j, k), DType::float32,
             sum == 0 ? -kInfinity : largest + std::log(sum));
  for (std::int64_t c = 0; c < result.out.shape[3]; ++c) {
    double mixed = 0;
    for (std::size_t n = 0; n < parts.size(); ++n) {
      if (weights[n] != 0) mixed += weights[n] / sum * real_at(parts[n].out, i, j, k, c);
    }
    store_real(result.out.at(i, j, k, c), result.out.dtype, mixed);
  }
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
    write_cache(write.k, write.k_cache, write.slots, write.k_scale);
    write_cache(write.v, write.v_cache, write.slots, write.v_scale);
  }

  void merge(const Merge& merge, Stream /*stream*/) const override {
    const TensorView::Extents& shape = merge.result.out.shape;
    PerThread<double> scratch(merge.parts.size());
#pragma omp parallel if (merge.result.out.elements() > kParallelElements)
    {
      const std::span<double> weights = scratch.own();
#pragma omp for collapse(3)
      for (std::int64_t i = 0; i < shape[0]; ++i) {
        for (std::int64_t j = 0; j < shape[1]; ++j) {
          for (std::int64_t k = 0; k < shape[2]; ++k) merge_row(merge, i, j, k, weights);
        }
      }
    }
  }

  void rotary(const Rotation& rotation, Stream /*stream*/) const override {
    rotate_on_cpu(rotation);
  }

 private:
  DeviceInfo info_{.product = processor_name(),
                   .cores = static_cast<int>(std::thread::hardware_concurrency())};
};

}  // namespace

std::unique_ptr<Platform> make_cpu_platform() { return std::make_unique<CpuPlatform>(); }

}  // namespace regard
