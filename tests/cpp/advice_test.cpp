// Names, notes and notices: what a selection says beside its choice.
#include "mock_backend.hpp"
#include "support.hpp"

namespace regard::test {
namespace {

class Advising : public testing::Test {
 protected:
  void SetUp() override {
    set_notice_handler([this](const std::string& notice) { notices.push_back(notice); });
  }
  void TearDown() override { set_notice_handler(nullptr); }

  Selection select(const Config& config, const SelectOptions& options = {}) const {
    return *registry.select(config, platform("cpu"), options);
  }

  Registry registry;
  Names notices;
};

TEST_F(Advising, NamesSizesThatFitWhenTheBlockSizeAloneRulesOutABetterBackend) {
  add_mock(registry, "picky", {.capabilities = {.block_sizes = Sizes::powers_of_two(16)}});
  add_mock(registry, "cpu",
           {.capabilities = {.block_sizes = Sizes::any(), .features = all_features()}});
  EXPECT_EQ(select({.head_size = 64, .block_size = 48}).notes,
            Names{"block_size 48 alone rules out picky, which takes powers of two from 16; the "
                  "nearest that would fit: 32, 64"});
  EXPECT_EQ(select({.head_size = 64, .block_size = 48, .has_sink = true}).notes, Names{});
  EXPECT_EQ(select({.head_size = 64, .block_size = 32}).notes, Names{});
}

TEST_F(Advising, RecommendsTheBestBackendsBlockSizeForALayerWithACache) {
  add_mock(registry, "picky", {.capabilities = {.block_sizes = Sizes::multiples_of(64)}});
  add_mock(registry, "cpu",
           {.capabilities = {.attn_types = {AttnType::decoder, AttnType::encoder},
                             .block_sizes = Sizes::any(),
                             .features = all_features()}});
  EXPECT_EQ(select({.head_size = 64}).block_size, 64);
  EXPECT_EQ(select({.head_size = 64, .has_sink = true}).block_size, 16);
  EXPECT_EQ(select({.head_size = 64, .block_size = 64}).block_size, std::nullopt);
  EXPECT_EQ(select({.head_size = 64, .attn_type = AttnType::encoder}).block_size, std::nullopt);
}

TEST_F(Advising, SaysOnceWhatToInstall) {
  add_mock(registry, "vendor_fast", {.unavailable = "it is missing", .package = "vendor-wheel"});
  add_mock(registry, "cpu");
  add_mock(registry, "reference", {.unavailable = "it is missing", .package = "slow-wheel"});
  for (const int size : {64, 128}) {
    ASSERT_EQ(select({.head_size = size}).notes.size(), 1U);
    EXPECT_TRUE(holds(to_string(select({.head_size = size})), "install vendor-wheel"));
  }
  EXPECT_EQ(notices, select({.head_size = 64}).notes);
}

TEST_F(Advising, SeesABackendThatIsAddedOrRemovedAfterTheSameQuestion) {
  add_mock(registry, "cpu");
  EXPECT_EQ(select({.head_size = 64}).backend, "cpu");
  const MockBackend& added = add_mock(registry, "vendor");
  EXPECT_EQ(select({.head_size = 64}).backend, "vendor");
  registry.remove(added);
  EXPECT_EQ(select({.head_size = 64}).backend, "cpu");
}

TEST(VllmNames, MeanOurBackendsInAnyCaseAndTheReportSaysSo) {
  const auto forced = [](const char* name, const char* on, bool vision = false) {
    const Config config{.head_size = 64, .attn_type = AttnType::encoder, .vision = vision};
    return select(config, platform(on), {.backend = name});
  };
  EXPECT_EQ(forced("Triton_Attn", "cuda:sm80")->backend, "cuda");
  EXPECT_EQ(forced("CPU_ATTN", "cpu")->backend, "cpu");
  EXPECT_EQ(forced("HOPPER", "cuda:sm90")->backend, "hopper");
  EXPECT_EQ(forced("flashinfer", "cuda:sm100", true)->backend, "cudnn");
  EXPECT_TRUE(holds(to_string(*forced("FLASHINFER", "cuda:sm100", true)),
                    "vLLM's FLASHINFER for vision means cudnn"));
}

}  // namespace
}  // namespace regard::test
