// Checks the master's index against a plain map, through enough keys to split shards and to fill
// several of the arena's regions.

#include "kvpool_server/master/native/index/index.h"

#include <cstdio>
#include <cstring>
#include <random>
#include <unordered_map>

#include "tests/native/check.h"

using namespace kvpool;

namespace {

constexpr uint64_t kKeys = 300'000;

NamespaceNumber namespace_of(uint64_t number) { return number % 2; }

// Each key is in both namespaces.
Key key_of(uint64_t number) {
  Key key{};
  const uint64_t half = number / 2;
  std::memcpy(&key, &half, sizeof half);
  return key;
}

}  // namespace

int main() {
  Index index(1);
  std::unordered_map<uint64_t, EntryId> expected;
  std::mt19937_64 random(1);
  for (size_t step = 0; step < 3 * kKeys; ++step) {
    const uint64_t number = random() % kKeys;
    const auto known = expected.find(number);
    if (known != expected.end() && random() % 3 == 0) {
      index.erase(known->second);
      expected.erase(known);
      continue;
    }
    const auto [id, is_new] = index.find_or_insert(namespace_of(number), key_of(number));
    CHECK(is_new == (known == expected.end()));
    CHECK(is_new || id == known->second);
    CHECK(index[id].write_id == (is_new ? 0 : number));
    index[id].write_id = number;
    expected[number] = id;
  }
  CHECK(index.size() == expected.size());
  for (NamespaceNumber ns : {0, 1}) {
    std::vector<Key> keys;
    for (uint64_t number = ns; number < kKeys; number += 2) keys.push_back(key_of(number));
    const std::vector<EntryId> ids = index.find_all(ns, keys);
    for (size_t i = 0; i < ids.size(); ++i) {
      const auto known = expected.find(2 * i + ns);
      CHECK(ids[i] == (known == expected.end() ? kNoEntry : known->second));
    }
  }
  std::puts("passed");
}
