// The views of a call as arrays again, for a backend that is written in Python.
#pragma once

#include <array>
#include <vector>

#include "arrays.hpp"

namespace regard::python {

/// While it lives, views on this thread can be traced to these arrays. What is lent then keeps its
/// array alive, so that a backend or a traceback that holds on to it reads no freed memory.
class Lender {
 public:
  /// `spare` is the result, if this call has allocated it as a PyTorch tensor.
  Lender(const std::array<const Array*, 5>& tensors, const std::vector<Array>& options,
         const Array* spare);
  ~Lender();
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;

  /// False for the memory of a call from C++, which Python cannot keep alive.
  static bool keeps(const TensorView& view);

  /// The tensor of this view, if nobody has seen it yet and it may be given other memory; or None.
  static nb::object spare(const TensorView& view);

  /// A `regard._loans.Loan`, or None for a view that is absent.
  static nb::object lend(const TensorView& view);

 private:
  nb::list owner_of(const TensorView& view) const;

  std::array<const Array*, 5> tensors_;
  const std::vector<Array>& options_;
  const Array* spare_;
  const Lender* outer_;
};

}  // namespace regard::python
