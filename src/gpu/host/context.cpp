#include "gpu/host/context.hpp"

#include <cudaTypedefs.h>

#include <exception>

#include "gpu/host/runtime.hpp"

namespace regard::gpu {
namespace {

struct Driver {
  PFN_cuCtxGetCurrent_v4000 get_current;
  PFN_cuCtxSetCurrent_v4000 set_current;
  PFN_cuCtxGetDevice_v2000 get_device;
  PFN_cuCtxGetId_v12000 get_id;
  PFN_cuDevicePrimaryCtxGetState_v7000 primary_state;
  PFN_cuDevicePrimaryCtxRetain_v7000 retain_primary;
  PFN_cuDevicePrimaryCtxRelease_v11000 release_primary;
  PFN_cuPointerGetAttribute_v4000 pointer_attribute;
};

const Driver& driver() {
  static const Driver functions{
      driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent"),
      driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent"),
      driver_function<PFN_cuCtxGetDevice_v2000>("cuCtxGetDevice"),
      driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId"),
      driver_function<PFN_cuDevicePrimaryCtxGetState_v7000>("cuDevicePrimaryCtxGetState"),
      driver_function<PFN_cuDevicePrimaryCtxRetain_v7000>("cuDevicePrimaryCtxRetain"),
      driver_function<PFN_cuDevicePrimaryCtxRelease_v11000>("cuDevicePrimaryCtxRelease"),
      driver_function<PFN_cuPointerGetAttribute_v4000>("cuPointerGetAttribute"),
  };
  return functions;
}

void check_driver(CUresult status, std::string_view call) {
  if (status != CUDA_SUCCESS) fail<DeviceError>(call, " failed with error ", status);
}

/// Null if the thread has none.
CUcontext current_handle() {
  CUcontext handle = nullptr;
  check_driver(driver().get_current(&handle), "cuCtxGetCurrent");
  return handle;
}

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
  check_driver(driver().get_device(&device), "cuCtxGetDevice");
  check_driver(driver().get_id(current_handle(), &id), "cuCtxGetId");
  return {device, id};
}

bool in_primary_context() {
  const int device = Context::current().device;
  const OutsideCapture outside;
  unsigned flags = 0;
  int active = 0;
  check_driver(driver().primary_state(device, &flags, &active), "cuDevicePrimaryCtxGetState");
  if (active == 0) return false;  // Asking for its address would make it.
  CUcontext primary = nullptr;
  check_driver(driver().retain_primary(&primary, device), "cuDevicePrimaryCtxRetain");
  check_driver(driver().release_primary(device), "cuDevicePrimaryCtxRelease");
  return primary == current_handle();
}

CurrentDevice::CurrentDevice(int index) : callers_(current_handle()) {
  // The question fails for a context that was destroyed or reset while it was current.
  CUdevice device = 0;
  if (callers_ != nullptr && driver().get_device(&device) == CUDA_SUCCESS && device == index) {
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

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has fetched the driver's functions.
CurrentDevice::~CurrentDevice() {
  if (replaced_) driver().set_current(static_cast<CUcontext>(callers_));
}

OutsideCapture::OutsideCapture() : mode_(exchange_capture_mode(cudaStreamCaptureModeRelaxed)) {}

OutsideCapture::~OutsideCapture() { exchange_capture_mode(mode_); }

void free_memory(void* allocation) noexcept try {
  CUcontext owner = nullptr;
  const CUresult found =
      driver().pointer_attribute(static_cast<void*>(&owner), CU_POINTER_ATTRIBUTE_CONTEXT,
                                 reinterpret_cast<CUdeviceptr>(allocation));
  if (found != CUDA_SUCCESS) return;  // It went with its context.
  CUcontext callers = current_handle();
  driver().set_current(owner);
  {
    const OutsideCapture outside;
    if (cudaFree(allocation) != cudaSuccess) cudaGetLastError();
  }
  driver().set_current(callers);
} catch (const std::exception&) {
  return;  // The driver has shut down, and its memory with it.
}

}  // namespace regard::gpu
