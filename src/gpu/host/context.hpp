// The CUDA context that work goes to, which a call leaves as it found it.
#pragma once

#include <cstdint>

namespace regard::gpu {

/// Throws `DeviceError` if the driver has no function of this name.
void* driver_address(const char* name);

/// A function of the driver, fetched once through the runtime so that nothing links the driver.
/// `version` is that of its type in cudaTypedefs.h, as of CUDA 12.0.
#define REGARD_DRIVER(name, version)                                   \
  [] {                                                                 \
    static void* const address = ::regard::gpu::driver_address(#name); \
    return reinterpret_cast<PFN_##name##_v##version>(address);         \
  }()

/// Loaded kernels and their attributes, device statics and events each belong to one context.
struct Context {
  int device = 0;
  std::uint64_t id = 0;  // Never reused in a process, unlike a context's address.

  /// This thread's, which must have one: call it under a `CurrentDevice`.
  static Context current();

  bool operator==(const Context&) const = default;
};

/// Whether this thread's context is the one that the runtime keeps for its device.
bool in_primary_context();

/// For a scope, gives this thread a context on a device: the one that it has if that is on the
/// device, since the caller's streams and memory belong to it, and otherwise the device's primary
/// one. Every call of the CUDA runtime needs one of these around it, for on a thread that has no
/// context the runtime would make one on GPU 0.
class CurrentDevice {
 public:
  explicit CurrentDevice(int index);

  /// For a run of a plan. Throws `InvalidArgument` unless the context is the one it was made in.
  explicit CurrentDevice(const Context& planned);

  ~CurrentDevice();

  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;

 private:
  void* callers_ = nullptr;  // Null if the thread had no context.
  bool replaced_ = false;
};

/// For a scope, lets this thread make calls that would otherwise ruin a stream capture that is
/// under way in any thread, such as those that allocate, load code or query an event.
class OutsideCapture {
 public:
  OutsideCapture();
  ~OutsideCapture();

  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  int mode_;
};

/// `cudaFree` for a deleter, which may run on any thread. It waits for the memory's users.
void free_memory(void* allocation) noexcept;

}  // namespace regard::gpu
