#include "workspace.h"

#include <algorithm>

#include "huge_pages.h"

namespace fp4::cpu {
namespace {

constexpr int64_t kCacheLine = 64;
// Only the pages that a call has touched take memory.
constexpr int64_t kRegionBytes = 64 << 20;
// Small calls stay within this much, which has small pages so that such a thread keeps little.
constexpr int64_t kSmallPageBytes = 1 << 20;

thread_local HeapMemory region;
thread_local int64_t region_used = 0;

char* region_start() {
  if (!region) {
    region = allocate_on_heap(kRegionBytes);
    prefer_huge_pages(static_cast<char*>(region.get()) + kSmallPageBytes, kRegionBytes - kSmallPageBytes);
  }
  return static_cast<char*>(region.get());
}

}  // namespace

HeapMemory allocate_on_heap(int64_t bytes) {
  HeapMemory memory(std::aligned_alloc(kCacheLine, round_up(std::max<int64_t>(bytes, 1), kCacheLine)));
  if (!memory) throw std::bad_alloc();
  return memory;
}

Workspace::Workspace() : used_before_(region_used) {}

Workspace::~Workspace() { region_used = used_before_; }

void* Workspace::take_bytes(int64_t bytes) {
  if (region_used + bytes <= kRegionBytes) {
    void* data = region_start() + region_used;
    region_used += round_up(bytes, kCacheLine);
    return data;
  }
  void* data =
      context_ ? context_->scratch<char>(bytes) : overflow_.emplace_back(allocate_on_heap(bytes)).get();
  prefer_huge_pages(data, bytes);
  return data;
}

}  // namespace fp4::cpu
