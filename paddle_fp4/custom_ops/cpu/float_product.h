// A GEMM in floating point, with float32 sums. No operand is rounded: every FP4 and FP8 value is exact in
// bf16, and a float32 or float16 operand is multiplied in float32.
#pragma once

#include "gemm_paths.h"
#include "kernels.h"

namespace fp4::cpu {

void gemm_in_floats(const Context& context, const GemmPaths& paths, const GemmArgs& args);

}  // namespace fp4::cpu
