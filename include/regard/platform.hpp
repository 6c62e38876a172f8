// A device: its order of backends, its memory and clock, and the operations beside attention.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "regard/capabilities.hpp"
#include "regard/config.hpp"
#include "regard/merge.hpp"
#include "regard/new_tokens.hpp"
#include "regard/request.hpp"
#include "regard/rotary.hpp"
#include "regard/tensor.hpp"
#include "regard/write_kv.hpp"

namespace regard {

/// Device memory, aligned to at least 64 bytes.
using Buffer = std::unique_ptr<void, std::function<void(void*)>>;

enum class Direction : std::uint8_t { to_device, to_host };

/// The attention call that each layer of a model makes.
struct LayerCall {
  std::function<void(int layer, Stream stream)> run{};
  double rough_seconds = 0;  // Of one run, from `Platform::time`.
  bool capturable = true;    // `Plan::capturable`
};

/// Each call takes a sample: the mean seconds of several runs.
using Sampler = std::function<double()>;

class Platform {
 public:
  virtual ~Platform() = default;

  /// "cpu", "cuda:0" or "cuda:sm100".
  virtual std::string name() const = 0;
  virtual const DeviceInfo& info() const = 0;

  /// Backend names, best first.
  virtual std::vector<std::string> candidates(const Config& config) const = 0;

  // A described device throws `DeviceError` from all that follows.

  /// Throws `std::bad_alloc` when memory runs out.
  virtual Buffer allocate(std::size_t bytes) const = 0;

  /// Copies between host and device, after the stream's work, and waits.
  virtual void copy(Direction direction, void* to, const void* from, std::size_t bytes,
                    Stream stream) const = 0;

  /// The seconds that the device spends on what `work` puts on the stream that it is given.
  virtual double time(const std::function<void(Stream)>& work) const = 0;

  /// Run checked arguments; callers use the free functions of the same names.
  virtual void write_kv(const CacheWrite& write, Stream stream) const = 0;
  virtual void merge(const Merge& merge, Stream stream) const = 0;
  virtual void rotary(const Rotation& rotation, Stream stream) const = 0;

  /// The first half of `Plan::step`, on checked arrays in the four-axis form. By default it
  /// refuses.
  virtual void append(const Batch& batch, const Tensors& tensors, const NewTokens& tokens,
                      Stream stream) const;

  /// Samples the time that `call` adds to a layer. By default its runs follow each other directly;
  /// a GPU reads a layer's weights between them.
  virtual Sampler sampler(const LayerCall& call) const;
};

/// "cpu", "cuda", "cuda:N", a described GPU such as "cuda:sm100", or a plugin's "name" or
/// "name:N". Platforms live for ever.
const Platform& platform(std::string_view name);
const Platform& platform(Device device);

/// The CPU, then each GPU that this build can use, then plugins' devices.
std::vector<const Platform*> available_platforms();

/// Whether the GPU backends were compiled in.
bool built_with_cuda();

}  // namespace regard
