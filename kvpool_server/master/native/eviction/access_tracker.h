// Works out which calls belong to one request, so that the request counts as one use.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "kvpool_client/_common/protocol/native/ticket.h"

namespace kvpool {

// Stands for a namespace and key where a collision costs only a worse guess.
using Print = uint64_t;

// The keys of one locate or reserve.
struct Use {
  std::vector<Print> prints;
  Print parent = 0;      // 0: none.
  size_t first_new = 0;  // The keys before it belong to a request that is counted already.
  uint32_t now = 0;      // The clock of eviction, which counts requests.
};

// An engine locates a prompt, again and again if the request waits. It then reserves the same
// keys, in chunks that each name a parent, and goes on with the blocks that it generates. Only the
// first locate is a use. Keys that are reserved without having been located are one too.
class Uses {
 public:
  explicit Uses(uint64_t seed) : seed_(seed) {}

  Print print(uint32_t space, const Key& key) const {
    uint64_t sum = seed_ + space;
    for (int i = 0; i < 4; ++i) sum = (std::rotl(sum, 29) ^ key.word(i)) * 0x9e3779b97f4a7c15;
    return mix(sum);
  }

  void advance(uint64_t now_ms) {
    now_ms_ = now_ms;
    if (now_ms >= turned_ms_ + kKeptMs) turn_over();
  }

  Use locate(uint32_t space, std::span<const Key> keys) {
    Use use = begin(space, keys);
    if (keys.empty()) return use;
    Note& last = note(use.prints.back());
    if (last.is_open && now_ms_ < last.located_ms + kRepeatMs)
      use.first_new = keys.size();
    else
      use.now = ++now_;
    Note& first = note(use.prints[0]);
    first.open_prompts += !last.is_open;
    last.is_open = true, last.first = use.prints[0], last.located_ms = now_ms_;
    return use;
  }

  Use reserve(uint32_t space, std::span<const Key> keys, const Key* parent) {
    Use use = begin(space, keys);
    if (keys.empty()) return use;
    if (parent) use.parent = print(space, *parent);
    size_t located = keys.size();
    while (located && !close(use.prints[located - 1])) --located;
    if (located || (parent && close(use.parent))) {
      use.first_new = located;
    } else if (const Note* known = find(parent ? use.parent : use.prints[0]);
               known && (parent ? known->is_followed : known->open_prompts)) {
      use.first_new = keys.size();
    } else {
      use.now = ++now_;
      return use;
    }
    note(use.prints.back()).is_followed = true;
    return use;
  }

 private:
  static constexpr uint64_t kRepeatMs = 5000, kKeptMs = 60'000;
  static constexpr size_t kKeptNotes = 1 << 14;

  // What is known of a key at which a recent call began or ended.
  struct Note {
    uint32_t open_prompts = 0;  // Located prompts that begin here, and are not reserved in full.
    bool is_followed = false;   // A located request's reserves have come this far.
    bool is_open = false;       // A located prompt ends here. The rest is about that prompt.
    Print first = 0;
    uint64_t located_ms = 0;
  };

  Use begin(uint32_t space, std::span<const Key> keys) {
    if (recent_.size() >= kKeptNotes) turn_over();
    Use use{std::vector<Print>(keys.size()), 0, 0, now_};
    for (size_t i = 0; i < keys.size(); ++i) use.prints[i] = print(space, keys[i]);
    return use;
  }

  // Whether a located prompt ended at this key.
  bool close(Print print) {
    Note* last = find(print);
    if (!last || !last->is_open) return false;
    last->is_open = false;
    if (Note* first = find(last->first); first && first->open_prompts) --first->open_prompts;
    return true;
  }

  Note* find(Print print) {
    for (auto* notes : {&recent_, &older_})
      if (auto found = notes->find(print); found != notes->end()) return &found->second;
    return nullptr;
  }

  Note& note(Print print) {
    if (auto node = older_.extract(print)) recent_.insert(std::move(node));
    return recent_[print];
  }

  void turn_over() {
    older_.swap(recent_);
    recent_.clear();
    turned_ms_ = now_ms_;
  }

  uint64_t seed_, now_ms_ = 0, turned_ms_ = 0;
  uint32_t now_ = 0;
  std::unordered_map<Print, Note> recent_, older_;
};

}  // namespace kvpool
