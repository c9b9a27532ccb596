// What the table asks of an eviction policy.
#pragma once

#include "kvpool_server/master/native/index/leases.h"
#include "kvpool_server/master/native/eviction/uses.h"

namespace kvpool {

// All that a block's rank depends on.
struct Mark {
  static constexpr uint32_t kMaxAge = (1 << 24) - 1;

  uint32_t used_at : 24;  // In requests. It wraps round.
  uint32_t kind : 8;      // The policy's own.

  static Mark at(uint32_t now, uint8_t kind) { return {now & kMaxAge, kind}; }
  bool operator==(const Mark&) const = default;
  uint32_t age(uint32_t now) const { return (now - used_at) & kMaxAge; }
};

// A block is of no use without its ancestors, so a policy only chooses one with no holds. It
// chooses a leased block when it finds no other: that reader then sees a miss, whereas refusing
// would let readers starve every put.
class Eviction {
 public:
  virtual ~Eviction() = default;

  // Each locate and reserve, before it changes anything.
  virtual void observe(const Use& use) = 0;

  // These four are about stored entries.
  virtual void touch(EntryId id) = 0;   // Committed, located or offered again.
  virtual void hold(EntryId id) = 0;    // Its holds have left zero.
  virtual void let_go(EntryId id) = 0;  // Its holds have reached zero.
  virtual void remove(EntryId id) = 0;

  // The caller removes it. kNone if every stored entry is held.
  virtual EntryId victim() = 0;

  // The same order, for pools that are only imagined: the mark of a key that has just been
  // observed, and the rank that a mark has now. The lowest leaves first.
  virtual Mark mark(Print print) = 0;
  virtual float rank(Mark mark) const = 0;
};

}  // namespace kvpool
