// The CUDA runtime's errors, and loading and launching kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <new>
#include <optional>
#include <string_view>

#include "core/text.hpp"
#include "gpu/host/context.hpp"

namespace regard::gpu {

inline void check_cuda(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  fail<DeviceError>(call, " failed: ", cudaGetErrorString(status));
}

/// The id of the capture that a stream is in.
inline std::optional<unsigned long long> capture_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, &id), "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusNone ? std::nullopt : std::optional(id);
}

/// A compiled kernel, as the host sees it.
struct Kernel {
  const void* function;
  int threads;
  int shared_bytes = 0;
};

/// Loads a kernel in the current context, so that its first launch need not, and grants it its
/// shared memory. Throws `Declined` where the build has no code for this GPU.
inline void load_kernel(const Kernel& kernel) {
  const cudaError_t status = cudaFuncSetAttribute(
      kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes);
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail<Declined>("its kernel cannot be loaded: ", cudaGetErrorString(status));
}

/// Whether a kernel may be launched with `overlap`: code for GPUs before SM 9.0 cannot wait for
/// another grid.
inline bool can_overlap(const Kernel& kernel) {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, kernel.function), "cudaFuncGetAttributes");
  return attributes.ptxVersion >= 90;
}

/// A grid for a kernel that strides over `blocks` by `rows` units of work.
inline dim3 grid_size(std::int64_t blocks, std::int64_t rows = 1) {
  return {static_cast<unsigned>(std::clamp<std::int64_t>(blocks, 1, 1 << 30)),
          static_cast<unsigned>(std::clamp<std::int64_t>(rows, 1, 65535))};
}

struct Launch {
  dim3 grid;
  cudaStream_t stream;
  /// The kernel may start while the one before it runs, and calls `wait_for_earlier_grids`.
  bool overlap = false;
  bool paired = false;  // Blocks form clusters of two.
};

template <class Params>
void launch_kernel(const Kernel& kernel, const Params& params, const Launch& launch,
                   std::string_view what) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config{launch.grid,
                                  dim3(kernel.threads),
                                  static_cast<std::size_t>(kernel.shared_bytes),
                                  launch.stream,
                                  &attributes.at(launch.overlap ? 0 : 1),
                                  (launch.overlap ? 1U : 0) + (launch.paired ? 1 : 0)};
  std::array<void*, 1> arguments{const_cast<Params*>(&params)};  // The runtime only copies it.
  check_cuda(cudaLaunchKernelExC(&config, kernel.function, arguments.data()), what);
}

}  // namespace regard::gpu
