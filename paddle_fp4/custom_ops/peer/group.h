// A communicator, and how an op reaches it.
#pragma once

#include "call.h"
#include "window.h"

namespace fp4::peer {

struct Group {
  Group(int rank, int size, std::unique_ptr<Transport> transport);

  Ranks ranks;
  std::vector<Window> windows;
  std::string next_call;  // in the caller's words, for the ranks to compare
};

// What the three ops share: the options group, ranks, slot, split and phase.
//
// phase=start queues the sends and gives no output. phase=finish, with the same inputs, gives the outputs.
// Between the two, the copies run beside whatever else is computed. The default does both.
class Operation {
 public:
  explicit Operation(const Call& call);

  const int size;
  // Whether each rank's rows get a GEMM of their own. One GEMM of few rows is faster, overlap or not.
  const bool splits;
  bool starts() const { return phase_ != Phase::finish; }
  bool finishes() const { return phase_ != Phase::start; }

  // Calls `start` and `finish` as the phase asks, with the window open. The members below are for them.
  void run(int64_t window_bytes, const std::function<void()>& start, const std::function<void()>& finish);

  int rank() const { return group_->ranks.rank; }
  // The rank `steps` places after this one on the ring. Each step is a permutation, so no link is shared.
  int after(int steps) const { return (rank() + size + steps) % size; }
  Window& window() const { return *window_; }
  void* stream() const { return call_.context().stream; }
  void* fork() const { return group_->ranks.transport().fork(stream()); }

 private:
  enum class Phase { whole, start, finish };

  const Call& call_;
  const Phase phase_;
  Group* group_ = nullptr;
  Window* window_ = nullptr;
};

}  // namespace fp4::peer

// Those that return text give null, or an error's message. A group is never destroyed.
FP4_EXPORT const char* fp4_peer_create(fp4::peer::TransportFactory transport, int rank, int size, int* group,
                                       char* address, int address_bytes);
FP4_EXPORT const char* fp4_peer_connect(int group, const char* addresses);
// Describes the operation that is about to start, and sets how long to wait for a rank.
FP4_EXPORT const char* fp4_peer_announce(int group, const char* call, double timeout);
FP4_EXPORT const char* fp4_peer_drain(int group);
// What made the group unusable, if anything has.
FP4_EXPORT const char* fp4_peer_failure(int group);
FP4_EXPORT const char* fp4_peer_bytes_sent(int group, int64_t* bytes);
