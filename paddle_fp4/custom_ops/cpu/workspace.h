// Scratch memory for the CPU kernels. Fresh pages cost about as much as a pass over them, so each thread
// keeps one region and its calls reuse it.
#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "kernels.h"

namespace fp4::cpu {

struct Free {
  void operator()(void* data) const { std::free(data); }
};
using HeapMemory = std::unique_ptr<void, Free>;

// Aligned to a cache line. Throws std::bad_alloc.
HeapMemory allocate_on_heap(int64_t bytes);

// Hands out uninitialised arrays, which last until it is destroyed. A thread's workspaces form a stack: only
// the newest may be taken from.
class Workspace {
 public:
  // What does not fit the thread's region comes from the heap.
  Workspace();
  // It comes from the framework's allocator instead. Only for the thread that the kernel was called on.
  explicit Workspace(const Context& context) : Workspace() { context_ = &context; }
  Workspace(const Workspace&) = delete;
  ~Workspace();

  template <typename T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * int64_t(sizeof(T))));
  }

 private:
  void* take_bytes(int64_t bytes);

  const Context* context_ = nullptr;
  int64_t used_before_;
  std::vector<HeapMemory> overflow_;
};

}  // namespace fp4::cpu
