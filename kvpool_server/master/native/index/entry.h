// An entry is the master's record of one block.
#pragma once

#include <cstdint>
#include <span>

#include "kvpool_client/_common/protocol/native/ticket.h"

namespace kvpool {

using Keys = std::span<const Key>;

// A segment's number. The wire format calls it `node`.
using SegmentSlot = uint16_t;
using SegmentSlots = std::span<const SegmentSlot>;

// The short form of a namespace id, which NamespaceRegistry assigns. Its variables are called `ns`.
using NamespaceNumber = uint32_t;

// An entry's position in its tier's Index. kNoEntry is false in a condition. It can be read like
// any other id, and its entry is always kUnused.
using EntryId = uint32_t;
constexpr EntryId kNoEntry = 0;

// A label's number in the LabelTable.
using LabelId = uint32_t;
constexpr LabelId kMaxLabels = 1 << 26;

// Once a block's count of suppliers has reached this, it stays there.
constexpr uint8_t kManySuppliers = 62;
constexpr uint8_t kUnknownSuppliers = 63;  // For a block from a ledger, which has no count.

// A block's read level is its number of locates, up to this. Each level above stands for twice as
// many as the one below, and is reached by chance.
constexpr uint8_t kExactReadLevels = 16;
constexpr uint8_t kMaxReadLevel = 31;

inline uint64_t reads_at_level(uint8_t level) {
  return level <= kExactReadLevels ? level
                                   : uint64_t(kExactReadLevels) << (level - kExactReadLevels);
}

// The short form of a host's number. A few hosts share each tag, which costs at most a needless
// copy.
using HostTag = uint8_t;
constexpr HostTag kNoHost = 0;
constexpr HostTag kManyHosts = 255;

inline HostTag tag_of_host(uint32_t host) { return 1 + host % (kManyHosts - 1); }

enum class EntryState : uint8_t {
  kUnused,       // The id is free.
  kPlaceholder,  // A key with no bytes. It stays to link its children to their ancestors.
  kReplica,      // An extra place of the stored block that `parent` names. No key finds it.
  kWriting,      // Reserved, and not committed yet.
  kStored,       // Committed. The place in this entry is the block's primary place.
};

enum class CopyState : uint8_t { kNone, kQueued, kRunning };

// One block's key, parent, write id and place. Only Tier, and the classes that it owns, change one.
struct Entry {
  Key key;
  NamespaceNumber ns;
  SegmentSlot slot;
  EntryState state : 3;
  uint8_t read_level : 5;
  uint8_t is_in_list : 1;  // Belongs to EntryList.
  uint8_t has_replicas : 1;
  uint8_t is_recovered : 1;  // It came from a segment's inventory.
  CopyState copy_state : 2;  // Of its copy to the other tier.
  uint8_t remote_reads : 2;  // Recent reads from other hosts.
  uint8_t is_backup : 1;     // For a replica: it is a backup. For a block: it has one.
  uint64_t write_id;
  uint64_t offset : 56;    // SegmentSet::kScattered if the block has several extents.
  uint64_t user_host : 8;  // The one host that has written or read the block. See HostTag.
  uint32_t size;
  EntryId parent;  // Set once, and never so that a chain forms a cycle.
  // One reference for each child, one if the block is retained, and one if the running call names
  // this entry. An entry that has a reference is not evicted.
  uint32_t ref_count;
  union {
    EntryId older;         // Belongs to EntryList.
    uint32_t leaf_number;  // Belongs to LeafSampler.
  };
  EntryId newer;     // Belongs to EntryList.
  uint32_t used_at;  // The tier's count of calls when this place was last touched. It wraps round.
  union {
    uint32_t reservation;     // While kWriting.
    uint32_t lease_end_tick;  // While kStored or kReplica.
  };
  LabelId label : 26;           // 0 unless it is kWriting or kStored.
  uint32_t supplier_count : 6;  // The requests that have supplied it, less those that were purged.

  bool is_writing_or_stored() const { return state >= EntryState::kWriting; }
  bool has_place() const { return state >= EntryState::kReplica; }
};
static_assert(sizeof(Entry) == 88);

}  // namespace kvpool
