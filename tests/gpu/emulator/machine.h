// A GPU made of fibers: one block at a time, one thread at a time.
#pragma once

#include <driver_types.h>

#include <cstdint>
#include <functional>

namespace emulator {

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

enum class Collective { sync, shuffle, reduce };

// Waits for all 32 lanes, and returns the values that they brought.
const uint64_t* meet_warp(uint32_t mask, Collective kind, uint64_t value);
void sync_block();

void start_copy(void* to, const void* from, size_t bytes);
void commit_copies();
void wait_for_copies(size_t groups_left);

cudaError_t run_grid(const cudaLaunchConfig_t& config, const void* kernel,
                     const std::function<void()>& thread);

// Ends the running kernel, whose launch then fails with this message.
[[noreturn]] void fault(const char* message);

}  // namespace emulator
