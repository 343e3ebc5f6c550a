// A buffer for one-sided communication, like MPI's: it has the same layout on every rank, and each rank can
// write into the others'.
#pragma once

#include "ranks.h"

namespace fp4::peer {

// Places buffers one after another in a window.
struct Layout {
  int64_t bytes = 0;

  int64_t add(int64_t size) {
    const int64_t offset = bytes;
    bytes += round_up(size, 256);
    return offset;
  }
};

// One use is `open`, up to two rounds in which every rank sends to every other and receives from it, and
// `release`. All of it but the rendezvous in `open` is ordered on streams.
class Window {
 public:
  Window(Ranks& ranks, int slot) : ranks_(ranks), slot_(slot) {}

  // Checks that the ranks make the same call, grows if need be, and waits for the last use to end. It throws
  // BufferUnavailable if it can't grow.
  void open(void* stream, const std::string& call, int64_t bytes);
  // Checks that `open` came before, with this size.
  void resume(int64_t bytes) const;
  void release(void* stream);

  char* at(int64_t offset) const { return memory_[ranks_.rank] + offset; }
  void copy(void* stream, void* to, const void* from, int64_t bytes) const;
  // Copies from this rank's window into that of `rank`.
  void put(void* stream, int rank, int64_t to, int64_t from, int64_t bytes);
  // Sends data that the receiver reads once, at the address that `received` gives. A GPU copies it, beside
  // its next GEMM. A CPU has no copy engine, so the receiver reads the sender's window.
  void send(void* stream, int rank, int64_t to, int64_t from, int64_t bytes);
  const char* received(int sender, int64_t to, int64_t from) const;
  // Tells a rank that what was sent to it so far has arrived, and waits for a rank to say so.
  void mark_sent(void* stream, int to_rank, int round);
  void await(void* stream, int from_rank, int round);
  // As the two above, from this rank's copy stream to its own `stream`.
  void mark_own() const { ranks_.transport().mark(slot_); }
  void await_own(void* stream) const { ranks_.transport().join(stream, slot_); }

  int64_t bytes_put() const { return bytes_put_; }

  // On GPUs, all ranks call this together.
  void free_memory();

 private:
  void abandon(void* stream);
  // All ranks call these together.
  void grow(int64_t bytes);
  void allocate(int64_t bytes);

  Ranks& ranks_;
  const int slot_;
  std::vector<char*> memory_;  // each rank's
  int64_t capacity_ = 0, open_bytes_ = -1, bytes_put_ = 0;
  uint32_t uses_ = 0;
  int last_round_ = 0;
};

}  // namespace fp4::peer
