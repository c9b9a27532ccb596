// The interface that a tier uses to choose which block to evict.
#pragma once

#include <cstdint>

#include "kvpool_server/master/native/eviction/access_tracker.h"
#include "kvpool_server/master/native/index/entry.h"

namespace kvpool {

// When a block was last accessed, and its class then. A block's rank depends on nothing else.
// Times and ages in this folder are counted in requests, as AccessTracker tells them apart.
struct AccessStamp {
  static constexpr uint32_t kMaxAge = (1 << 24) - 1;

  uint32_t accessed_at : 24;  // It wraps round.
  uint32_t reuse_class : 8;   // A ReuseClass's number under the adaptive policy, and 0 under LRU.

  static AccessStamp at(uint32_t now, uint8_t reuse_class) { return {now & kMaxAge, reuse_class}; }
  bool operator==(const AccessStamp&) const = default;
  uint32_t age(uint32_t now) const { return (now - accessed_at) & kMaxAge; }
};

// An eviction policy, which chooses a victim in each segment. A block is of no use without its
// ancestors, so a victim has no references, and so no children. It is leased if the policy finds no
// other. Its reader then sees a miss, whereas refusing would let readers starve every put.
class Evictor {
 public:
  virtual ~Evictor() = default;

  // Called before the slot's first block.
  virtual void add_segment(SegmentSlot slot) = 0;

  // Called for each locate and reserve, before it changes anything.
  virtual void observe(const Access& access) = 0;

  // These four take a stored entry.
  virtual void touch(EntryId id) = 0;            // It was committed, located or reserved again.
  virtual void on_referenced(EntryId id) = 0;    // Its ref_count has left zero.
  virtual void on_unreferenced(EntryId id) = 0;  // Its ref_count has reached zero.
  virtual void remove(EntryId id) = 0;

  // The segment's next block to evict. Returns kNoEntry if all have references.
  virtual EntryId victim(SegmentSlot slot) = 0;

  // What it costs to evict a victim, for comparing segments. Only differences have a meaning. A
  // difference of 1 is the most that keeping a prompt on its writer's host is worth.
  virtual float cost(EntryId victim) = 0;

  // These two let MissRatioCurve's simulated pools evict in the same order. They give the stamp of
  // a key that has just been observed, and the rank that a stamp has now. The lowest leaves first.
  virtual AccessStamp stamp(KeyHash hash) = 0;
  virtual float rank(AccessStamp stamp) const = 0;
};

}  // namespace kvpool
