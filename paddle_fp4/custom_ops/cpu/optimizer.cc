#include "optimizer.h"

#include "device.h"

namespace fp4::cpu {

const OptimizerKernels& optimizer_kernels() {
  static const OptimizerKernels kernels;
  return kernels;
}

}  // namespace fp4::cpu
