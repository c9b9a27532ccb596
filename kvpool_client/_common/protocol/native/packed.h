// Converts between C++ arrays and Python bytes that hold their elements end to end.
#pragma once

#include <nanobind/nanobind.h>

#include <span>
#include <stdexcept>
#include <vector>

#include "ticket.h"

namespace kvpool {

// The number of elements in `data`. Throws std::invalid_argument if the last is incomplete.
template <class T>
size_t packed_count(const nanobind::bytes& data) {
  if (data.size() % sizeof(T)) throw std::invalid_argument("a packed field has a partial element");
  return data.size() / sizeof(T);
}

// The keys in `data`, without a copy. The span is valid for as long as `data` lives.
inline std::span<const Key> view_keys(const nanobind::bytes& data) {
  return {static_cast<const Key*>(data.data()), packed_count<Key>(data)};
}

template <class T>
std::vector<T> unpack(const nanobind::bytes& data) {
  std::vector<T> items(packed_count<T>(data));
  if (!items.empty()) std::memcpy(items.data(), data.data(), data.size());
  return items;
}

template <class T>
nanobind::bytes pack(const std::vector<T>& items) {
  return nanobind::bytes(items.data(), items.size() * sizeof(T));
}

}  // namespace kvpool
