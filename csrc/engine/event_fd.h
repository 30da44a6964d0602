// An eventfd, through which an event loop waits for the engine.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace tiercel {

class EventFd {
 public:
  EventFd() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  EventFd(const EventFd&) = delete;
  ~EventFd() { close(descriptor_); }

  int get_file_descriptor() const { return descriptor_; }
  void set() { eventfd_write(descriptor_, 1); }
  void clear() {
    eventfd_t count;
    eventfd_read(descriptor_, &count);
  }

 private:
  const int descriptor_;
};

}  // namespace tiercel
