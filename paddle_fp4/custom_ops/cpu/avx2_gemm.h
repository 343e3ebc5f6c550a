// An exact int8 GEMM for AVX2, whose one int8 multiplication adds its products in 16 bits.
//
// oneDNN's widens every such sum to 32 bits at once. Products of 4-bit codes are small enough to be added
// several times first, which saves up to half of the multiplications.
#pragma once

#include <cstdint>

namespace fp4::cpu {

// One side's magnitudes must be within this.
constexpr int32_t kAvx2NarrowSide = 64;

// out[m, n] = a @ b.T. `depth` is a multiple of 16, and no value is -128.
void multiply_avx2(const int8_t* a, const int8_t* b, int64_t m, int64_t n, int64_t depth, int32_t* out);

}  // namespace fp4::cpu
