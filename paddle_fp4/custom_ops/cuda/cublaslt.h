// FP8 and FP4 GEMMs through NVIDIA's cuBLASLt, which is loaded at first use.
#pragma once

#include <string>

#include "kernels.h"

namespace fp4::gpu::cublaslt {

// Sets where to load the library from at its next use. A copy that the process has already loaded comes
// first, then `path`, and if that is empty, the library search path.
void locate(const std::string& path);
// Such as "cuBLASLt 13.3.0".
std::string name();
// Why the library can't multiply FP8 (or FP4) operands on the current GPU. Empty if it can.
std::string why_unavailable(bool four_bit);

// out = alpha * a @ b.T + bias + beta * addend. Every row, and every pointer but alpha and beta, is 16-byte
// aligned. The addend has the output's dtype. So has the bias, except that it is bf16 for an fp32 output.
struct Product {
  struct Side {
    Input values;          // e4m3, e5m2 or e2m1
    int64_t rows, stride;  // the stride counts elements
    const void* scales;    // FP8: null or one float. FP4: swizzled e4m3
  } a, b;
  int64_t depth;                // K
  const float* alpha_and_beta;  // on the host for FP8, and on the device for FP4
  Input bias;
  const void* addend;
  Output out;
  bool fast_sums;         // FP8 fast accumulation
  int32_t processors;     // the SMs to use; 0 for all
  bool sums_over_tokens;  // whether K counts the tokens; otherwise a's rows do
};

// Launches the GEMM, or returns false if the library has no algorithm for it that is known to be right.
bool multiply(const Context&, const Product&);

}  // namespace fp4::gpu::cublaslt
