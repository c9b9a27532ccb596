// Counts the fields of a serialised protobuf message, without building it.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace kvpool {

// For each message type, by field number: the type of each field that is itself a message. A type
// is its position in this list.
using MessageTypes = std::vector<std::map<uint64_t, size_t>>;

// Removes and returns the varint at the start of `bytes`.
inline uint64_t take_varint(std::span<const uint8_t>& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const uint8_t byte = bytes.front();
    bytes = bytes.subspan(1);
    value |= uint64_t(byte & 0x7f) << shift;
    if (byte < 0x80) break;
  }
  return value;
}

// Counts each occurrence of a field, in nested messages too, and stops once it is past `limit`. It
// ends at malformed bytes, which a parser will refuse. No type may contain itself.
inline size_t count_fields(std::span<const uint8_t> bytes, const MessageTypes& types, size_t type,
                           size_t limit) {
  enum WireType { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
  size_t count = 0;
  while (!bytes.empty() && count <= limit) {
    const uint64_t tag = take_varint(bytes);
    const int wire_type = tag & 7;
    uint64_t size = wire_type == kFixed64 ? 8 : wire_type == kFixed32 ? 4 : 0;
    if (wire_type == kVarint) take_varint(bytes);
    if (wire_type == kDelimited) size = take_varint(bytes);
    if (size > bytes.size()) break;
    const auto nested = types[type].find(tag >> 3);
    if (wire_type == kDelimited && nested != types[type].end())
      count += count_fields(bytes.first(size), types, nested->second, limit - count);
    ++count;
    bytes = bytes.subspan(size);
  }
  return count;
}

}  // namespace kvpool
