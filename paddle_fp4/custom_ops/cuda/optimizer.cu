#include "optimizer.h"

#include "device.h"

namespace fp4::gpu {

const OptimizerKernels& optimizer_kernels() {
  static const OptimizerKernels kernels;
  return kernels;
}

}  // namespace fp4::gpu
