#include "loans.hpp"

#include <algorithm>
#include <utility>

#include "core/strides.hpp"
#include "dlpack.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

thread_local const Lender* innermost = nullptr;

}  // namespace

Lender::Lender(const std::array<const Array*, 5>& tensors, const std::vector<Array>& options,
               const Array* spare)
    : tensors_(tensors), options_(options), spare_(spare), outer_(std::exchange(innermost, this)) {}

Lender::~Lender() { innermost = outer_; }

bool Lender::keeps(const TensorView& view) {
  return innermost != nullptr && !innermost->owner_of(view).empty();
}

nb::object Lender::spare(const TensorView& view) {
  const Array* array = innermost == nullptr ? nullptr : innermost->spare_;
  return array != nullptr && array->view.data == view.data ? array->object : nb::none();
}

/// Reshaping a view leaves its address as it was.
nb::list Lender::owner_of(const TensorView& view) const {
  nb::list owners;
  const auto consider = [&](const Array& array) {
    if (!array.view || array.view.data != view.data) return;
    owners.append(array.object);
    if (array.lease.is_valid()) owners.append(array.lease);
  };
  for (const Array* array : tensors_) consider(*array);
  std::ranges::for_each(options_, consider);
  return owners;
}

nb::object Lender::lend(const TensorView& view) {
  static constinit Imported loan("regard._loans", "Loan");
  if (!view) return nb::none();
  const auto [begin, end] = view.elements() == 0 ? Footprint{} : footprint(view);
  const std::size_t bytes = end - begin;
  const nb::object owner = innermost != nullptr ? innermost->owner_of(view) : nb::list();
  nb::ndarray<nb::array_api> memory(view.at(0) + begin, 1, &bytes, owner, nullptr,
                                    nb::dtype<std::uint8_t>(),
                                    dlpack::device_code(view.device.type), view.device.index);
  return loan(memory, to_str(name_of(view.dtype)), to_tuple(view.shape, view.rank),
              to_tuple(view.strides, view.rank), -begin / size_of(view.dtype));
}

}  // namespace regard::python
