// Carving a plan's scratch memory into arrays.
#pragma once

#include <cstddef>
#include <cstdint>

namespace regard::gpu {

/// Each array takes a multiple of 256 bytes.
/// Given null, it only measures: a plan takes its arrays once for the size, and again at each run.
class Workspace {
 public:
  explicit Workspace(void* memory) : begin_(aligned(reinterpret_cast<std::uintptr_t>(memory))) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::uintptr_t address = begin_ + used_;
    used_ += aligned(count * sizeof(T));
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  /// What holds the arrays taken so far, wherever it begins.
  std::size_t bytes() const { return used_ == 0 ? 0 : used_ + kAlignment; }

 private:
  static constexpr std::size_t kAlignment = 256;

  static constexpr std::size_t aligned(std::size_t bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  std::uintptr_t begin_;
  std::size_t used_ = 0;
};

}  // namespace regard::gpu
