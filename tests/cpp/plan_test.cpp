#include "mock_backend.hpp"
#include "support.hpp"

namespace regard::test {
namespace {

class Running : public testing::Test {
 protected:
  static constexpr std::size_t kNeeded = 100;

  std::unique_ptr<Plan> plan_for(const Request& request) const {
    return registry.plan(request, platform("cpu"), {.backend = "mock"});
  }

  Registry registry;
  const MockBackend& backend =
      add_mock(registry, "mock", {.workspace_bytes = kNeeded, .schedule_bytes = 8});
  SmallCall call;
  std::unique_ptr<Plan> plan = plan_for(call.request());
  std::array<std::byte, kNeeded> workspace{};
  Execution execution{.workspace = workspace.data(), .workspace_bytes = kNeeded};
};

TEST_F(Running, NeedsAllOfTheWorkspaceThatWasAskedFor) {
  const auto run = [&](void* memory, std::size_t bytes) {
    plan->run(call.tensors(), {.workspace = memory, .workspace_bytes = bytes});
  };
  EXPECT_TRUE(fails_with("workspace has 99 bytes; the plan needs 100",
                         [&] { run(workspace.data(), kNeeded - 1); }));
  EXPECT_TRUE(fails_with("workspace has 0 bytes", [&] { run(nullptr, kNeeded); }));
  EXPECT_EQ(backend.launches, 0);
  run(workspace.data(), kNeeded);
  EXPECT_EQ(backend.launches, 1);
}

TEST_F(Running, FollowsAScheduleOnlyOnceItIsMade) {
  plan->run(call.tensors(), execution);
  EXPECT_EQ(backend.followed_schedule, nullptr);
  plan->prepare();
  const void* first = backend.made_schedule;
  EXPECT_NE(first, nullptr);
  plan->prepare();
  plan->run(call.tensors(), execution);
  EXPECT_EQ(backend.made_schedule, first);
  EXPECT_EQ(backend.followed_schedule, first);
}

TEST_F(Running, KeepsItsScheduleInTheCallersMemory) {
  std::array<std::byte, 8> memory{};
  EXPECT_TRUE(fails_with("has 7 bytes; the plan needs 8",
                         [&] { plan->keep_schedule_in(memory.data(), 7); }));
  plan->keep_schedule_in(memory.data(), memory.size());
  plan->run(call.tensors(), execution);
  EXPECT_EQ(backend.followed_schedule, nullptr);
  plan->prepare();
  EXPECT_EQ(backend.made_schedule, memory.data());
  EXPECT_TRUE(fails_with("can no longer move", [&] { plan->keep_schedule_in(memory.data(), 8); }));
}

TEST(Stepping, SetsTheLengthsFromThoseCached) {
  const std::array<float, 2> q{};
  const std::array<float, 2> news{0, 9};
  std::array<float, 6> keys{};
  std::array<float, 6> values{3, 3, 7, 7, 7, 7};
  std::array<float, 2> out{};
  std::int32_t length = 0;
  const std::int64_t cached = 1;
  const auto rows = [](const auto& data) {
    return TensorView::contiguous(data.data(), DType::float32, {1, std::ssize(data) / 2, 1, 2});
  };
  const Tensors tensors{rows(q), rows(keys), rows(values), rows(out)};
  const auto plan =
      regard::plan(tensors, {.seq_lens = TensorView::contiguous(&length, DType::int32, {1})});
  std::vector<std::byte> workspace(plan->workspace_bytes());
  const Execution execution{nullptr, workspace.data(), workspace.size()};
  const NewTokens tokens{.k = rows(news),
                         .v = rows(news),
                         .cached = TensorView::contiguous(&cached, DType::int64, {1})};
  plan->step(tensors, tokens, execution);
  EXPECT_EQ(length, 2);
  EXPECT_EQ(values, (std::array<float, 6>{3, 3, 0, 9, 7, 7}));
  EXPECT_EQ(out, (std::array<float, 2>{1.5, 6}));
  plan->prepare();
  EXPECT_TRUE(fails_with("lengths are prepared", [&] { plan->step(tensors, tokens, execution); }));
}

TEST_F(Running, GivesTheBackendFourAxes) {
  plan->run(call.tensors(), execution);
  EXPECT_EQ(backend.last_tensors.q.shape, (TensorView::Extents{1, 3, 2, 8}));
  EXPECT_EQ(backend.last_tensors.out.strides, (TensorView::Extents{0, 16, 8, 1}));
  EXPECT_FALSE(backend.last_tensors.lse);
}

TEST_F(Running, KeepsUnalignedRowsFromABackendThatDoesNotDeclareThem) {
  Tensors shifted = call.tensors();
  shifted.v.data = shifted.v.at(0, 0, 1);
  EXPECT_TRUE(fails_with("v has rows that are not", [&] { plan->run(shifted, execution); }));
  EXPECT_EQ(backend.launches, 0);
}

TEST_F(Running, NeedsTheOutputsThatWerePlanned) {
  Tensors tensors = call.tensors();
  std::array<float, 6> lse{};
  tensors.lse = TensorView::contiguous(lse.data(), DType::float32, {3, 2});
  EXPECT_TRUE(fails_with("return_lse is false", [&] { plan->run(tensors, execution); }));
  tensors.out = tensors.lse = {};
  EXPECT_TRUE(fails_with("out is required", [&] { plan->run(tensors, execution); }));
  EXPECT_EQ(backend.launches, 0);
}

TEST_F(Running, RefusesViewsThatDescribeNoArray) {
  const auto run_with = [&](const auto& spoil) {
    Tensors tensors = call.tensors();
    spoil(tensors.k);
    plan->run(tensors, execution);
  };
  EXPECT_TRUE(fails_with("null pointer", [&] { run_with([](auto& k) { k.data = nullptr; }); }));
  EXPECT_TRUE(fails_with("k has 5 axes", [&] { run_with([](auto& k) { k.rank = 5; }); }));
  EXPECT_TRUE(fails_with("is negative", [&] { run_with([](auto& k) { k.shape[0] = -3; }); }));
  EXPECT_TRUE(fails_with("k is on cuda:0",
                         [&] { run_with([](auto& k) { k.device.type = DeviceType::cuda; }); }));
}

TEST_F(Running, LaunchesNothingForAnEmptyResult) {
  Tensors tensors = call.tensors();
  tensors.q.shape[0] = tensors.out.shape[0] = 0;
  plan_for(make_request(tensors, {.causal = true}))->run(tensors, execution);
  EXPECT_EQ(backend.launches, 0);
}

}  // namespace
}  // namespace regard::test
