// A GEMM of FP8 operands in int8, which is three to four times as fast as float32.
//
// Whether it is used, and what becomes of a row of `a`, depends on that row and on `b` alone. So a token's
// result is the same whole and in chunks.
#pragma once

#include "gemm_paths.h"
#include "kernels.h"

namespace fp4::cpu {

// Returns false, with nothing written, where floating point is the better way: the problem is small, or the
// operands don't fit.
bool try_gemm_in_int8(const Context& context, const GemmPaths& paths, const GemmArgs& args);

}  // namespace fp4::cpu
