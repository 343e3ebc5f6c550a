#include "avx2_gemm.h"

#include <vector>

#include "rows.h"
#include "vectors.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace fp4::cpu {
namespace {

// A tile's 12 sums, two vectors of b, one of a and a product fill the 16 registers.
constexpr int64_t kTileRows = 6, kTileCols = 16;
// One task's part of b stays in the L2 cache, and its rows of a are enough to pay for packing that part.
constexpr int64_t kBlockBytes = 1 << 17, kBlockRows = 86 * kTileRows;

struct RowSummary {
  int32_t amax, sum;
};

RowSummary summarize(const int8_t* values, int64_t count) {
  int8_t low = 0, high = 0;
  int32_t sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    low = std::min(low, values[i]);
    high = std::max(high, values[i]);
    sum += values[i];
  }
  return {std::max<int32_t>(-low, high), sum};
}

// To [depth / 4][16 rows][4], with `offset` added: the instruction wants one side unsigned.
void pack_panel(const int8_t* b, int64_t rows, int64_t depth, uint8_t offset, uint8_t* panel) {
  for (int64_t row = 0; row < kTileCols; row += 4) {
    const int8_t* from[4];
    for (int i = 0; i < 4; ++i) from[i] = b + std::min(row + i, rows - 1) * depth;
    for (int64_t k = 0; k < depth; k += 16) {
      float square[4][4];
      for (int i = 0; i < 4; ++i) store_vector(load_vector<Byte16>(from[i] + k) + offset, square[i]);
      transpose_square<Float4>(square[0], 4, reinterpret_cast<float*>(panel + k * kTileCols) + row,
                               kTileCols);
    }
  }
}

#ifdef __x86_64__
#define FP4_AVX2 __attribute__((target("avx2")))

// Multiplies four elements along the depth. Each 16-bit sum takes two products.
template <bool kIsFirst>
FP4_AVX2 FP4_INLINE void multiply_four(const int8_t* const* a, const uint8_t* panel, int64_t k,
                                       __m256i* sums) {
  const auto* b = reinterpret_cast<const __m256i*>(panel + k * kTileCols);
  const __m256i columns[] = {_mm256_loadu_si256(b), _mm256_loadu_si256(b + 1)};
#pragma GCC unroll 12
  for (int i = 0; i < 2 * kTileRows; ++i) {
    const __m256i pairs =
        _mm256_maddubs_epi16(columns[i % 2], _mm256_set1_epi32(load_vector<int32_t>(a[i / 2] + k)));
    if constexpr (kIsFirst) {
      sums[i] = pairs;
    } else {
      // Given the intrinsic, the compiler reorders the additions and runs out of registers.
      __m256i sum = sums[i];
      asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(pairs));
      sums[i] = sum;
    }
  }
}

// Adds to `totals`. The 16-bit sums are widened after each `span` of the depth.
FP4_AVX2 __attribute__((noinline)) void multiply_tile(const int8_t* const* rows, const uint8_t* panel,
                                                      int64_t depth, int64_t span,
                                                      int32_t (*totals)[kTileCols]) {
  const int8_t* a[kTileRows];
  std::copy_n(rows, kTileRows, a);
  // Volatile, so that it is read at each use: no register is free for it.
  static const volatile int32_t kTwoOnes = 0x10001;
  for (int64_t k = 0; k < depth;) {
    __m256i sums[2 * kTileRows];
    const int64_t end = std::min(depth, k + span);
    multiply_four<true>(a, panel, k, sums);
    for (k += 4; k < end; k += 4) multiply_four<false>(a, panel, k, sums);
    const __m256i ones = _mm256_set1_epi32(kTwoOnes);
#pragma GCC unroll 12
    for (int i = 0; i < 2 * kTileRows; ++i) {
      auto* total = reinterpret_cast<__m256i*>(totals) + i;
      *total = _mm256_add_epi32(*total, _mm256_madd_epi16(sums[i], ones));
    }
  }
}
#else
void multiply_tile(const int8_t* const*, const uint8_t*, int64_t, int64_t, int32_t (*)[kTileCols]) {
  __builtin_trap();
}
#endif

void multiply_block(const int8_t* a, const RowSummary* summaries, const int8_t* b, int64_t m, int64_t n,
                    int64_t depth, uint8_t* panels, int32_t* out, int64_t out_stride) {
  const int32_t offset = summarize(b, n * depth).amax;
  for (int64_t col = 0; col < n; col += kTileCols) {
    pack_panel(b + col * depth, n - col, depth, uint8_t(offset), panels + col * depth);
  }
  for (int64_t row = 0; row < m; row += kTileRows) {
    const int64_t rows = std::min(kTileRows, m - row);
    const int8_t* tile[kTileRows];
    int32_t amax = 0, starts[kTileRows];
    for (int64_t i = 0; i < kTileRows; ++i) {
      const int64_t source = row + std::min(i, rows - 1);
      tile[i] = a + source * depth;
      amax = std::max(amax, summaries[source].amax);
      starts[i] = -offset * summaries[source].sum;
    }
    // Each four elements along the depth add two products to each 16-bit sum.
    const int64_t span = INT16_MAX / std::max(1, 2 * amax * 2 * offset) * 4;
    for (int64_t col = 0; col < n; col += kTileCols) {
      alignas(32) int32_t totals[kTileRows][kTileCols];
      for (int64_t i = 0; i < kTileRows; ++i) std::fill_n(totals[i], kTileCols, starts[i]);
      multiply_tile(tile, panels + col * depth, depth, span, totals);
      for (int64_t i = 0; i < rows; ++i) {
        int32_t* to = out + (row + i) * out_stride + col;
        col + kTileCols <= n ? std::copy_n(totals[i], kTileCols, to) : std::copy_n(totals[i], n - col, to);
      }
    }
  }
}

}  // namespace

void multiply_avx2(const int8_t* a, const int8_t* b, int64_t m, int64_t n, int64_t depth, int32_t* out) {
  if (m == 0 || n == 0) return;
  std::vector<RowSummary> summaries(m);
  parallel_ranges(m, m * depth, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) summaries[row] = summarize(a + row * depth, depth);
  });
  const int64_t block_cols = round_up(std::min(n, ceil_div(kBlockBytes, depth)), kTileCols);
  const int64_t across = ceil_div(n, block_cols);
  parallel_ranges(ceil_div(m, kBlockRows) * across, m * n * depth / 32, [&](int64_t begin, int64_t end) {
    const Buffer<uint8_t> panels(block_cols * depth);
    for (int64_t block = begin; block < end; ++block) {
      const int64_t row = block / across * kBlockRows, col = block % across * block_cols;
      multiply_block(a + row * depth, &summaries[row], b + col * depth, std::min(kBlockRows, m - row),
                     std::min(block_cols, n - col), depth, panels, out + row * n + col, n);
    }
  });
}

}  // namespace fp4::cpu
