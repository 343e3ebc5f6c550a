// Asks Linux to back large buffers with huge pages.
#pragma once

#include <sys/mman.h>

#include "types.h"

namespace fp4 {

// Fresh memory costs a page fault for each 4 KiB, which rivals the kernels themselves.
inline void prefer_huge_pages(void* data, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t address = reinterpret_cast<int64_t>(data);
  const int64_t first = round_up(address, kHugePage), last = (address + bytes) / kHugePage * kHugePage;
  // Only advice: a system that refuses it loses nothing else.
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

}  // namespace fp4
