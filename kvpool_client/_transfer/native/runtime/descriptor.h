// An open file descriptor.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace kvpool {

// The owner of a file descriptor, which it closes in its destructor.
class Descriptor {
 public:
  // Takes what a system call returned, and throws if that was an error.
  Descriptor(int fd, const char* call) : fd(fd) {
    if (fd < 0) throw std::system_error(errno, std::generic_category(), call);
  }
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { close(fd); }

  const int fd;
};

}  // namespace kvpool
