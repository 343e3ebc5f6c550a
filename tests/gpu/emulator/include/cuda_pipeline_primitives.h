// Asynchronous copies that land as late as they may: when their thread waits for them.
#pragma once

#include "../machine.h"

inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  emulator::start_copy(to, from, bytes);
}
inline void __pipeline_commit() { emulator::commit_copies(); }
inline void __pipeline_wait_prior(size_t groups) { emulator::wait_for_copies(groups); }
