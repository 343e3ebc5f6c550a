// Memory and flags shared by the processes of one host.
#pragma once

#include <sys/types.h>

#include <string>

#include "transport.h"

namespace fp4::peer {

struct SegmentAddress {
  pid_t process;
  int descriptor;
  uint64_t token;  // tells the segment from whatever else a process with that number has open
};

// A segment has no name in any file system, so the kernel frees it with its last process, however that
// ends. Others reach it through the owner's /proc/PID/fd, which only the same user may open.
class Segment {
 public:
  explicit Segment(int64_t bytes);
  explicit Segment(const SegmentAddress& address);
  Segment(const Segment&) = delete;
  ~Segment();

  void* data() const { return data_; }
  const SegmentAddress& address() const { return address_; }

 private:
  void map(int descriptor);

  SegmentAddress address_;
  bool is_owner_;
  void* data_ = nullptr;
  int64_t bytes_ = 0;
};

// Equal for two processes if and only if they run under one kernel and number processes alike.
std::string host_identity();
bool is_running(pid_t process);

void raise_flag(Flag& flag, uint32_t value);
// Calls `check` about 50 times a second until the flag has reached the value.
void wait_for_flag(const Flag& flag, uint32_t value, const std::function<void()>& check);

}  // namespace fp4::peer
