// How the CPU kernels share their work among threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>

namespace fp4::cpu {

// OMP_NUM_THREADS as it is at first use. Paddle sets it to 1, if it is unset, after OpenMP has read it.
// It is 1 in a forked process, where OpenMP would wait for its parent's threads, and inside a parallel
// region.
int thread_count();

// Carries an exception out of a parallel region, where it would end the process.
class FirstFailure {
 public:
  template <typename Work>
  void guard(Work work) {
    try {
      work();
    } catch (...) {
#pragma omp critical
      if (!failure_) failure_ = std::current_exception();
    }
  }
  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::exception_ptr failure_;
};

// Calls body(begin, end) on disjoint ranges, on several threads if there are enough `elements` in all.
template <typename Body>
void parallel_ranges(int64_t count, int64_t elements, Body body) {
  constexpr int64_t kElementsPerTask = 1 << 16;
  // Several tasks a thread, so that the others take over from one that falls behind.
  constexpr int64_t kTasksPerThread = 8;
  if (count == 0) return;
  const int64_t wanted = std::min(count, elements / kElementsPerTask + 1);
  if (wanted == 1 || thread_count() == 1) return void(body(int64_t(0), count));
  const int64_t tasks = std::min(wanted, kTasksPerThread * thread_count());
  FirstFailure failure;
  // The team's size is always the same, since OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for schedule(dynamic) num_threads(thread_count())
  for (int64_t task = 0; task < tasks; ++task) {
    failure.guard([&] { body(count * task / tasks, count * (task + 1) / tasks); });
  }
  failure.rethrow();
}

}  // namespace fp4::cpu
