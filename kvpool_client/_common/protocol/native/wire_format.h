// The messages and constants of a node's data protocols, which ../wire.py describes.
//
// This is their only definition: module.cpp exports them, and the node reads them from there. Each
// kFormat is its struct in the notation of Python's `struct` module.
#pragma once

#include "ticket.h"

namespace kvpool::wire {

constexpr char kMagic[3] = {'K', 'V', '1'};
constexpr char kRead = 'R';
constexpr char kWrite = 'W';
constexpr char kAccepted = 'Y';

// Zeros pad each message to a multiple of this.
constexpr size_t kAlignmentBytes = 64;
// The most ranges in a request, or in one answer on a disk's Unix socket.
constexpr uint64_t kMaxRanges = 1 << 20;

// An idle TCP connection is probed at this interval, and ends after this many unanswered probes.
constexpr int kKeepAliveIntervalS = 5;
constexpr int kKeepAliveProbes = 4;

// The start of a request. Its ranges follow, each an Extent.
struct RequestHeader {
  static constexpr const char* kFormat = "<3scIQ";

  char magic[3] = {kMagic[0], kMagic[1], kMagic[2]};
  char operation = 0;  // kRead or kWrite.
  uint32_t range_count = 0;
  uint64_t segment_id = 0;
};
static_assert(sizeof(RequestHeader) == 16);

constexpr const char* kRangeFormat = "<QQ";
static_assert(sizeof(Extent) == 16);

// The first message on a node's Unix socket. The descriptor of a file to map is attached to it.
struct SegmentHandshake {
  static constexpr const char* kFormat = "<QQ";

  uint64_t segment_id = 0;
  uint64_t file_bytes = 0;
};
static_assert(sizeof(SegmentHandshake) == 16);

}  // namespace kvpool::wire
