#include "threads.h"

#include <omp.h>
#include <pthread.h>

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>

namespace fp4::cpu {
namespace {

// For a fork from before this library was loaded: Paddle's own ops may have started OpenMP's threads.
bool forked_without_exec() {
  constexpr unsigned kForkNoExec = 0x40;  // the kernel's PF_FORKNOEXEC
  std::string status, skipped;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  for (int field = 0; field < 6; ++field) fields >> skipped;
  unsigned flags = 0;
  return fields >> flags && flags & kForkNoExec;
}

int initial_count() {
  if (forked_without_exec()) return 1;
  const char* text = std::getenv("OMP_NUM_THREADS");
  return text && std::atoi(text) > 0 ? std::atoi(text) : omp_get_max_threads();
}

bool forked_since_loading = false;
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { forked_since_loading = true; });

}  // namespace

int thread_count() {
  if (forked_since_loading || omp_in_parallel()) return 1;
  static const int count = initial_count();
  return count;
}

}  // namespace fp4::cpu
