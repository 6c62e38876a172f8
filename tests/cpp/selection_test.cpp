#include <cstdlib>

#include "mock_backend.hpp"
#include "support.hpp"

namespace regard::test {
namespace {

Names rejected(const Selection& selection) {
  Names found;
  for (const auto& [backend, reasons] : selection.rejected) {
    for (const Reason& reason : reasons) found.push_back(backend + ": " + reason.code);
  }
  return found;
}

// The mocks take the names in the CPU's order, which is "cpu" and then "reference".
class Selecting : public testing::Test {
 protected:
  void SetUp() override { clear_environment(); }
  void TearDown() override { clear_environment(); }

  static void clear_environment() {
    unsetenv("REGARD_BACKEND");
    unsetenv("REGARD_VISION_BACKEND");
  }

  Selection select(const SelectOptions& options = {}) const {
    return *registry.select(config, platform("cpu"), options);
  }

  std::unique_ptr<Plan> plan(const SelectOptions& options = {}) const {
    return registry.plan(call.request(), platform("cpu"), options);
  }

  Registry registry;
  Config config{.head_size = 64};
  SmallCall call;
};

TEST_F(Selecting, FollowsThePlatformsOrderNotThatOfRegistering) {
  const MockBackend& later = add_mock(registry, "reference");
  add_mock(registry, "cpu");
  const Selection selection = plan()->selection();
  EXPECT_EQ(selection.backend, "cpu");
  EXPECT_EQ(selection.alternatives, Names{"reference"});
  EXPECT_EQ(later.plans, 0);
}

TEST_F(Selecting, TriesBackendsThatTheOrderDoesNotNameFirst) {
  for (const char* name : {"cpu", "zebra", "aardvark"}) add_mock(registry, name);
  EXPECT_EQ(select().backend, "zebra");
  EXPECT_EQ(select().alternatives, (Names{"aardvark", "cpu"}));
}

TEST_F(Selecting, NeverHandsAnEncoderToABackendThatDeclaresNothing) {
  add_mock(registry, "cpu");
  add_mock(registry, "reference",
           {.capabilities = {.attn_types = {AttnType::encoder_only}, .features = all_features()}});
  config = {.head_size = 64, .attn_type = AttnType::encoder_only, .has_window = true};
  const Selection selection = select();
  EXPECT_EQ(selection.backend, "reference");
  EXPECT_EQ(rejected(selection), (Names{"cpu: attn_type", "cpu: window"}));
  for (const Reason& reason : selection.rejected.at(0).reasons) {
    EXPECT_TRUE(holds(to_string(selection), reason.message));
  }
}

TEST_F(Selecting, MovesPastAMissingLibraryAndAPlanThatCannotBeBuilt) {
  const MockBackend& missing = add_mock(registry, "vendor", {.unavailable = "no libvendor.so"});
  add_mock(registry, "cpu", {.declines = "no engine for this shape"});
  const MockBackend& last = add_mock(registry, "reference");
  const auto planned = plan();
  planned->run(call.tensors());
  EXPECT_EQ(rejected(planned->selection()), (Names{"vendor: unavailable", "cpu: plan_failed"}));
  EXPECT_TRUE(holds(to_string(planned->selection()), "no libvendor.so"));
  EXPECT_TRUE(holds(to_string(planned->selection()), "no engine for this shape"));
  EXPECT_EQ(missing.plans, 0);
  EXPECT_EQ(last.launches, 1);
}

TEST_F(Selecting, ThrowsTheWholeReportWhenNothingFits) {
  add_mock(registry, "cpu", {.unavailable = "broken"});
  add_mock(registry, "reference");
  config.has_sink = true;
  try {
    select();
    FAIL() << "a backend was chosen";
  } catch (const Unsupported& error) {
    EXPECT_EQ(rejected(error.selection()),
              (Names{"cpu: sink", "cpu: unavailable", "reference: sink"}));
    EXPECT_EQ(error.what(), to_string(error.selection()));
    EXPECT_TRUE(holds(error.what(), to_string(config)));
  }
}

TEST_F(Selecting, AForcedBackendNeverFallsBack) {
  const MockBackend& fallback = add_mock(registry, "cpu");
  add_mock(registry, "narrow", {.capabilities = {.head_sizes = Sizes::exactly(128)}});
  add_mock(registry, "missing", {.unavailable = "no library"});
  add_mock(registry, "declining", {.declines = "no engine"});
  add_mock(registry, "elsewhere", {.capabilities = {.device = DeviceType::cuda}});
  EXPECT_TRUE(fails_with<Unsupported>("head_size 8", [&] { plan({.backend = "narrow"}); }));
  EXPECT_TRUE(fails_with<Unsupported>("no library", [&] { plan({.backend = "missing"}); }));
  EXPECT_TRUE(fails_with<Unsupported>("no engine", [&] { plan({.backend = "declining"}); }));
  EXPECT_TRUE(fails_with<Unsupported>("device cpu", [&] { plan({.backend = "elsewhere"}); }));
  EXPECT_EQ(fallback.plans, 0);
}

TEST_F(Selecting, TheEnvironmentForcesUnlessTheCallerDoes) {
  for (const char* name : {"first", "text", "images"}) add_mock(registry, name);
  setenv("REGARD_BACKEND", "text", 1);
  EXPECT_EQ(select().backend, "text");
  EXPECT_EQ(select().forced_by, "REGARD_BACKEND");
  EXPECT_EQ(select({.backend = "images"}).backend, "images");
  config.vision = true;
  EXPECT_EQ(select().backend, "first");
  setenv("REGARD_VISION_BACKEND", "images", 1);
  EXPECT_EQ(select().backend, "images");
}

TEST_F(Selecting, AnUnknownNameListsTheKnownOnes) {
  add_mock(registry, "cpu");
  add_mock(registry, "reference");
  EXPECT_TRUE(fails_with("backend is 'gpu'; known backends: cpu, reference",
                         [&] { select({.backend = "gpu"}); }));
  EXPECT_TRUE(fails_with("without is 'gpu'", [&] { select({.without = {"gpu"}}); }));
  setenv("REGARD_BACKEND", "gpu", 1);
  EXPECT_TRUE(fails_with("REGARD_BACKEND is 'gpu'", [&] { select(); }));
  EXPECT_TRUE(fails_with("platform is 'tpu'; known platforms: cpu", [] { platform("tpu"); }));
}

TEST_F(Selecting, ADescribedGpuAssumesEachLibraryThatWithoutDoesNotName) {
  const Capabilities on_gpu{.device = DeviceType::cuda};
  add_mock(registry, "vendor", {.capabilities = on_gpu, .unavailable = "not on this machine"});
  add_mock(registry, "portable", {.capabilities = on_gpu});
  const Platform& gpu = platform("cuda:sm100");
  EXPECT_EQ(registry.select(config, gpu)->backend, "vendor");
  EXPECT_EQ(registry.select(config, gpu, {.without = {"vendor", "cudnn"}})->backend, "portable");
  EXPECT_TRUE(fails_with("platform is cuda:sm100", [&] { registry.plan(call.request(), gpu); }));
}

TEST_F(Selecting, ANameIsRegisteredOnce) {
  add_mock(registry, "cpu");
  EXPECT_TRUE(fails_with("'cpu' is already registered", [&] { add_mock(registry, "cpu"); }));
  EXPECT_TRUE(fails_with("has no name", [&] { add_mock(registry, ""); }));
  EXPECT_EQ(registry.backends().size(), 1U);
}

}  // namespace
}  // namespace regard::test
