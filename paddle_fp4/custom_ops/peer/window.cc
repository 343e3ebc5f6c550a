#include "window.h"

#include <algorithm>

namespace fp4::peer {
namespace {

// Empty if `action` succeeds.
std::string error_of(const std::function<void()>& action) {
  try {
    action();
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace

void Window::open(void* stream, const std::string& call, int64_t bytes) {
  if (open_bytes_ >= 0) abandon(stream);
  ranks_.rendezvous(call + " (" + std::to_string(bytes) + " bytes in slot " + std::to_string(slot_) + ")");
  // A rank releases a window after it has read all that it was sent. So once all have, nothing reads or
  // writes the window on any of them.
  for (int rank = 0; rank < ranks_.size; ++rank) {
    ranks_.wait(stream, rank, ranks_.control_block(rank).released[slot_], uses_);
  }
  if (bytes > capacity_ || memory_.empty()) grow(bytes);
  open_bytes_ = bytes;
  ++uses_;
}

// The caller met an error between an operation's start and its finish. The ranks have sent all the same, so
// once that has arrived the window is as free as after a finish.
void Window::abandon(void* stream) {
  for (int rank = 0; rank < ranks_.size; ++rank) {
    if (rank != ranks_.rank) await(stream, rank, last_round_);
  }
  mark_own();
  await_own(stream);
  release(stream);
}

void Window::grow(int64_t bytes) {
  // By half at least, so that slowly growing shapes stop the device only a few times.
  const int64_t capacity = round_up(std::max({bytes, capacity_ + capacity_ / 2, int64_t(1)}), 2 << 20);
  free_memory();
  try {
    allocate(capacity);
  } catch (const BufferUnavailable&) {
    free_memory();
    throw;
  }
}

void Window::allocate(int64_t bytes) {
  Transport& transport = ranks_.transport();
  memory_.assign(ranks_.size, nullptr);
  MemoryHandle handle{};
  const std::string allocation_error =
      error_of([&] { memory_[ranks_.rank] = static_cast<char*>(transport.allocate(bytes, handle)); });
  const std::vector<MemoryHandle> handles = ranks_.rendezvous("allocated", handle, allocation_error);
  const std::string mapping_error = error_of([&] {
    for (int rank = 0; rank < ranks_.size; ++rank) {
      if (rank != ranks_.rank) memory_[rank] = static_cast<char*>(transport.map(handles[rank]));
    }
  });
  // No rank may queue a wait for one that has failed to map.
  ranks_.rendezvous("mapped", {}, mapping_error);
  capacity_ = bytes;
}

void Window::free_memory() {
  if (memory_.empty()) return;
  Transport& transport = ranks_.transport();
  transport.drain();
  for (int rank = 0; rank < ranks_.size; ++rank) {
    if (rank != ranks_.rank && memory_[rank]) transport.unmap(memory_[rank]);
  }
  // Shared memory lasts while any rank has it mapped, but a GPU's buffer must outlive its mappings.
  if (transport.queues_work()) ranks_.rendezvous("unmapped");
  if (memory_[ranks_.rank]) transport.free(memory_[ranks_.rank]);
  memory_.clear();
  capacity_ = 0;
}

void Window::resume(int64_t bytes) const {
  if (bytes != open_bytes_) throw std::logic_error("this operation was not started in this slot");
}

void Window::release(void* stream) {
  ranks_.transport().signal(stream, ranks_.control_block(ranks_.rank).released[slot_], uses_);
  open_bytes_ = -1;
}

void Window::copy(void* stream, void* to, const void* from, int64_t bytes) const {
  if (bytes > 0) ranks_.transport().copy(stream, to, from, bytes);
}

void Window::put(void* stream, int rank, int64_t to, int64_t from, int64_t bytes) {
  copy(stream, memory_[rank] + to, at(from), bytes);
  bytes_put_ += bytes;
}

void Window::send(void* stream, int rank, int64_t to, int64_t from, int64_t bytes) {
  if (ranks_.transport().queues_work()) return put(stream, rank, to, from, bytes);
  bytes_put_ += bytes;
}

const char* Window::received(int sender, int64_t to, int64_t from) const {
  return ranks_.transport().queues_work() && sender != ranks_.rank ? at(to) : memory_[sender] + from;
}

void Window::mark_sent(void* stream, int to_rank, int round) {
  last_round_ = round;
  ranks_.transport().signal(stream, ranks_.control_block(ranks_.rank).sent[slot_][to_rank],
                            2 * uses_ + round);
}

void Window::await(void* stream, int from_rank, int round) {
  ranks_.wait(stream, from_rank, ranks_.control_block(from_rank).sent[slot_][ranks_.rank], 2 * uses_ + round);
}

}  // namespace fp4::peer
