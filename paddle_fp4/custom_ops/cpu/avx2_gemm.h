// An exact int8 GEMM for AVX2, whose one int8 multiplication adds its products in 16 bits.
//
// oneDNN's widens every such sum to 32 bits at once. Products of 4-bit codes are small enough to be added
// several times first, which saves up to half of the multiplications.
#pragma once

#include <cstdint>

namespace fp4::cpu {

// One side's magnitudes must be within this.
constexpr int32_t kAvx2NarrowSide = 64;

// What the GEMM needs to know of each row: how soon a 16-bit sum can overflow, and how to undo an offset.
struct RowSummary {
  int32_t amax, sum;
};
// `count` is a multiple of 32.
RowSummary summarize_row(const int8_t* values, int64_t count);

struct Int8Rows {
  const int8_t* values;  // dense; none is -128
  const RowSummary* summaries;
  int64_t count;
};

// The GEMM writes whole tiles of this size, so `out` needs room for them.
constexpr int64_t kAvx2TileRows = 6, kAvx2TileCols = 16;

// out = a @ b.T, on the calling thread. `depth` is a multiple of 16.
void multiply_avx2(Int8Rows a, Int8Rows b, int64_t depth, int32_t* out, int64_t out_stride);

}  // namespace fp4::cpu
