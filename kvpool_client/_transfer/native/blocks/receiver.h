// The last step of a get into host memory, for bytes that arrive as a stream.
#pragma once

#include "transfer.h"

namespace kvpool {

// The consumer of a task's stream: its parts and then their checksums, in pieces of any size. It
// copies the parts to the caller's memory, and takes the checksums of the very bytes that it
// copies.
class Receiver {
 public:
  explicit Receiver(Task task) : task_(task) {
    for_each_part(task.slices, [&](size_t row, size_t part) {
      task.transfer.for_each_piece(row, part, [&](uint8_t* to, uint64_t size) {
        pieces_.push_back({to, size, checksums_.size()});
      });
      checksums_.push_back(task.transfer.new_checksum(row, part));
    });
  }

  void receive(const uint8_t* from, uint64_t size) {
    while (size && next_ < pieces_.size()) {
      Piece& piece = pieces_[next_];
      const uint64_t count = std::min(size, piece.size);
      checksums_[piece.part].copy(piece.to, from, count);
      piece.to += count;
      piece.size -= count;
      from += count;
      size -= count;
      if (!piece.size) ++next_;
    }
    stored_.insert(stored_.end(), from, from + size);
    publish_copies();  // The next bytes may be received by another thread.
  }

  // Marks each block whose checksum differs as corrupt. Call it once every byte has been received.
  void verify() {
    std::vector<uint64_t> values;
    for (const Checksum& checksum : checksums_) values.push_back(checksum.value());
    task_.transfer.verify(task_.slices, values, stored_.data());
  }

 private:
  // The range of the caller's memory that a piece has yet to receive.
  struct Piece {
    uint8_t* to;
    uint64_t size;
    size_t part;
  };

  Task task_;
  std::vector<Piece> pieces_;
  size_t next_ = 0;
  std::vector<Checksum> checksums_;
  std::vector<uint8_t> stored_;  // The bytes after the parts, which begin with their checksums.
};

}  // namespace kvpool
