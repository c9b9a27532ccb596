// The master's answer for one key.
#pragma once

#include <cstdint>

namespace kvpool {

// kvpool.proto defines these and their numbers. A test compares the two through OUTCOME_CODES.
// PAUSED is left out, since only the master's Python gives it.
enum class Outcome : uint8_t {
  kAbsent,
  kPresent,
  kGranted,
  kStored,
  kBusy,
  kNoSpace,
  kTooLarge,
  kExpired,
  kTransferFailed,
  kNoNode,
  kThrottled,
  kOverCap,
};

}  // namespace kvpool
