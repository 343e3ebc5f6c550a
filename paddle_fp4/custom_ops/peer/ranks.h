// Keeps the hosts of one group in step: compares their calls, waits for flags and reports failures. Tensors
// do not pass here, but through a Window.
#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "shared_memory.h"

namespace fp4::peer {

constexpr int kMaxRanks = SumArgs::kMaxParts;

// An error after which the group is unusable. Python sees it as CommError.
struct Failure : std::runtime_error {
  using runtime_error::runtime_error;
};

// A rank could not allocate or map a window. Every rank throws this at the same call, before it has sent
// anything, so all can make that call another way. Operations that are in flight can still finish.
struct BufferUnavailable : std::runtime_error {
  using runtime_error::runtime_error;
};

// Called now and then while the caller's thread waits for a rank. It throws to stop the wait.
inline void (*check_interrupt)() = [] {};

// What a rank posts at a rendezvous.
struct Post {
  char text[1024];
  uint64_t digest;  // of the text before it was cut to fit
  MemoryHandle memory;
  char buffer_error[512];  // empty if there is none
};

// One rank's flags in shared memory. Each rank writes its own block and reads the others'.
struct ControlBlock {
  alignas(64) Flag rendezvous_count;
  Post posts[2];  // a rank may post its next one while another still reads this one
  alignas(64) Flag has_failed;
  char failure[3072];
  alignas(64) Flag sent[kSlots][kMaxRanks];
  alignas(64) Flag released[kSlots];
};

class Ranks {
 public:
  Ranks(int rank, int size, std::unique_ptr<Transport> transport);

  const int rank, size;
  Transport& transport() const { return *transport_; }
  ControlBlock& control_block(int of) const {
    return *static_cast<ControlBlock*>(control_blocks_[of]->data());
  }

  // One line that tells the others where this rank's control block is. `connect` takes all ranks' lines.
  std::string address() const;
  void connect(const std::string& addresses);
  bool is_connected() const { return is_connected_; }
  void set_timeout(double seconds) { timeout_ = seconds; }

  // Waits for the other hosts, not for any device, and fails unless all give the same text. Returns each
  // rank's memory handle, or throws BufferUnavailable if any gives a `buffer_error`.
  std::vector<MemoryHandle> rendezvous(const std::string& text, const MemoryHandle& memory = {},
                                       const std::string& buffer_error = "");
  // Holds back `stream` until a flag in the control block of `owner` has reached the value.
  void wait(void* stream, int owner, const Flag& flag, uint32_t value);

  // After a failure the group is unusable, and the other ranks stop waiting and report it too.
  void record_failure(const std::string& message);
  const char* failure() const;
  // Records the failure, and throws the first that was recorded.
  [[noreturn]] void fail(const std::string& message);

 private:
  using Clock = std::chrono::steady_clock;
  struct Awaited {
    int owner;
    const Flag* flag;
    uint32_t value;
  };

  void check_for_failure(const Awaited& awaited, Clock::time_point since, const char* task);
  void watch_queued_waits();

  std::unique_ptr<Transport> transport_;
  std::vector<std::unique_ptr<Segment>> control_blocks_;
  bool is_connected_ = false;
  uint32_t rendezvous_count_ = 0;
  std::atomic<double> timeout_;
  std::mutex mutex_;
  std::deque<Awaited> queued_;
};

}  // namespace fp4::peer
