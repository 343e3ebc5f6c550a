// The kernels of the optimizer.
#pragma once

#include "kernels.h"

namespace fp4 {

class OptimizerKernels {};

}  // namespace fp4
