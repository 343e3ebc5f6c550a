// Kernels whose launches can be merged, one for each expert, into a single grid.
//
// Such a kernel is a struct of its arguments, which is called with a `Block` and never reads blockIdx or
// gridDim. Its `kThreads` and `kResident` are the launch bounds, where 0 blocks leave the compiler free.
#pragma once

#include "runtime.cuh"

namespace fp4::gpu {

// A block's place in its own launch.
struct Block {
  uint32_t index, count;

  // See `grid_over`.
  FP4_DEVICE int64_t item() const { return int64_t(index) * blockDim.x + threadIdx.x; }
};

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident)
    run_alone(const __grid_constant__ Kernel kernel) {
  kernel(Block{blockIdx.x, gridDim.x});
}

template <typename Kernel>
struct Launch {
  Kernel kernel;
  Grid grid;
  uint32_t first_block;  // in the merged grid
};

// Arguments that lie in global memory take more registers, so fewer blocks are resident.
template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, (Kernel::kResident + 1) / 2)
    run_merged(const Launch<Kernel>* __restrict__ launches, int count) {
  int own = 0;
  for (int after = count; after - own > 1;) {
    const int middle = (own + after) / 2;
    launches[middle].first_block <= blockIdx.x ? own = middle : after = middle;
  }
  const Launch<Kernel>& found = launches[own];
  found.kernel(Block{blockIdx.x - found.first_block, uint32_t(found.grid.blocks)});
}

template <typename Kernel>
void launch_merged(const Context& context, const std::vector<Launch<Kernel>>& listed) {
  std::vector<Launch<Kernel>> launches;
  Grid whole{0, listed[0].grid.threads};
  for (const Launch<Kernel>& each : listed) {
    if (each.grid.blocks == 0) continue;
    launches.push_back({each.kernel, each.grid, uint32_t(whole.blocks)});
    whole.blocks += each.grid.blocks;
    whole.shared_bytes = larger(whole.shared_bytes, each.grid.shared_bytes);
  }
  if (launches.empty()) return;
  launch(context, whole, run_merged<Kernel>, upload(context, launches), int(launches.size()));
}

template <typename Kernel, int = Kernel::kThreads>
void launch(const Context& context, Grid grid, const Kernel& kernel) {
  if (!context.queue) return launch(context, grid, run_alone<Kernel>, kernel);
  list<Launch<Kernel>, launch_merged<Kernel>>(context, {kernel, grid, 0}, grid.threads);
}

}  // namespace fp4::gpu
