// The NVIDIA GPUs that are present.
#include <memory>
#include <string>

#include "gpu/host/runtime.hpp"
#include "platform/cuda/handles.hpp"
#include "platform/cuda/operations.hpp"
#include "platform/cuda/sampler.hpp"
#include "platform/platforms.hpp"

namespace regard {
namespace {

using gpu::check_cuda;
using gpu::CurrentDevice;

class Gpu final : public DescribedGpu {
 public:
  using DescribedGpu::DescribedGpu;

  Buffer allocate(std::size_t bytes) const override {
    const CurrentDevice current(index());
    const gpu::OutsideCapture outside;  // A plan's first `prepare` may be captured.
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, bytes), "cudaMalloc");
    return {memory, gpu::free_memory};
  }

  void copy(Direction /*direction*/, void* to, const void* from, std::size_t bytes,
            Stream stream) const override {
    const CurrentDevice current(index());
    check_cuda(
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
        "cudaMemcpyAsync");
    check_cuda(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "cudaStreamSynchronize");
  }

  double time(const std::function<void(Stream)>& work) const override {
    const CurrentDevice current(index());
    const gpu::Event start;
    const gpu::Event end;
    start.record(cudaStreamPerThread);
    work(cudaStreamPerThread);
    end.record(cudaStreamPerThread);
    return end.seconds_since(start);
  }

  void write_kv(const CacheWrite& write, Stream stream) const override {
    const CurrentDevice current(index());
    gpu::launch_write_kv(write, static_cast<cudaStream_t>(stream));
  }

  void merge(const Merge& merge, Stream stream) const override {
    const CurrentDevice current(index());
    gpu::launch_merge(merge, static_cast<cudaStream_t>(stream));
  }

  void rotary(const Rotation& rotation, Stream stream) const override {
    const CurrentDevice current(index());
    gpu::launch_rotary(rotation, static_cast<cudaStream_t>(stream));
  }

  void append(const Batch& batch, const Tensors& tensors, const NewTokens& tokens,
              Stream stream) const override {
    const CurrentDevice current(index());
    gpu::launch_append(batch, tensors, tokens, static_cast<cudaStream_t>(stream));
  }

  Sampler sampler(const LayerCall& call) const override { return gpu::make_sampler(*this, call); }

 private:
  int index() const { return info().device.index; }
};

/// The runtime has one status for a driver that is too old and for none.
std::string why_no_gpu(cudaError_t status) {
  if (status != cudaErrorInsufficientDriver)
    return concat("CUDA found no usable GPU (", cudaGetErrorString(status), ')');
  int supported = 0;
  if (cudaDriverGetVersion(&supported) != cudaSuccess || supported == 0)
    return "no NVIDIA driver was found";
  constexpr int kMajor = 1000;
  return concat("the NVIDIA driver is too old: it supports CUDA ", supported / kMajor, '.',
                supported % kMajor / 10, ", and this build of Regard needs one for CUDA ",
                CUDART_VERSION / kMajor, "; update the driver, or build with an older toolkit");
}

}  // namespace

DeviceFamily find_gpus() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return {.type = DeviceType::cuda, .why_none = why_no_gpu(status)};
  }
  DeviceFamily gpus{.type = DeviceType::cuda, .why_none = "CUDA found no GPU"};
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
    gpus.devices.push_back(std::make_unique<Gpu>(DeviceInfo{
        .device = {DeviceType::cuda, index},
        .product = properties.name,
        .compute_capability = 10 * properties.major + properties.minor,
        .cores = properties.multiProcessorCount,
    }));
  }
  return gpus;
}

}  // namespace regard
