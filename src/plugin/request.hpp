// A request as a plugin sees it. The structs point into their holders, which therefore stay put.
#pragma once

#include <array>
#include <cstddef>

#include "regard/capabilities.hpp"
#include "regard/plugin.h"
#include "regard/request.hpp"

namespace regard::plugins {

RegardDevice to_c(const DeviceInfo& device);

template <std::size_t kMost>
class CViews {
 public:
  CViews() = default;
  CViews(const CViews&) = delete;
  CViews& operator=(const CViews&) = delete;

  /// Null for a view that is absent.
  const RegardTensor* add(const TensorView& view);

 private:
  std::array<RegardTensor, kMost> views_;
  std::size_t used_ = 0;
};

class CTensors {
 public:
  explicit CTensors(const Tensors& tensors);

  const RegardTensors* get() const { return &tensors_; }

 private:
  CViews<5> views_;
  RegardTensors tensors_;
};

class CRequest {
 public:
  CRequest(const Request& request, const DeviceInfo& device);

  const RegardRequest* get() const { return &request_; }

 private:
  RegardSequences side(const Sequences& sequences);

  CViews<15> views_;
  CTensors tensors_;
  RegardDevice device_;
  RegardSequences queries_;
  RegardSequences keys_;
  RegardRequest request_;
};

}  // namespace regard::plugins
