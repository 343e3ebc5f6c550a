#include "group.h"

namespace fp4::peer {
namespace {

std::mutex groups_mutex;
// Never freed: a group's watching thread runs until the process ends.
std::vector<Group*> groups;

Group& find_group(int64_t number) {
  const std::lock_guard<std::mutex> lock(groups_mutex);
  if (number < 0 || number >= int64_t(groups.size())) {
    throw std::invalid_argument("There is no peer group " + std::to_string(number) + ".");
  }
  return *groups[number];
}

}  // namespace

Group::Group(int rank, int size, std::unique_ptr<Transport> transport)
    : ranks(rank, size, std::move(transport)) {
  for (int slot = 0; slot < kSlots; ++slot) windows.emplace_back(ranks, slot);
}

Operation::Operation(const Call& call)
    : size(int(call.integer("ranks"))),
      splits(call.integer("split", 1)),
      call_(call),
      phase_(call.choice<Phase>("phase", "whole start finish")) {
  if (size < 1 || size > kMaxRanks) call.fail("ranks must be in 1..16");
}

void Operation::run(int64_t window_bytes, const std::function<void()>& start,
                    const std::function<void()>& finish) {
  if (call_.inferring()) return;
  group_ = &find_group(call_.integer("group", -1));
  Ranks& ranks = group_->ranks;
  const int64_t slot = call_.integer("slot");
  call_.require(0 <= slot && slot < kSlots, "slot must be in 0..7");
  call_.require(size == ranks.size, "ranks is not the size of the group");
  call_.require(ranks.is_connected(), "the group is not connected");
  if (ranks.failure()) throw std::runtime_error(ranks.failure());
  window_ = &group_->windows[slot];
  try {
    if (starts()) {
      window_->open(stream(), group_->next_call, window_bytes);
      start();
    }
    if (finishes()) {
      window_->resume(window_bytes);
      finish();
      window_->release(stream());
    }
  } catch (const std::exception& error) {
    ranks.record_failure("Rank " + std::to_string(ranks.rank) + " of the group failed: " + error.what());
    throw;
  }
}

}  // namespace fp4::peer

using namespace fp4::peer;

const char* fp4_peer_create(TransportFactory transport, int rank, int size, int* group, char* address,
                            int address_bytes) {
  return fp4::error_of([&] {
    auto created = std::make_unique<Group>(rank, size, std::unique_ptr<Transport>(transport()));
    snprintf(address, address_bytes, "%s", created->ranks.address().c_str());
    const std::lock_guard<std::mutex> lock(groups_mutex);
    *group = int(groups.size());
    groups.push_back(created.release());
  });
}

const char* fp4_peer_connect(int group, const char* addresses) {
  return fp4::error_of([&] { find_group(group).ranks.connect(addresses); });
}

const char* fp4_peer_announce(int group, const char* call, double timeout) {
  return fp4::error_of([&] {
    Group& found = find_group(group);
    found.next_call = call;
    found.ranks.set_timeout(timeout);
  });
}

const char* fp4_peer_drain(int group) {
  return fp4::error_of([&] { find_group(group).ranks.transport().drain(); });
}

const char* fp4_peer_failure(int group) {
  return fp4::error_of([&] {
    if (const char* failure = find_group(group).ranks.failure()) throw std::runtime_error(failure);
  });
}

const char* fp4_peer_bytes_sent(int group, int64_t* bytes) {
  return fp4::error_of([&] {
    *bytes = 0;
    for (const Window& window : find_group(group).windows) *bytes += window.bytes_put();
  });
}
