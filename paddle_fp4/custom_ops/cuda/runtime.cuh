// Launches, shared memory and warp reductions.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

#include "device.h"
#include "errors.h"
#include "queue.h"

#define FP4_DEVICE __device__ __forceinline__

namespace fp4::gpu {

constexpr int kWarp = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFFu;

inline cudaStream_t stream_of(const Context& context) { return static_cast<cudaStream_t>(context.stream); }

inline int current_gpu() {
  int gpu = 0;
  check(cudaGetDevice(&gpu), "find a GPU");
  return gpu;
}

inline int gpu_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_gpu()), "query the GPU");
  return value;
}

// Such as 89 for Ada.
inline int compute_capability() {
  return 10 * gpu_attribute(cudaDevAttrComputeCapabilityMajor) +
         gpu_attribute(cudaDevAttrComputeCapabilityMinor);
}

template <typename T>
T* fill_bytes(const Context& context, T* data, int64_t count, int byte) {
  if (context.queue) {
    list_fill(context, data, count * sizeof(T), byte);
  } else if (count > 0) {
    check(cudaMemsetAsync(data, byte, count * sizeof(T), stream_of(context)), "fill memory");
  }
  return data;
}

// Copies a table to scratch. The driver takes up to 64 KiB at a time without waiting for the GPU.
template <typename T>
T* upload(const Context& context, const std::vector<T>& table) {
  constexpr size_t kAtATime = (64 << 10) / sizeof(T);
  T* const data = context.scratch<T>(table.size());
  for (size_t first = 0; first < table.size(); first += kAtATime) {
    check(cudaMemcpyAsync(data + first, &table[first], std::min(kAtATime, table.size() - first) * sizeof(T),
                          cudaMemcpyHostToDevice, stream_of(context)),
          "copy a table");
  }
  return data;
}

template <typename T>
T* zeroed_scratch(const Context& context, int64_t count) {
  return fill_bytes(context, context.scratch<T>(count), count, 0);
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

// One thread for each item; see `item_index`.
inline Grid grid_over(int64_t items) { return {ceil_div(items, 256), 256}; }
FP4_DEVICE int64_t item_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// No kernel asks for more, and every GPU since Ampere has as much.
constexpr int kMaxSharedBytes = 99 << 10;

template <typename... Parameters, typename... Arguments>
void launch(const Context& context, Grid grid, void (*kernel)(Parameters...), const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (context.queue)
    return list_alone(context, [=](const Context& own) { launch(own, grid, kernel, arguments...); });
  if (grid.blocks > INT32_MAX)
    throw std::length_error("the tensor needs more than 2^31 CUDA blocks; split it");
  if (grid.shared_bytes > 48 << 10) {
    // Always the same limit, so that threads that launch different sizes can't lower each other's.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes),
          "reserve shared memory");
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(uint32_t(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream_of(context);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

// All shared memory is dynamic, so that the emulator in tests/gpu can poison it and check its bounds.
extern __shared__ uint4 shared_storage[];

template <typename T>
FP4_DEVICE T& shared() {
  return *reinterpret_cast<T*>(shared_storage);
}

FP4_DEVICE int lane_index() { return threadIdx.x % kWarp; }
FP4_DEVICE int warp_index() { return threadIdx.x / kWarp; }
FP4_DEVICE int warp_count() { return blockDim.x / kWarp; }

template <typename T>
FP4_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
FP4_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

// The maximum over the lanes whose indices differ from this one's only in bits [kFirst, kEnd).
template <int kFirst, int kEnd>
FP4_DEVICE uint32_t max_across(uint32_t value) {
#pragma unroll
  for (int step = kFirst; step < kEnd; step *= 2)
    value = larger(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// The sum over this lane and those before it.
template <typename T>
FP4_DEVICE T sum_through_lane(T value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() >= step) value += earlier;
  }
  return value;
}

// These two are for the whole block, and have a barrier. `of_warps` is shared memory, with a word for each.
FP4_DEVICE uint32_t block_max(uint32_t value, uint32_t* of_warps) {
  value = __reduce_max_sync(kAllLanes, value);
  if (lane_index() == 0) of_warps[warp_index()] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, lane_index() < warp_count() ? of_warps[lane_index()] : 0);
}

struct BlockSums {
  uint32_t before, total;  // over the warps before this one, and over all
};

// `value` is the same in all of a warp's lanes.
FP4_DEVICE BlockSums sum_over_warps(uint32_t value, uint32_t* of_warps) {
  if (lane_index() == 0) of_warps[warp_index()] = value;
  __syncthreads();
  value = lane_index() < warp_count() ? of_warps[lane_index()] : 0;
  return {__reduce_add_sync(kAllLanes, lane_index() < warp_index() ? value : 0),
          __reduce_add_sync(kAllLanes, value)};
}

}  // namespace fp4::gpu
