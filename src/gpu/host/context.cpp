#include "gpu/host/context.hpp"

#include <cudaTypedefs.h>

#include <exception>

#include "gpu/host/runtime.hpp"

namespace regard::gpu {
namespace {

void check_driver(CUresult status) {
  if (status != CUDA_SUCCESS) fail<DeviceError>("reading the CUDA context gave error ", status);
}

/// Null if the thread has none.
CUcontext current_handle() {
  CUcontext handle = nullptr;
  check_driver(REGARD_DRIVER(cuCtxGetCurrent, 4000)(&handle));
  return handle;
}

void make_current(void* context) { REGARD_DRIVER(cuCtxSetCurrent, 4000)(CUcontext(context)); }

/// Sets this thread's capture mode, and returns the one that it had.
int exchange_capture_mode(int wanted) {
  auto mode = static_cast<cudaStreamCaptureMode>(wanted);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

}  // namespace

void* driver_address(const char* name) {
  constexpr unsigned kCuda12 = 12000;
  void* address = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &address, kCuda12, cudaEnableDefault, nullptr),
             "cudaGetDriverEntryPointByVersion");
  if (address == nullptr) fail<DeviceError>("the CUDA driver has no ", name);
  return address;
}

Context Context::current() {
  CUdevice device = 0;
  unsigned long long id = 0;
  check_driver(REGARD_DRIVER(cuCtxGetDevice, 2000)(&device));
  check_driver(REGARD_DRIVER(cuCtxGetId, 12000)(current_handle(), &id));
  return {device, id};
}

bool in_primary_context() {
  const int device = Context::current().device;
  const OutsideCapture outside;
  unsigned flags = 0;
  int active = 0;
  check_driver(REGARD_DRIVER(cuDevicePrimaryCtxGetState, 7000)(device, &flags, &active));
  if (active == 0) return false;  // Asking for its address would make it.
  CUcontext primary = nullptr;
  check_driver(REGARD_DRIVER(cuDevicePrimaryCtxRetain, 7000)(&primary, device));
  check_driver(REGARD_DRIVER(cuDevicePrimaryCtxRelease, 11000)(device));
  return primary == current_handle();
}

CurrentDevice::CurrentDevice(int index) : callers_(current_handle()) {
  // The question fails for a context that was destroyed or reset while it was current.
  CUdevice device = 0;
  if (callers_ != nullptr && REGARD_DRIVER(cuCtxGetDevice, 2000)(&device) == CUDA_SUCCESS &&
      device == index) {
    return;
  }
  check_cuda(cudaSetDevice(index), "cudaSetDevice");
  replaced_ = true;
}

CurrentDevice::CurrentDevice(const Context& planned) : CurrentDevice(planned.device) {
  if (Context::current() != planned) {
    fail("the plan was made in another CUDA context of cuda:", planned.device,
         " than this thread's; make that context current, or plan again");
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): every driver has the function.
CurrentDevice::~CurrentDevice() {
  if (replaced_) make_current(callers_);
}

OutsideCapture::OutsideCapture() : mode_(exchange_capture_mode(cudaStreamCaptureModeRelaxed)) {}

OutsideCapture::~OutsideCapture() { exchange_capture_mode(mode_); }

void free_memory(void* allocation) noexcept try {
  CUcontext owner = nullptr;
  const CUresult found = REGARD_DRIVER(cuPointerGetAttribute, 4000)(
      static_cast<void*>(&owner), CU_POINTER_ATTRIBUTE_CONTEXT,
      reinterpret_cast<CUdeviceptr>(allocation));
  if (found != CUDA_SUCCESS) return;  // It went with its context.
  CUcontext callers = current_handle();
  make_current(owner);
  {
    const OutsideCapture outside;
    if (cudaFree(allocation) != cudaSuccess) cudaGetLastError();
  }
  make_current(callers);
} catch (const std::exception&) {
  return;  // The driver has shut down, and its memory with it.
}

}  // namespace regard::gpu
