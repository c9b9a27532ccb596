// Finds places for the blocks of one call, evicting as needed.
#pragma once

#include <unordered_set>

#include "kvpool_server/master/native/space/tier.h"

namespace kvpool {

enum class Outcome : uint8_t {
  kAbsent, kPresent, kGranted, kStored, kBusy, kNoSpace, kTooLarge, kExpired, kTransferFailed,
  kNoNode, kThrottled, kOverCap
};

// How far a call may go for room.
enum class Force {
  kNone,     // Free space only.
  kGentle,   // Evicts idle blocks from the preferred node, if they are among the coldest.
  kSparing,  // As kUsual, but it takes no block from under a reader.
  kUsual,    // Evicts where that helps, and spares cold blocks on other nodes for a while.
  kInOrder,  // Evicts the coldest, wherever it is.
};

class Placement {
 public:
  // `prefix` is held by the caller. Up to `patience` victims are passed over.
  Placement(Tier& blocks, Force force, size_t patience, std::span<const uint16_t> preferred,
       std::span<const EntryId> prefix)
      : blocks_(blocks), force_(force), patience_(force == Force::kInOrder ? 0 : patience),
        nodes_(blocks.space.ranked(preferred)), prefix_(prefix) {
    if (force == Force::kGentle)
      std::erase_if(nodes_, [&](uint16_t node) { return !std::ranges::count(preferred, node); });
  }
  Placement(const Placement&) = delete;
  ~Placement() { put_back(); }

  Place place;  // The last one found.
  uint64_t evicted_blocks = 0;

  // Evicts the namespace's own blocks until its cap allows one more.
  bool keep_cap(uint32_t name, uint32_t size) {
    const Caps::Share& share = blocks_.caps[name];
    const uint64_t bytes = blocks_.space.footprint(size);
    while (share.cap_bytes && share.bytes + bytes > share.cap_bytes) {
      if (bytes > share.cap_bytes) return false;
      if (!blocks_.caps.victim(name)) put_back();
      const EntryId victim = blocks_.caps.victim(name);
      if (!victim) return false;
      evict(victim);
    }
    return true;
  }

  // kGranted if evicting could make such a block fit; otherwise why not.
  Outcome prospect(uint32_t size) {
    for (uint16_t node : nodes_)
      if (could_fit(node, size)) return Outcome::kGranted;
    for (uint16_t node : nodes_)
      if (size <= blocks_.space.segments[node].allocator.capacity()) return Outcome::kNoSpace;
    return nodes_.empty() ? Outcome::kNoNode : Outcome::kTooLarge;
  }

  bool find(uint32_t size) {
    auto allocate = [&](uint16_t node) { return blocks_.space.allocate(node, size, place); };
    if (std::ranges::any_of(nodes_, allocate)) return true;
    if (force_ == Force::kNone) return false;
    for (bool is_patient = true;;) {
      const EntryId victim = next_victim();
      if (force_ <= Force::kSparing && (!victim || is_leased(victim))) return false;
      if (!victim && set_aside_.empty()) return false;
      if (!victim) {  // What was set aside must go after all: it holds parents that can make room.
        put_back(), is_patient = false;
        continue;
      }
      const uint16_t node = blocks_.index[victim].node;
      const bool helps = could_fit(node, size);
      if (!helps && blocks_.index[victim].state == State::kStored && blocks_.segment_of(victim).is_lent) {
        if (is_patient && set_aside_.size() < patience_) {
          set_aside_.push_back(blocks_.hold(victim));
          continue;
        }
        if (force_ == Force::kGentle) return false;
      }
      blocks_.vain_evictions += !helps;
      if (!helps && blocks_.is_spent()) return false;
      evict(victim);
      if (helps && allocate(node)) return true;
    }
  }

 private:
  bool is_leased(EntryId id) { return blocks_.leases.covers(blocks_.index[id]); }

  // An extra copy goes first, unless it is being read and some block is not.
  EntryId next_victim() {
    const EntryId copy = blocks_.copy_order.coldest();
    if (copy && !is_leased(copy)) return copy;
    const EntryId block = blocks_.eviction->victim();
    return copy && (!block || is_leased(block)) ? copy : block;
  }

  void evict(EntryId id) {
    const bool is_block = blocks_.index[id].state == State::kStored;
    if (is_block && blocks_.segment_of(id).is_lent)
      ++evicted_blocks, ++blocks_.caps[blocks_.index[id].space].evictions;
    is_block ? blocks_.discard(id) : blocks_.lose(id);
  }

  // A small block skips the walk over its prefix, since being wrong costs less than its own size
  // in evictions.
  bool could_fit(uint16_t node, uint64_t size) {
    const Segment& home = blocks_.space.segments[node];
    if (!home.accepts() || (force_ == Force::kGentle && !std::ranges::count(nodes_, node)))
      return false;
    const bool is_large = 1024 * size >= home.allocator.capacity();
    if (is_large && held_bytes_.empty()) count_held_bytes();
    const uint64_t held = is_large ? held_bytes_[node] : 0;
    return size + held <= home.allocator.free_bytes() + home.stored_bytes;
  }

  void count_held_bytes() {
    held_bytes_.resize(blocks_.space.segments.size());
    std::unordered_set<EntryId> seen;
    for (EntryId id : prefix_)
      for (; id && seen.insert(id).second; id = blocks_.index[id].parent)
        if (const Entry& entry = blocks_.index[id]; blocks_.is_hit(id))
          held_bytes_[entry.node] += blocks_.space.footprint(entry.size);
  }

  void put_back() {
    for (; !set_aside_.empty(); set_aside_.pop_back()) blocks_.let_go(set_aside_.back());
  }

  Tier& blocks_;
  const Force force_;
  const size_t patience_;
  std::vector<uint16_t> nodes_;  // Those that may take a block, best first.
  std::span<const EntryId> prefix_;
  std::vector<uint64_t> held_bytes_;  // By node: the call's own prefix. Empty until needed.
  std::vector<EntryId> set_aside_;    // Victims on nodes where evicting would not help.
};

}  // namespace kvpool
