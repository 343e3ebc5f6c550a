// Stands in front of the toolkit's header, so that g++ compiles kernels for the emulator. Types,
// declarations and the 16- and 8-bit conversions are still the toolkit's own.
#pragma once

#include <cuda_runtime_api.h>
#include <vector_functions.h>

#include <cmath>
#include <cstring>
#include <tuple>

#include "../machine.h"

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__
#define __launch_bounds__(...)
#define __grid_constant__

using emulator::blockDim;
using emulator::blockIdx;
using emulator::gridDim;
using emulator::threadIdx;

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp(uint32_t mask = ~0u) { emulator::meet_warp(mask, emulator::Collective::sync, 0); }

template <typename T>
T __shfl_sync(uint32_t mask, T value, int lane) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, emulator::meet_warp(mask, emulator::Collective::shuffle, bits) + (lane & 31), sizeof value);
  return value;
}
template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, int flipped) {
  return __shfl_sync(mask, value, threadIdx.x ^ flipped);
}
template <typename T>
T __shfl_up_sync(uint32_t mask, T value, uint32_t distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 >= distance ? threadIdx.x - distance : threadIdx.x);
}

namespace emulator {

template <typename Combine>
uint32_t reduce(uint32_t mask, uint32_t value, Combine combine) {
  const uint64_t* values = meet_warp(mask, Collective::reduce, value);
  uint32_t result = uint32_t(values[0]);
  for (int lane = 1; lane < 32; ++lane) result = combine(result, uint32_t(values[lane]));
  return result;
}

}  // namespace emulator

inline uint32_t __ballot_sync(uint32_t mask, bool vote) {
  return emulator::reduce(mask, uint32_t(vote) << threadIdx.x % 32,
                          [](uint32_t a, uint32_t b) { return a | b; });
}
inline uint32_t __reduce_max_sync(uint32_t mask, uint32_t value) {
  return emulator::reduce(mask, value, [](uint32_t a, uint32_t b) { return a > b ? a : b; });
}
inline uint32_t __reduce_min_sync(uint32_t mask, uint32_t value) {
  return emulator::reduce(mask, value, [](uint32_t a, uint32_t b) { return a < b ? a : b; });
}
inline uint32_t __reduce_add_sync(uint32_t mask, uint32_t value) {
  return emulator::reduce(mask, value, [](uint32_t a, uint32_t b) { return a + b; });
}

// One fiber runs at a time.
template <typename T>
T atomicAdd(T* address, T value) {
  return (*address += value) - value;
}
template <typename T>
T atomicMax(T* address, T value) {
  const T old = *address;
  *address = old > value ? old : value;
  return old;
}

template <typename T>
void __stwb(T* address, T value) {
  *address = value;
}

// Rounds up. A double holds the product, and `lost` is what its sum drops.
inline float __fmaf_ru(float a, float b, float c) {
  const double product = double(a) * b, sum = product + c, part = sum - product;
  const double lost = (product - (sum - part)) + (c - part);
  const float nearest = float(sum);
  return nearest < sum || (nearest == sum && lost > 0) ? nextafterf(nearest, INFINITY) : nearest;
}
inline float __fadd_ru(float a, float b) { return __fmaf_ru(a, 1.f, b); }

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline int __clz(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }
inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) {
  return uint32_t((uint64_t(high) << 32 | low) << (shift & 31) >> 32);
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t out = 0;
  for (int i = 0; i < 4; ++i)
    out |= uint32_t((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return out;
}

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const std::tuple<Parameters...> copies(arguments...);
  return emulator::run_grid(*config, reinterpret_cast<const void*>(kernel),
                            [&] { std::apply(kernel, copies); });
}
