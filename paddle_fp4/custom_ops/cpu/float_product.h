// A product in float32, in which every FP4 and FP8 value is exact.
#pragma once

#include "kernels.h"
#include "onednn.h"

namespace fp4::cpu {

// product = a @ b.T
void multiply_floats(const Context& context, const OneDnn& onednn, const GemmArgs& args, float* product);

}  // namespace fp4::cpu
