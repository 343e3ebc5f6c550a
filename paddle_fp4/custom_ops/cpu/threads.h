// How the CPU kernels share their work among threads.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fp4::cpu {

// OMP_NUM_THREADS as it is at first use. Paddle sets it to 1, if it is unset, after OpenMP has read it.
// It is 1 in a forked process, where OpenMP would wait for its parent's threads, and inside a parallel
// region.
int thread_count();

// Calls body(begin, end) on disjoint ranges, on several threads if there are enough `elements` in all.
template <typename Body>
void parallel_ranges(int64_t count, int64_t elements, Body body) {
  constexpr int64_t kElementsPerTask = 1 << 16;
  if (count == 0) return;
  const int64_t wanted = std::min(count, elements / kElementsPerTask + 1);
  const int64_t tasks = wanted > 1 ? std::min<int64_t>(wanted, thread_count()) : 1;
  if (tasks == 1) return void(body(int64_t(0), count));
  // The team's size is always the same, since OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for schedule(static) num_threads(thread_count())
  for (int64_t task = 0; task < tasks; ++task) body(count * task / tasks, count * (task + 1) / tasks);
}

}  // namespace fp4::cpu
