// The time of a selection that has been made before. It is built with the tests.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <vector>

#include "regard/regard.hpp"

int main() {
  constexpr int kCalls = 100'000;
  constexpr int kSamples = 21;
  const regard::Config config{.head_size = 128, .num_heads = 32, .block_size = 16};
  for (const char* name : {"cpu", "cuda:sm90"}) {
    const regard::Platform& platform = regard::platform(name);
    std::vector<double> samples;
    for (int sample = 0; sample < kSamples; ++sample) {
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < kCalls; ++call) regard::select(config, platform);
      const std::chrono::duration<double, std::nano> spent =
          std::chrono::steady_clock::now() - start;
      samples.push_back(spent.count() / kCalls);
    }
    std::ranges::sort(samples);
    std::cout << name << ": " << samples[kSamples / 2] << " ns\n";
  }
}
