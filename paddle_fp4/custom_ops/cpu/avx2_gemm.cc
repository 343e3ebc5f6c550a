#include "avx2_gemm.h"

#include "rows.h"
#include "vectors.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace fp4::cpu {
namespace {

// A tile's 12 sums, two vectors of b, one of a and a product fill the 16 registers.
constexpr int64_t kTileRows = kAvx2TileRows, kTileCols = kAvx2TileCols;
// The packed part of b stays in the L2 cache.
constexpr int64_t kBlockBytes = 1 << 17;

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

void multiply_block(Int8Rows a, Int8Rows b, int64_t depth, uint8_t* panels, int32_t* out,
                    int64_t out_stride) {
  int32_t offset = 0;
  for (int64_t col = 0; col < b.count; ++col) offset = std::max(offset, b.summaries[col].amax);
  for (int64_t col = 0; col < b.count; col += kTileCols) {
    pack_panel(b.values + col * depth, b.count - col, depth, uint8_t(offset), panels + col * depth);
  }
  // The next block of b follows this one, and each tile fetches a share of it.
  const int64_t block_bytes = b.count * depth;
  const int64_t tiles = ceil_div(a.count, kTileRows) * ceil_div(b.count, kTileCols);
  const int64_t share = round_up(ceil_div(block_bytes, tiles), 64);
  int64_t fetched = 0;
  for (int64_t row = 0; row < a.count; row += kTileRows) {
    const int8_t* tile[kTileRows];
    int32_t amax = 0, starts[kTileRows];
    for (int64_t i = 0; i < kTileRows; ++i) {
      const int64_t source = std::min(row + i, a.count - 1);
      tile[i] = a.values + source * depth;
      amax = std::max(amax, a.summaries[source].amax);
      starts[i] = -offset * a.summaries[source].sum;
    }
    // Each four elements along the depth add two products to each 16-bit sum.
    const int64_t span = INT16_MAX / std::max(1, 2 * amax * 2 * offset) * 4;
    for (int64_t col = 0; col < b.count; col += kTileCols) {
      int32_t* corner = out + row * out_stride + col;
      alignas(32) int32_t totals[kTileRows][kTileCols];
      for (int64_t i = 0; i < kTileRows; ++i) {
        std::fill_n(totals[i], kTileCols, starts[i]);
        __builtin_prefetch(corner + i * out_stride);
      }
      if (fetched < block_bytes) prefetch_run({b.values, DType::u8}, block_bytes + fetched, share);
      fetched += share;
      multiply_tile(tile, panels + col * depth, depth, span, totals);
      for (int64_t i = 0; i < kTileRows; ++i) memcpy(corner + i * out_stride, totals[i], sizeof totals[i]);
    }
  }
}

}  // namespace

RowSummary summarize_row(const int8_t* values, int64_t count) {
  constexpr int kLanes = 32;
  constexpr int64_t kChunk = 256 * kLanes;  // as much as 16-bit sums can take
  uint8_t amax = 0;
  for (int64_t i = 0; i < count; ++i) amax = std::max(amax, uint8_t(values[i] < 0 ? -values[i] : values[i]));
  int32_t sum = 0;
  for (int64_t first = 0; first < count; first += kChunk) {
    int16_t lanes[kLanes] = {};
    for (int64_t i = first; i < std::min(count, first + kChunk); i += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += values[i + lane];
    }
    for (const int16_t lane : lanes) sum += lane;
  }
  return {amax, sum};
}

void multiply_avx2(Int8Rows a, Int8Rows b, int64_t depth, int32_t* out, int64_t out_stride) {
  const int64_t blocks = ceil_div(b.count * depth, kBlockBytes);
  const int64_t block_cols = round_up(ceil_div(b.count, blocks), kTileCols);
  Workspace workspace;
  uint8_t* panels = workspace.take<uint8_t>(block_cols * depth);
  for (int64_t col = 0; col < b.count; col += block_cols) {
    const Int8Rows block{b.values + col * depth, b.summaries + col, std::min(block_cols, b.count - col)};
    multiply_block(a, block, depth, panels, out + col, out_stride);
  }
}

}  // namespace fp4::cpu
