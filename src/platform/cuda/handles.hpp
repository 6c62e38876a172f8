// The CUDA events and graphs with which work is timed, on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <type_traits>

#include "gpu/host/runtime.hpp"

namespace regard::gpu {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

class Event {
 public:
  Event() {
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreate(&event), "cudaEventCreate");
    event_.reset(event);
  }

  void record(cudaStream_t stream) const {
    check_cuda(cudaEventRecord(event_.get(), stream), "cudaEventRecord");
  }

  /// Waits for this event.
  double seconds_since(const Event& earlier) const {
    check_cuda(cudaEventSynchronize(event_.get()), "cudaEventSynchronize");
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()),
               "cudaEventElapsedTime");
    return milliseconds / 1e3;
  }

 private:
  Owned<cudaEvent_t> event_{nullptr, cudaEventDestroy};
};

class Graph {
 public:
  /// Captures what `work` puts on `stream`.
  Graph(cudaStream_t stream, const std::function<void()>& work) {
    check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal),
               "cudaStreamBeginCapture");
    cudaGraph_t captured = nullptr;
    try {
      work();
    } catch (...) {
      if (cudaStreamEndCapture(stream, &captured) == cudaSuccess) cudaGraphDestroy(captured);
      cudaGetLastError();
      throw;
    }
    check_cuda(cudaStreamEndCapture(stream, &captured), "cudaStreamEndCapture");
    graph_.reset(captured);
    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaGraphInstantiate(&executable, captured), "cudaGraphInstantiate");
    executable_.reset(executable);
  }

  void replay(cudaStream_t stream) const {
    check_cuda(cudaGraphLaunch(executable_.get(), stream), "cudaGraphLaunch");
  }

 private:
  Owned<cudaGraph_t> graph_{nullptr, cudaGraphDestroy};
  Owned<cudaGraphExec_t> executable_{nullptr, cudaGraphExecDestroy};
};

}  // namespace regard::gpu
