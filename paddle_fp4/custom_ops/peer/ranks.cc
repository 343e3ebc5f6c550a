#include "ranks.h"

#include <unistd.h>

#include <cstdio>
#include <sstream>
#include <thread>

namespace fp4::peer {
namespace {

constexpr int64_t kControlBlockBytes =
    round_up(sizeof(ControlBlock), 1 << 16);  // whole pages, which CUDA registers

std::string name(int rank) { return "rank " + std::to_string(rank); }

}  // namespace

Ranks::Ranks(int rank, int size, std::unique_ptr<Transport> transport)
    : rank(rank), size(size), transport_(std::move(transport)), timeout_(0) {
  if (size > kMaxRanks) {
    throw std::invalid_argument("peer memory serves up to 16 ranks, not " + std::to_string(size));
  }
  if (rank < 0 || rank >= size) throw std::invalid_argument(name(rank) + " is not in the group");
  control_blocks_.resize(size);
  control_blocks_[rank] = std::make_unique<Segment>(kControlBlockBytes);
}

std::string Ranks::address() const {
  const SegmentAddress& own = control_blocks_[rank]->address();
  std::ostringstream line;
  line << host_identity() << ' ' << own.process << ' ' << own.descriptor << ' ' << own.token;
  return line.str();
}

void Ranks::connect(const std::string& addresses) {
  std::istringstream lines(addresses);
  for (int other = 0; other < size; ++other) {
    std::string host;
    SegmentAddress address;
    if (!(lines >> host >> address.process >> address.descriptor >> address.token)) {
      throw std::invalid_argument("the address of " + name(other) + " is malformed");
    }
    if (host != host_identity()) {
      throw std::runtime_error(name(rank) + " and " + name(other) +
                               " are on different hosts or in different containers");
    }
    if (other != rank) control_blocks_[other] = std::make_unique<Segment>(address);
    transport_->add_flags(control_blocks_[other]->data(), kControlBlockBytes);
  }
  is_connected_ = true;
  // A group lives as long as its process.
  if (transport_->queues_work()) std::thread(&Ranks::watch_queued_waits, this).detach();
}

std::vector<MemoryHandle> Ranks::rendezvous(const std::string& text, const MemoryHandle& memory,
                                            const std::string& buffer_error) {
  const uint32_t turn = ++rendezvous_count_ % 2;
  Post& own = control_block(rank).posts[turn];
  snprintf(own.text, sizeof own.text, "%s", text.c_str());
  own.digest = std::hash<std::string>()(text);
  own.memory = memory;
  snprintf(own.buffer_error, sizeof own.buffer_error, "%s", buffer_error.c_str());
  raise_flag(control_block(rank).rendezvous_count, rendezvous_count_);

  const auto since = Clock::now();
  std::vector<MemoryHandle> handles;
  std::string first_error;
  for (int other = 0; other < size; ++other) {
    const Awaited awaited{other, &control_block(other).rendezvous_count, rendezvous_count_};
    wait_for_flag(*awaited.flag, awaited.value, [&] {
      check_interrupt();
      check_for_failure(awaited, since, "make this call");
    });
    const Post& first = control_block(0).posts[turn];
    const Post& post = control_block(other).posts[turn];
    if (post.digest != first.digest) {
      fail(
          "The ranks of a group must make the same call, with the same backend, recipe and shapes.\n"
          "  rank 0: " +
          std::string(first.text) + "\n  " + name(other) + ": " + post.text);
    }
    handles.push_back(post.memory);
    if (first_error.empty() && post.buffer_error[0]) first_error = name(other) + ": " + post.buffer_error;
  }
  if (!first_error.empty()) throw BufferUnavailable(first_error);
  return handles;
}

void Ranks::wait(void* stream, int owner, const Flag& flag, uint32_t value) {
  const Awaited awaited{owner, &flag, value};
  const auto since = Clock::now();
  transport_->wait(stream, flag, value, [&] {
    check_interrupt();
    check_for_failure(awaited, since, "do its part of this call");
  });
  if (!transport_->queues_work()) return;
  const std::lock_guard<std::mutex> lock(mutex_);
  queued_.push_back(awaited);
}

void Ranks::check_for_failure(const Awaited& awaited, Clock::time_point since, const char* task) {
  std::ostringstream cause;
  int failed = 0;
  while (failed < size && !control_block(failed).has_failed) ++failed;
  const pid_t process = control_blocks_[awaited.owner]->address().process;
  if (failed < size) {
    cause << control_block(failed).failure;
  } else if (!is_running(process)) {
    cause << "Rank " << awaited.owner << " of the group (process " << process << ") has died.";
  } else if (std::chrono::duration<double>(Clock::now() - since).count() > timeout_) {
    cause << "Rank " << awaited.owner << " of the group did not " << task << " within " << timeout_
          << " s (FLAGS_FP4_COMM_TIMEOUT). It is stuck, has skipped the call, or uses another backend.";
  }
  // Read last: a rank may raise its flag and end between two looks.
  if (cause.tellp() > 0 && !has_reached(*awaited.flag, awaited.value)) fail(cause.str());
}

// A stream that waits for a dead rank would hang the host in its next synchronisation, where nothing can
// raise. Letting the stream go on would hand out wrong numbers, so the process ends.
void Ranks::watch_queued_waits() {
  for (auto since = Clock::now();; std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    std::unique_lock<std::mutex> lock(mutex_);
    const size_t before = queued_.size();
    while (!queued_.empty() && has_reached(*queued_.front().flag, queued_.front().value)) queued_.pop_front();
    if (queued_.empty() || queued_.size() < before) {
      since = Clock::now();
      continue;
    }
    const Awaited oldest = queued_.front();
    lock.unlock();
    try {
      check_for_failure(oldest, since, "do its part of a queued call");
    } catch (const std::exception& error) {
      fprintf(stderr, "paddle_fp4: %s Work queued on the GPU can't finish, so this process ends.\n",
              error.what());
      _exit(1);
    }
  }
}

void Ranks::record_failure(const std::string& message) {
  const std::lock_guard<std::mutex> lock(mutex_);
  ControlBlock& own = control_block(rank);
  if (own.has_failed) return;
  snprintf(own.failure, sizeof own.failure, "%s", message.c_str());
  own.has_failed = 1;
}

const char* Ranks::failure() const {
  return control_block(rank).has_failed ? control_block(rank).failure : nullptr;
}

void Ranks::fail(const std::string& message) {
  record_failure(message);
  throw Failure(failure());
}

}  // namespace fp4::peer
