// What the C++ tests share: assertions, waiting, and random numbers.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <initializer_list>
#include <random>
#include <string>
#include <thread>
#include <vector>

using Bytes = std::vector<uint8_t>;

// The case that is running, such as its seed. A failed check prints it.
inline std::string current_case;

inline void check(bool holds, const char* condition, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: check failed: %s (%s)\n", file, line, condition,
               current_case.c_str());
  std::_Exit(1);
}

#define CHECK(...) check(bool(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

// Polls until a condition holds. It has no deadline, so a slow machine cannot fail it. The test
// that runs the program ends a hang.
template <class Condition>
void wait_until(Condition condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

inline size_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

// A source of random numbers and bytes, which a seed determines.
class Random {
 public:
  explicit Random(uint64_t seed) : generator_(seed) {}

  uint64_t below(uint64_t end) { return generator_() % end; }
  uint64_t between(uint64_t lowest, uint64_t highest) {
    return lowest + below(highest - lowest + 1);
  }
  bool one_in(uint64_t count) { return below(count) == 0; }

  // They repeat after a prime number of bytes, since a sanitizer makes each store slow.
  Bytes bytes(size_t size) {
    constexpr size_t kPeriod = 16381;
    uint64_t words[kPeriod / 8 + 1];
    for (uint64_t& word : words) word = generator_();
    Bytes result(size);
    for (size_t at = 0; at < size; at += kPeriod)
      std::memcpy(&result[at], words, std::min(kPeriod, size - at));
    return result;
  }

 private:
  std::mt19937_64 generator_;
};
