// A backend that computes nothing, and a small call to give it.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "regard/regard.hpp"

namespace regard::test {

struct Behaviour {
  Capabilities capabilities{};
  std::optional<std::string> unavailable{};
  std::optional<std::string> declines{};
  std::size_t workspace_bytes = 0;
  std::string package{};
  std::size_t schedule_bytes = 0;
};

class MockBackend final : public Backend {
 public:
  MockBackend(std::string name, Behaviour behaviour)
      : name_(std::move(name)), behaviour_(std::move(behaviour)) {}

  std::string_view name() const override { return name_; }
  std::string_view package() const override { return behaviour_.package; }
  Capabilities capabilities() const override { return behaviour_.capabilities; }

  std::optional<std::string> unavailable(const DeviceInfo& /*device*/) const override {
    return behaviour_.unavailable;
  }

  std::unique_ptr<Plan> plan(const Request& request, const DeviceInfo& /*device*/) const override {
    ++plans;
    if (behaviour_.declines) throw Declined(*behaviour_.declines);
    return std::make_unique<MockPlan>(request, *this);
  }

  mutable int plans = 0;
  mutable int launches = 0;
  mutable Tensors last_tensors{};
  mutable void* made_schedule = nullptr;
  mutable void* followed_schedule = nullptr;

 private:
  class MockPlan final : public Plan {
   public:
    MockPlan(const Request& request, const MockBackend& owner) : Plan(request), owner_(owner) {}

    std::size_t workspace_bytes() const override { return owner_.behaviour_.workspace_bytes; }
    std::size_t schedule_bytes() const override { return owner_.behaviour_.schedule_bytes; }

   private:
    void make_schedule(void* memory, Stream /*stream*/) const override {
      owner_.made_schedule = memory;
    }

    void launch(const Tensors& tensors, const Execution& /*execution*/) const override {
      ++owner_.launches;
      owner_.last_tensors = tensors;
      owner_.followed_schedule = schedule();
    }

    const MockBackend& owner_;
  };

  std::string name_;
  Behaviour behaviour_;
};

inline const MockBackend& add_mock(Registry& registry, std::string name, Behaviour behaviour = {}) {
  const auto backend = std::make_shared<MockBackend>(std::move(name), std::move(behaviour));
  registry.add(backend);
  return *backend;
}

/// Plain decoder attention over three packed tokens, with two heads of size 8.
class SmallCall {
 public:
  Tensors tensors() const {
    const auto part = [&](int index) {
      return TensorView::contiguous(&memory_.at(index * kRoom), DType::float32, {3, 2, 8});
    };
    return {.q = part(0), .k = part(1), .v = part(2), .out = part(3)};
  }

  Request request() const { return make_request(tensors(), {.causal = true}); }

 private:
  static constexpr int kRoom = 64;

  alignas(16) std::array<float, 4 * kRoom> memory_{};
};

}  // namespace regard::test
