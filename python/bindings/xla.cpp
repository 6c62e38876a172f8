// Attention as a handler that XLA calls, on its own threads and without Python.
//
// The operands are q, k, v and the option arrays. The attribute "operand.NAME" gives the place of
// such an array, and each other attribute is the option of its name.
#include "xla.hpp"

#include <algorithm>
#include <concepts>
#include <exception>
#include <new>
#include <optional>
#include <span>
#include <string>

#include "bindings.hpp"
#include "core/option_list.hpp"
#include "core/text.hpp"
#include "regard/attention.hpp"
#include "regard/platform.hpp"

namespace regard::python {
namespace {

/// XLA's own error, on its way back to XLA.
struct Failure : std::exception {
  explicit Failure(xla::Error* given) : error(given) {}
  xla::Error* error;
};

void check(xla::Error* error) {
  if (error != nullptr) throw Failure(error);
}

DType dtype_of(std::string_view name, int code) {
  const auto* known = std::ranges::find(xla::kDTypes, code, &std::pair<int, DType>::first);
  if (known == xla::kDTypes.end()) fail<InvalidType>(name, " has a dtype that Regard lacks");
  return known->second;
}

class Frame {
 public:
  Frame(const xla::CallFrame& frame, Device device) : frame_(frame), device_(device) {}

  Tensors tensors(bool return_lse) const {
    return {view("q", frame_.operands, 0), view("k", frame_.operands, 1),
            view("v", frame_.operands, 2), view("out", frame_.results, 0),
            return_lse ? view("lse", frame_.results, 1) : TensorView{}};
  }

  Options options() const {
    Options options;
    for_each_option(options, [this](std::string_view name, auto& field, auto... /*elements*/) {
      this->read(name, field);
    });
    return options;
  }

 private:
  TensorView view(std::string_view name, const xla::Buffers& buffers, std::int64_t place) const {
    if (place < 0 || place >= buffers.count) fail("the call from XLA has no ", name);
    const auto& [head, dtype, data, rank, shape] = *buffers.each[place];
    if (rank > TensorView::kMaxRank) fail(name, " has ", rank, " axes, which is too many");
    TensorView view{.dtype = dtype_of(name, dtype), .device = device_};
    view.rank = static_cast<int>(rank);
    std::copy_n(shape, rank, view.shape.begin());
    return view.contiguous_at(data);
  }

  template <class Value>
  const Value* attribute(std::string_view name, int kind) const {
    const auto& [head, count, kinds, names, values] = frame_.attributes;
    for (std::int64_t n = 0; n < count; ++n) {
      if (names[n]->view() != name) continue;
      if (kinds[n] != kind) fail<InvalidType>(name, " came from XLA as another kind of value");
      return static_cast<const Value*>(values[n]);
    }
    return nullptr;
  }

  template <class Value>
  std::optional<Value> scalar(std::string_view name, DType dtype) const {
    const auto* found = attribute<xla::Scalar>(name, xla::kScalarAttribute);
    if (found == nullptr) return std::nullopt;
    if (dtype_of(name, found->dtype) != dtype) fail<InvalidType>(name, " is not ", dtype);
    return *static_cast<const Value*>(found->value);
  }

  void read(std::string_view name, TensorView& field) const {
    if (const auto place = scalar<std::int64_t>(concat("operand.", name), DType::int64))
      field = view(name, frame_.operands, *place);
  }
  void read(std::string_view name, KvScale& field) const {
    field.value = scalar<double>(name, DType::float64).value_or(field.value);
    read(name, field.per_head);
  }
  void read(std::string_view name, std::optional<double>& field) const {
    field = scalar<double>(name, DType::float64);
  }
  void read(std::string_view name, std::optional<std::int64_t>& field) const {
    field = scalar<std::int64_t>(name, DType::int64);
  }
  void read(std::string_view name, std::optional<bool>& field) const {
    field = scalar<bool>(name, DType::boolean);
  }
  void read(std::string_view name, bool& field) const {
    field = scalar<bool>(name, DType::boolean).value_or(field);
  }
  void read(std::string_view name, std::string& field) const {
    if (const auto* text = attribute<xla::Text>(name, xla::kStringAttribute)) field = text->view();
  }
  void read(std::string_view name, std::optional<AttnType>& field) const {
    if (const auto* text = attribute<xla::Text>(name, xla::kStringAttribute))
      field = parse_attn_type(text->view());
  }
  template <class Pair>
    requires std::same_as<Pair, Window> || std::same_as<Pair, BlockMaskSize>
  void read(std::string_view name, Pair& field) const {
    const auto* pair = attribute<xla::Vector>(name, xla::kArrayAttribute);
    if (pair == nullptr) return;
    if (pair->length != 2 || dtype_of(name, pair->dtype) != DType::int64)
      fail<InvalidType>(name, " is not two integers");
    const std::span bounds(static_cast<const std::int64_t*>(pair->values), 2);
    field = {bounds[0], bounds[1]};
  }

  const xla::CallFrame& frame_;
  Device device_;
};

void attend_on_host(const xla::CallFrame& frame) {
  const Frame call(frame, {});
  const Options options = call.options();
  attention(call.tensors(options.return_lse), options);
}

void attend_on_gpu(const xla::CallFrame& frame) {
  const xla::Api& api = *frame.api;
  xla::GetOrdinal gpu{.context = frame.context};
  xla::GetStream queue{.context = frame.context};
  check(api.get_ordinal(&gpu));
  check(api.get_stream(&queue));
  const Frame call(frame, {DeviceType::cuda, gpu.ordinal});
  const Options options = call.options();
  const Tensors tensors = call.tensors(options.return_lse);
  const auto planned = plan(tensors, options, queue.stream);

  // XLA hands freed memory only to later work on the same stream.
  const std::size_t bytes = planned->least_workspace_bytes();
  xla::Allocate scratch{.context = frame.context, .bytes = bytes, .alignment = 1};
  if (bytes != 0) check(api.allocate(&scratch));
  const Buffer workspace(scratch.data, [&](void* data) {
    xla::Free given{.context = frame.context, .bytes = bytes, .data = data};
    api.free(&given);
  });
  planned->run(tensors, {queue.stream, workspace.get(), bytes});
}

template <void (*kAttend)(const xla::CallFrame&)>
xla::Error* handle(xla::CallFrame* frame) noexcept {
  if (const auto* asked = frame->head.extension;
      asked != nullptr && asked->type == xla::Extension::kMetadata) {
    asked->metadata->version = {};
    asked->metadata->traits = 0;
    return nullptr;
  }
  const auto error = [frame](int code, const std::exception& thrown) {
    xla::MakeError wanted{.message = thrown.what(), .code = code};
    return frame->api->make_error(&wanted);
  };
  try {
    kAttend(*frame);
    return nullptr;
  } catch (const Failure& failure) {
    return failure.error;
  } catch (const InvalidArgument& thrown) {
    return error(xla::kInvalidArgument, thrown);
  } catch (const std::bad_alloc& thrown) {
    return error(xla::kResourceExhausted, thrown);
  } catch (const std::exception& thrown) {
    return error(xla::kInternal, thrown);
  }
}

}  // namespace

void bind_xla(nb::module_& module) {
  module.def(
      "xla_handler",
      [](bool on_gpu) {
        discover_plugins();
        auto* const handler = on_gpu ? handle<attend_on_gpu> : handle<attend_on_host>;
        return nb::capsule(reinterpret_cast<void*>(handler));
      },
      nb::arg("on_gpu"));
}

}  // namespace regard::python
