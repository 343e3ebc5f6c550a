// Runs independent calls, such as one for each expert, in parallel: each thread takes whole calls.
#include <numeric>

#include "device.h"
#include "rows.h"

namespace fp4::cpu {
namespace {

// One thread's scratch. Its calls ask for similar sizes, so each reuses the previous call's blocks.
class ReusedScratch {
 public:
  Context for_next_call() {
    used_ = 0;
    return {nullptr, allocate, this};
  }

 private:
  struct Block {
    HeapMemory memory;
    int64_t bytes = -1;
  };

  static void* allocate(void* owner, int64_t bytes) {
    auto& self = *static_cast<ReusedScratch*>(owner);
    Block& block = self.used_ < self.blocks_.size() ? self.blocks_[self.used_] : self.blocks_.emplace_back();
    ++self.used_;
    if (block.bytes < bytes) block = {allocate_on_heap(bytes), bytes};
    return block.memory.get();
  }

  std::vector<Block> blocks_;
  size_t used_ = 0;
};

}  // namespace

void CpuKernels::together(const Context&, const std::vector<int64_t>& sizes, const NumberedCall& call) const {
  constexpr int64_t kBytesWorthSharing = 1 << 16;
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return sizes[a] > sizes[b]; });

  // A call larger than one thread's share would keep the others waiting, so it runs alone on all threads.
  size_t first = 0;
  int64_t left = std::accumulate(sizes.begin(), sizes.end(), int64_t(0));
  const int threads = thread_count();
  for (ReusedScratch scratch; first < order.size(); left -= sizes[order[first++]]) {
    if (threads > 1 && left >= kBytesWorthSharing && sizes[order[first]] * threads <= left) break;
    call(order[first], scratch.for_next_call());
  }
  if (first == order.size()) return;

  FirstFailure failure;
#pragma omp parallel num_threads(threads)
  {
    ReusedScratch scratch;
#pragma omp for schedule(dynamic)
    for (size_t i = first; i < order.size(); ++i)
      failure.guard([&] { call(order[i], scratch.for_next_call()); });
  }
  failure.rethrow();
}

}  // namespace fp4::cpu
