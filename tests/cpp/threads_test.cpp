// The state that threads share. The `threads` preset runs these under ThreadSanitizer.
#include <atomic>
#include <thread>

#include "core/text.hpp"
#include "mock_backend.hpp"
#include "support.hpp"

namespace regard::test {
namespace {

constexpr int kThreads = 8;

template <class Work>
void on_each_thread(const Work& work) {
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
}

TEST(Threads, SeeTheirOwnChangesToTheRegistryWhileOthersSelect) {
  Registry registry;
  add_mock(registry, "cpu");
  on_each_thread([&](int thread) {
    const Config own{.head_size = 100 + thread};
    const std::string name = concat("vendor_", thread);
    for (int round = 0; round < 100; ++round) {
      const MockBackend& added =
          add_mock(registry, name, {.capabilities = {.head_sizes = Sizes::exactly(own.head_size)}});
      EXPECT_EQ(registry.select(own, platform("cpu"))->backend, name);
      registry.remove(added);
      EXPECT_EQ(registry.select(own, platform("cpu"))->backend, "cpu");
    }
  });
}

TEST(Threads, AskMoreQuestionsThanAreRemembered) {
  on_each_thread([](int thread) {
    for (int heads = 1; heads <= 200; ++heads) {
      const Config config{.head_size = 64 + 8 * thread, .num_heads = heads};
      const auto selection = select(config, platform(concat("cuda:sm", 80 + heads % 10)));
      EXPECT_EQ(selection->config, config);
      EXPECT_EQ(selection->backend, "cuda");
    }
  });
}

TEST(Threads, HearOnceOfAProfileThatIsSetAside) {
  std::atomic<int> notices = 0;
  set_notice_handler([&](const std::string& /*notice*/) { ++notices; });
  on_each_thread([](int /*thread*/) {
    for (int round = 0; round < 50; ++round) {
      use_profile(read_profile("/no/such/profile"));
      EXPECT_EQ(select({.head_size = 64}, platform("cpu"))->backend, "cpu");
      use_profile(nullptr);
    }
  });
  set_notice_handler(nullptr);
  EXPECT_EQ(notices, 1);
}

TEST(Threads, PlanAndRunAtOnce) {
  on_each_thread([](int /*thread*/) {
    const SmallCall call;
    for (int round = 0; round < 50; ++round) {
      EXPECT_NO_THROW(attention(call.tensors(), {.causal = true}));
    }
  });
}

}  // namespace
}  // namespace regard::test
