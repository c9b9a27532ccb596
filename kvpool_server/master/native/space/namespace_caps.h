// What each namespace holds, and for one with a cap, which of its own blocks makes way next.
#pragma once

#include "kvpool_server/master/native/index/recency.h"

namespace kvpool {

class Caps {
 public:
  struct Share {
    uint64_t blocks = 0, bytes = 0;  // Unfinished blocks included, extra copies not.
    uint64_t cap_bytes = 0;          // 0: none.
    uint64_t evictions = 0;          // Since they were last taken.
    std::unique_ptr<Recency> order;  // Only with a cap.
  };

  explicit Caps(Index& index) : index_(index) {}

  Share& operator[](uint32_t space) {
    if (space >= shares_.size()) shares_.resize(space + 1);
    return shares_[space];
  }

  // Blocks that are stored already must then be included.
  void set(uint32_t space, uint64_t cap_bytes) {
    (*this)[space].cap_bytes = cap_bytes;
    shares_[space].order = cap_bytes ? std::make_unique<Recency>() : nullptr;
  }

  // These three are about stored entries.
  void touch(EntryId id) { tell(&Recency::touch, id); }
  void include(EntryId id) { tell(&Recency::include, id); }
  void remove(EntryId id) { tell(&Recency::remove, id); }

  // As in Lru, a held block steps out of the order until it is let go.
  EntryId victim(uint32_t space) {
    Recency& order = *shares_[space].order;
    while (order.coldest() && index_[order.coldest()].holds) order.remove(order.coldest());
    return order.coldest();
  }

 private:
  void tell(void (Recency::*method)(EntryId), EntryId id) {
    if (Recency* order = shares_[index_[id].space].order.get()) (order->*method)(id);
  }

  Index& index_;
  std::vector<Share> shares_;
};

}  // namespace kvpool
