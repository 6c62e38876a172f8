// What Regard throws. `Unsupported`, which carries a selection report, is in selection.hpp.
#pragma once

#include <stdexcept>

namespace regard {

/// A shape, an index or an option is wrong. The message names the argument and its value.
class InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// An argument has the wrong element type.
class InvalidType : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// The device or its driver refused an operation.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Thrown by `Backend::plan` when no plan can be built. Selection reports it and moves on.
class Declined : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace regard
