// The ranks of one group as their hosts see each other: notes, flags and failures. No data passes here.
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

// The group can't go on.
struct Failure : std::runtime_error {
  using runtime_error::runtime_error;
};

// Called now and then while the caller's thread waits for a rank. It throws to stop the wait.
inline void (*check_interrupt)() = [] {};

struct Note {
  char text[1024];
  uint64_t digest;  // of the text before it was cut to fit
  MemoryHandle memory;
};

// Each rank writes its own board and reads the others'.
struct Board {
  alignas(64) Flag meetings;
  Note notes[2];  // a rank may post its next note while another still reads this one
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
  Board& board(int of) const { return *static_cast<Board*>(boards_[of]->data()); }

  // One line, which `connect` takes from every rank in order.
  std::string address() const;
  void connect(const std::string& addresses);
  bool is_connected() const { return is_connected_; }
  void set_timeout(double seconds) { timeout_ = seconds; }

  // Waits for the other hosts, not for any device, and raises unless all give the same text.
  std::vector<MemoryHandle> meet(const std::string& text, const MemoryHandle& memory = {});
  // Holds back `stream` until a flag on the board of `owner` has reached the value.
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

  void check_on(const Awaited& awaited, Clock::time_point since, const char* task);
  void watch_queued_waits();

  std::unique_ptr<Transport> transport_;
  std::vector<std::unique_ptr<Segment>> boards_;
  bool is_connected_ = false;
  uint32_t meetings_ = 0;
  std::atomic<double> timeout_;
  std::mutex mutex_;
  std::deque<Awaited> queued_;
};

}  // namespace fp4::peer
