// What the fused schedules ask of a device: memory that other ranks can write, and ordered copies.
//
// A transport may run each call at once or queue it on a stream. The schedules never deadlock when run at
// once, and so neither do they on a GPU that serialises its streams.
#pragma once

#include <atomic>
#include <functional>

#include "kernels.h"

namespace fp4::peer {

// A counter in host memory that every rank has mapped. It has one writer, and it wraps around.
using Flag = std::atomic<uint32_t>;
static_assert(sizeof(Flag) == 4 && Flag::is_always_lock_free);

inline bool has_reached(const Flag& flag, uint32_t value) { return int32_t(flag.load() - value) >= 0; }

// How many operations may be started and not yet finished.
constexpr int kSlots = 8;

// Lets another process map an allocation.
struct MemoryHandle {
  char bytes[64];
};

class Transport {
 public:
  virtual ~Transport() = default;

  virtual void* allocate(int64_t bytes, MemoryHandle& handle) = 0;
  virtual void free(void* memory) = 0;
  virtual void* map(const MemoryHandle& handle) = 0;
  virtual void unmap(void* memory) = 0;
  // Called once for each region that holds flags.
  virtual void add_flags(void* memory, int64_t bytes) = 0;

  virtual bool queues_work() const = 0;
  // Returns the stream for copies, ordered after what `stream` holds so far.
  virtual void* fork(void* stream) = 0;
  // Orders `stream` after what the copy stream held at the last `mark` of this slot. Flags alone may deadlock
  // two streams of one process, since CUDA does not see that one waits for the other.
  virtual void mark(int slot) = 0;
  virtual void join(void* stream, int slot) = 0;
  virtual void copy(void* stream, void* to, const void* from, int64_t bytes) = 0;
  virtual void signal(void* stream, Flag& flag, uint32_t value) = 0;
  // A transport that blocks calls `check` now and then, which throws if the flag will never get there.
  virtual void wait(void* stream, const Flag& flag, uint32_t value, const std::function<void()>& check) = 0;
  // Blocks until all queued work is done.
  virtual void drain() = 0;
};

Transport* cpu_transport();

}  // namespace fp4::peer

// In the CUDA library. It serves the calling thread's current GPU.
FP4_EXPORT fp4::peer::Transport* fp4_peer_cuda_transport();
