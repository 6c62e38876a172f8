// How evenly the cpu backend's tasks fill its threads, counted in products and not in time.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "backends/cpu/schedule.hpp"
#include "shapes.hpp"

namespace regard::test {
namespace {

/// The pairs of a row and a key that it sees.
double products_of(const cpu::Task& task, const Config& config) {
  const cpu::Sequence& sequence = *task.sequence;
  const int group = config.num_heads / config.num_kv_heads;
  std::int64_t products = 0;
  for (std::int64_t row = task.first_row; row < task.first_row + task.rows; ++row) {
    const std::int64_t unseen = config.causal ? sequence.queries.length - 1 - row / group : 0;
    const cpu::Range seen = task.slots.within({0, sequence.keys.length - unseen});
    products += seen.empty() ? 0 : seen.size();
  }
  return static_cast<double>(products * task.kv_heads);
}

/// The share of the threads' time that is spent on work, when the first idle one takes each task.
double use_of(int threads, const Request& request) {
  cpu::Arena sizes;
  const cpu::Schedule sizing(request, sizes);
  std::vector<std::byte> memory(sizes.bytes());
  cpu::Arena arena(memory.data());
  cpu::Schedule schedule(request, arena);
  std::vector<double> loads(schedule.divide(threads));
  double work = 0;
  for (cpu::Wave wave = schedule.next_wave(); wave.tasks != 0; wave = schedule.next_wave()) {
    std::ranges::fill(loads, std::ranges::max(loads));
    for (std::int64_t index = 0; index < wave.tasks; ++index) {
      const double products = products_of(schedule.task(wave, index), request.config);
      *std::ranges::min_element(loads) += products;
      work += products;
    }
  }
  return work / threads / std::ranges::max(loads);
}

TEST(CpuSchedule, KeepsManyThreadsBusyUntilTheEndOfAPrompt) {
  constexpr std::pair<int, int> kHeads[] = {{32, 8}, {28, 4}, {14, 2}, {12, 12}, {32, 32}};
  for (const bool causal : {true, false}) {
    for (const int threads : {2, 6, 16, 32}) {
      std::vector<double> uses;
      for (const int tokens : {512, 700, 1024, 1500, 4096}) {
        for (const auto& [heads, kv_heads] : kHeads) {
          const Shape shape{.queries = tokens, .size = 128, .heads = heads, .kv_heads = kv_heads};
          uses.push_back(use_of(threads, dense(shape, {.causal = causal})));
        }
      }
      SCOPED_TRACE(testing::Message() << threads << " threads, causal " << causal);
      const double mean = std::reduce(uses.begin(), uses.end()) / static_cast<double>(uses.size());
      // Tasks of equal cost leave part of their last round empty.
      EXPECT_GT(mean, causal ? 0.96 : 0.92);
      EXPECT_GT(std::ranges::min(uses), causal ? 0.85 : 0.75);
    }
  }
}

}  // namespace
}  // namespace regard::test
