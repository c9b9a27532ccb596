// Works out which calls belong to one request, so that the request counts as one access.
#pragma once

#include <bitset>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kvpool_server/master/native/index/entry.h"
#include "kvpool_server/master/native/index/key_hasher.h"

namespace kvpool {

// A hash of a namespace and a key. It is used where a collision costs only a worse prediction.
using KeyHash = uint64_t;

// The keys of one locate or reserve, as the eviction policy sees them.
struct Access {
  std::vector<KeyHash> keys;
  KeyHash parent = 0;       // Of the first key. 0: none.
  size_t counted_keys = 0;  // So many leading keys belong to a request that is counted already.
  uint32_t now = 0;         // The eviction policy's clock, which counts requests.
};

// Turns locates and reserves into accesses, and keeps the clock that counts requests.
//
// An engine locates a prompt, again and again if the request waits. It then reserves the same keys,
// in chunks that each name a parent, and goes on with the blocks that it generates. Only the first
// locate counts. Keys that are reserved without having been located count too. Calls carry no
// request id, so they are matched by the keys at which they begin and end.
//
// A prompt is "pending" from its locate until a reserve reaches its last key. An agent's get that
// finds every key is a "complete read". No repeat follows it, and often no reserve, so it is never
// pending.
class AccessTracker {
 public:
  explicit AccessTracker(uint64_t seed) : hasher_(seed) {}

  KeyHash hash_of(NamespaceNumber ns, const Key& key) const { return hasher_(ns, key); }

  void advance(uint64_t now_ms) {
    now_ms_ = now_ms;
    if (now_ms >= rotated_ms_ + kGenerationMs) rotate_generations();
  }

  Access on_locate(NamespaceNumber ns, Keys keys, bool is_complete_read) {
    Access access = new_access(ns, keys);
    if (keys.empty()) return access;
    CallBoundary& last = find_or_add(access.keys.back());
    may_end_locate_[access.keys.back() % kFilterBits] = true;
    const bool is_repeat = last.ends_pending_prompt && now_ms_ < last.located_ms + kRepeatMs;
    if (is_repeat) {
      access.counted_keys = keys.size();
    } else {
      count_request(access);
    }
    if (is_complete_read) end_prompt(last);
    last.ends_complete_read = is_complete_read;
    if (is_complete_read) return access;
    CallBoundary& first = find_or_add(access.keys.front());
    if (!last.ends_pending_prompt) ++first.pending_prompts;
    last.ends_pending_prompt = true;
    last.first_key = access.keys.front();
    last.located_ms = now_ms_;
    return access;
  }

  // `is_present(i)` says whether the pool has the i-th key.
  Access on_reserve(NamespaceNumber ns, Keys keys, const std::optional<Key>& parent,
                    auto is_present) {
    Access access = new_access(ns, keys);
    if (keys.empty()) return access;
    if (parent) access.parent = hash_of(ns, *parent);
    const std::optional<size_t> prompt_keys =
        end_pending_prompt(access, parent.has_value(), is_present);
    if (prompt_keys) {
      access.counted_keys = *prompt_keys;
    } else if (continues_request(access, parent.has_value())) {
      access.counted_keys = keys.size();
    } else {
      count_request(access);
      return access;
    }
    find_or_add(access.keys.back()).ends_known_reserve = true;
    return access;
  }

 private:
  // The same locate within this time, with no reserve between, belongs to the same request.
  static constexpr uint64_t kRepeatMs = 5000;
  // Boundaries are kept in two generations. A generation ends at whichever limit comes first.
  static constexpr uint64_t kGenerationMs = 60'000;
  static constexpr size_t kGenerationBoundaries = 1 << 14;
  static constexpr size_t kFilterBits = 1 << 16;

  // What is known of a key at which a recent call began or ended.
  struct CallBoundary {
    uint32_t pending_prompts = 0;     // Those that begin at this key.
    bool ends_known_reserve = false;  // A located request's reserves have come this far.
    bool ends_pending_prompt = false;
    bool ends_complete_read = false;
    KeyHash first_key = 0;    // Of the prompt that ends here.
    uint64_t located_ms = 0;  // When that prompt was last located.
  };

  Access new_access(NamespaceNumber ns, Keys keys) {
    if (recent_.size() >= kGenerationBoundaries) rotate_generations();
    Access access{.keys = std::vector<KeyHash>(keys.size()), .now = request_count_};
    for (size_t i = 0; i < keys.size(); ++i) access.keys[i] = hash_of(ns, keys[i]);
    return access;
  }

  void count_request(Access& access) {
    ++request_count_;
    access.now = request_count_;
  }

  // Ends the longest pending prompt whose last key is one of a reserve's keys, or is their parent.
  // Returns how many of the keys that prompt has, or nothing if there is no such prompt.
  // A complete read counts as one, unless its last block has left the pool since.
  std::optional<size_t> end_pending_prompt(const Access& access, bool has_parent, auto is_present) {
    for (size_t count = access.keys.size(); count > 0; --count) {
      if (!may_end_locate_[access.keys[count - 1] % kFilterBits]) continue;
      CallBoundary* last = find(access.keys[count - 1]);
      if (last &&
          (last->ends_pending_prompt || (last->ends_complete_read && is_present(count - 1)))) {
        end_prompt(*last);
        return count;
      }
    }
    CallBoundary* last = has_parent ? find(access.parent) : nullptr;
    if (!last || !(last->ends_pending_prompt || last->ends_complete_read)) return std::nullopt;
    end_prompt(*last);
    return 0;
  }

  void end_prompt(CallBoundary& last) {
    last.ends_complete_read = false;
    if (!last.ends_pending_prompt) return;
    last.ends_pending_prompt = false;
    CallBoundary* first = find(last.first_key);
    if (first && first->pending_prompts) --first->pending_prompts;
  }

  // Whether a reserve is the next chunk of a located request, or the first of a pending prompt.
  bool continues_request(const Access& access, bool has_parent) {
    const CallBoundary* start = find(has_parent ? access.parent : access.keys.front());
    if (!start) return false;
    return has_parent ? start->ends_known_reserve : start->pending_prompts > 0;
  }

  CallBoundary* find(KeyHash hash) {
    for (auto* generation : {&recent_, &older_}) {
      const auto found = generation->find(hash);
      if (found != generation->end()) return &found->second;
    }
    return nullptr;
  }

  // It moves a boundary of the older generation into the recent one.
  CallBoundary& find_or_add(KeyHash hash) {
    auto handle = older_.extract(hash);
    if (handle) recent_.insert(std::move(handle));
    return recent_[hash];
  }

  void rotate_generations() {
    older_.swap(recent_);
    recent_.clear();
    may_end_locate_.reset();
    for (const auto& [hash, boundary] : older_) {
      if (boundary.ends_pending_prompt || boundary.ends_complete_read) {
        may_end_locate_[hash % kFilterBits] = true;
      }
    }
    rotated_ms_ = now_ms_;
  }

  KeyHasher hasher_;
  uint64_t now_ms_ = 0;
  uint64_t rotated_ms_ = 0;
  uint32_t request_count_ = 0;
  std::unordered_map<KeyHash, CallBoundary> recent_;
  std::unordered_map<KeyHash, CallBoundary> older_;
  // By hash. It spares a reserve the search for nearly all of its keys.
  std::bitset<kFilterBits> may_end_locate_;
};

}  // namespace kvpool
