// The list of scenarios. tests/client/transfer/test_device_native.py finds each SCENARIO and runs
// it as a test.
#pragma once

#include "expected.h"

namespace kvpool::test {

using Scenario = void (*)(Random&);

inline std::map<std::string, Scenario> scenarios;

#define SCENARIO(name)                                             \
  inline void name(Random& random);                                \
  inline const auto name##_entry = scenarios.emplace(#name, name); \
  inline void name([[maybe_unused]] Random& random)

}  // namespace kvpool::test
