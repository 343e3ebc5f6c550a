// Kernels with one planted fault each, to show that the emulator notices.
#include <cuda_pipeline_primitives.h>

#include "chunks.cuh"

namespace fp4::gpu {
namespace {

using Slots = uint32_t[64];

void misaligned_load(uint32_t* data) { shared<Words<4>>() = *reinterpret_cast<Words<4>*>(data + 1); }
void misaligned_store(uint32_t* data) { *reinterpret_cast<Words<2>*>(data + 1) = shared<Words<2>>(); }
void misaligned_copy(uint32_t* data) { __pipeline_memcpy_async(shared_storage, data + 1, 16); }
void unfinished_copy(uint32_t* data) { __pipeline_memcpy_async(shared_storage, data, 16); }
void shared_overrun(uint32_t*) { (&shared<Slots>())[1][0] = 0; }
void divergent_barrier(uint32_t*) {
  if (threadIdx.x < 32) __syncthreads();
}
void divergent_shuffle(uint32_t* data) {
  if (threadIdx.x % 2) data[0] = __shfl_xor_sync(kAllLanes, 1u, 1);
}
template <bool kBarrier>
void swap_warps(uint32_t* data) {
  shared<Slots>()[threadIdx.x] = threadIdx.x;
  kBarrier ? __syncthreads() : __syncwarp();
  data[threadIdx.x] = shared<Slots>()[threadIdx.x ^ 32];
}

}  // namespace
}  // namespace fp4::gpu

// Runs a kernel on 64 threads and 64 words, and returns its error or null.
FP4_EXPORT const char* fp4_run_planted(const char* name, uint32_t* data) {
  using namespace fp4::gpu;
  static std::string message;
  const std::pair<std::string, void (*)(uint32_t*)> kernels[] = {
      {"misaligned_load", misaligned_load},       {"misaligned_store", misaligned_store},
      {"misaligned_copy", misaligned_copy},       {"unfinished_copy", unfinished_copy},
      {"shared_overrun", shared_overrun},         {"divergent_barrier", divergent_barrier},
      {"divergent_shuffle", divergent_shuffle},   {"swap_with_barrier", swap_warps<true>},
      {"swap_without_barrier", swap_warps<false>}};
  try {
    for (const auto& [known, kernel] : kernels) {
      if (known == name) launch({}, {1, 64, sizeof(Slots)}, kernel, data);
    }
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}
