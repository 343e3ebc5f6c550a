#include "group.h"

#include <dlfcn.h>

namespace fp4::peer {
namespace {

std::mutex groups_mutex;
std::vector<Group*> groups;

Group& find_group(int64_t number) {
  const std::lock_guard<std::mutex> lock(groups_mutex);
  if (number < 0 || number >= int64_t(groups.size())) {
    throw std::invalid_argument("There is no peer group " + std::to_string(number) + ".");
  }
  return *groups[number];
}

Transport* open_transport(const std::string& library) {
  if (library.empty()) return cpu_transport();
  void* opened = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = opened ? dlsym(opened, "fp4_peer_cuda_transport") : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  return reinterpret_cast<decltype(&fp4_peer_cuda_transport)>(entry)();
}

}  // namespace

Group& Group::create(const std::string& library, int rank, int size) {
  auto* group = new Group(rank, size, std::unique_ptr<Transport>(open_transport(library)));
  const std::lock_guard<std::mutex> lock(groups_mutex);
  group->number = int(groups.size());
  return *groups.emplace_back(group);
}

Group::Group(int rank, int size, std::unique_ptr<Transport> transport)
    : ranks(rank, size, std::move(transport)) {
  for (int slot = 0; slot < kSlots; ++slot) windows.emplace_back(ranks, slot);
}

int64_t Group::bytes_sent() const {
  int64_t bytes = 0;
  for (const Window& window : windows) bytes += window.bytes_put();
  return bytes;
}

int ranks_per_gemm(int ranks, double bytes, double flops) {
  // An H100's FP8 rate and what each further GEMM cost there, and an assumed rate of copies over NVLink.
  constexpr double kFlopRate = 1.3e15, kSecondsPerGemm = 15e-6, kByteRate = 350e9;
  const double copy = bytes / kByteRate, product = flops / kFlopRate;
  int best = ranks;
  double least = 1e30;
  for (int subgroup = ranks; subgroup >= 1; --subgroup) {
    const double gemm = subgroup * product + kSecondsPerGemm;
    const double seconds =
        std::max((subgroup - 1) * copy + ranks / subgroup * gemm, (ranks - 1) * copy + gemm);
    if (ranks % subgroup == 0 && seconds < least) {
      best = subgroup;
      least = seconds;
    }
  }
  return best;
}

Operation::Operation(const Call& call)
    : size(int(call.integer("ranks"))),
      is_8_bit(call.integer("wire") == 8),
      call_(call),
      phase_(call.choice<Phase>("phase", "whole start finish")) {
  if (size < 1 || size > kMaxRanks) call.fail("ranks must be in 1..16");
}

int Operation::subgroup_size(int64_t rows, int64_t row_bytes, const GemmArgs& gemm) const {
  const int64_t split_rows = call_.integer("split_rows");
  if (!split_rows) {
    // 16-bit operands take twice as long.
    const double flops = 2. * rows * gemm.b.rows * gemm.depth * size_of(gemm.b.values.dtype);
    return ranks_per_gemm(size, double(rows * row_bytes), flops);
  }
  int subgroup = 1;
  while (subgroup < size && (size % subgroup || subgroup * rows < split_rows)) ++subgroup;
  return subgroup;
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
  if (ranks.failure()) throw Failure(ranks.failure());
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
  } catch (const BufferUnavailable&) {
    throw;
  } catch (const std::runtime_error& error) {
    ranks.fail("Rank " + std::to_string(ranks.rank) + " of the group failed: " + error.what());
  } catch (const std::exception& error) {  // Ctrl-C, say, which keeps its type
    ranks.record_failure("Rank " + std::to_string(ranks.rank) + " of the group failed: " + error.what());
    throw;
  }
}

}  // namespace fp4::peer
