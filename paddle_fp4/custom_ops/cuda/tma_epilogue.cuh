// The arithmetic of Hopper's fast GEMMs, on the sums as they lie in a thread's registers. CUTLASS moves
// the output, and the matrices of its shape, by TMA (see tma_gemm.cuh).
//
// All that varies between uses is decided at run time, once for 16 values, so that few kernels are compiled.
#pragma once

#include <cmath>

#include "chunks.cuh"

namespace fp4::gpu {

// A thread's share of 32 columns, as wgmma leaves it. Offsets are from its first value.
struct Fragment {
  static constexpr int kSize = 2 * kChunk, kCols = 32;
  static FP4_INLINE constexpr int row_of(int i) { return i / 2 % 2 * 8; }
  static FP4_INLINE constexpr int col_of(int i) { return i / 4 * 8 + i % 2; }

  FP4_DEVICE float& operator[](int i) { return halves[i / kChunk][i % kChunk]; }

  Values halves[2];
};

// A fragment as it is stored. T is float, or uint16_t for either 16-bit type.
template <typename T>
struct StoredFragment {
  Chunk<T> halves[2];

  FP4_DEVICE Fragment values(DType dtype) const {
    if constexpr (sizeof(T) == 4) {
      return {{unpack<float>(halves[0]), unpack<float>(halves[1])}};
    } else {
      if (dtype == DType::bf16) return {{unpack<bf16>(halves[0]), unpack<bf16>(halves[1])}};
      return {{unpack<f16>(halves[0]), unpack<f16>(halves[1])}};
    }
  }

  static FP4_DEVICE StoredFragment of(const Fragment& in, DType dtype) {
    if constexpr (sizeof(T) == 4) {
      return {{pack<float>(in.halves[0]), pack<float>(in.halves[1])}};
    } else {
      if (dtype == DType::bf16) return {{pack<bf16>(in.halves[0]), pack<bf16>(in.halves[1])}};
      return {{pack<f16>(in.halves[0]), pack<f16>(in.halves[1])}};
    }
  }
};

// A GEMM, and the route by which each matrix of the output's shape reaches the epilogue.
struct TmaGemm {
  explicit TmaGemm(const GemmArgs& given)
      : args(given),
        weight_is_source(given.dge.weight.data &&
                         size_of(given.dge.weight.dtype) == size_of(given.out.dtype)),
        dge_exponent(1.f / given.dge.k - 1.f),
        dge_offset(-std::log2(given.dge.k)) {}
  TmaGemm() = default;

  // As wide as the output: the addend or DGE's weight. It shares the output's shared memory.
  FP4_INLINE Input source() const { return weight_is_source ? args.dge.weight : args.addend; }
  // DGE's 16-bit weight beside an fp32 output.
  FP4_INLINE Input narrow_weight() const { return weight_is_source ? Input{} : args.dge.weight; }

  // Whether each matrix has a route, and rows that start every 16 bytes.
  bool is_possible() const {
    const auto fits = [&](Input matrix, int64_t size) {
      return !matrix.data ||
             (size_of(matrix.dtype) == size && is_aligned(matrix.data, 16) && args.b.rows * size % 16 == 0);
    };
    const int64_t size = size_of(args.out.dtype);
    // A steep DGE reaches its limit near a tie, so the logarithm of 0 needs no care.
    if (args.dge.weight.data && !(args.dge.k >= 2.f)) return false;
    return !(weight_is_source && args.addend.data) && fits({args.out.data, args.out.dtype}, size) &&
           fits(source(), size) && fits(narrow_weight(), 2);
  }

  GemmArgs args;
  bool weight_is_source;
  float dge_exponent, dge_offset;
};

FP4_DEVICE float approximate_log2(float x) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return log2f(x);
#endif
}

FP4_DEVICE float approximate_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

FP4_DEVICE float min_or_nan(float x, float limit) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return x > limit ? limit : x;
#endif
}

// `dge` of functions.h, from the hardware's log2 and exp2. They are good to 2^-22, far below FP8's noise.
FP4_DEVICE float fast_dge(float scaled, const TmaGemm& gemm) {
  const float size = fabsf(scaled);
  const float steps = fminf(fminf(2.f * size, size + 2.f), 0.5f * size + 4.f);
  const float distance = 1.f - 2.f * fabsf(steps - ((steps + 0x1p23f) - 0x1p23f));
  const float slope = approximate_exp2(approximate_log2(distance) * gemm.dge_exponent + gemm.dge_offset);
  return size > 6.f * (1.f + 0x1p-20f) ? 0.f : min_or_nan(slope, gemm.args.dge.limit);
}

// What a weight in row or column `line` is multiplied by, to find its place on e2m1's grid.
FP4_DEVICE float to_grid(const Dge& dge, bool of_row, int64_t line) {
  const float scale = dge.by_row == of_row ? dge.scales[line] : 1.f;
  return scale == 0.f ? 1.f : 1.f / scale;
}

// In shared memory, for one tile. Past the output's edge the last column repeats.
template <int kCols, bool kDge>
struct alignas(8) ColumnTerms {
  float terms[kDge ? 3 : 2][kCols];

  FP4_DEVICE void load(const GemmArgs& args, int64_t first_col, int col) {
    const int64_t at = smaller(first_col + col, args.b.rows - 1);
    terms[0][col] = args.b.scales[at];
    terms[1][col] = args.bias.data ? load_value(args.bias, at) : 0.f;
    if constexpr (kDge) terms[2][col] = to_grid(args.dge, false, at);
  }

  FP4_DEVICE Fragment scales(int col) const { return spread(terms[0] + col); }
  FP4_DEVICE Fragment bias(int col) const { return spread(terms[1] + col); }
  FP4_DEVICE Fragment to_grids(int col) const { return spread(terms[2] + col); }

 private:
  static FP4_DEVICE Fragment spread(const float* first) {
    Fragment out;
#pragma unroll
    for (int i = 0; i < Fragment::kSize; i += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(first + Fragment::col_of(i));
      out[i] = pair.x, out[i + 1] = pair.y;
    }
    return out;
  }
};

// One thread's work on one tile, in which it has two rows.
template <typename Out, int kCols, bool kDge>
class FragmentWriter {
 public:
  using Columns = ColumnTerms<kCols, kDge>;

  FP4_DEVICE FragmentWriter(const TmaGemm& gemm, const Columns& columns) : gemm_(gemm), columns_(columns) {}

  FP4_DEVICE void load_rows(int64_t first_row) {
    const GemmArgs& args = gemm_.args;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t row = smaller(first_row + 8 * i, args.a.rows - 1);
      scales_[i] = args.alpha * args.a.scales[row];
      to_grids_[i] = kDge ? to_grid(args.dge, true, row) : 1.f;
    }
  }

  // `col` is the fragment's first in the tile. A matrix that the GEMM does not have may hold anything.
  FP4_DEVICE StoredFragment<Out> finish(Fragment sums, int col, const StoredFragment<Out>& source,
                                        const StoredFragment<uint16_t>& narrow_weight = {}) const {
    const GemmArgs& args = gemm_.args;
    Fragment factors = columns_.scales(col), bias = columns_.bias(col);
#pragma unroll
    for (int i = 0; i < Fragment::kSize; ++i) factors[i] *= scales_[Fragment::row_of(i) / 8];
    if constexpr (kDge) {
      if (args.dge.weight.data) {
        const DType dtype = args.dge.weight.dtype;
        Fragment weights =
            sizeof(Out) == 2 || gemm_.weight_is_source ? source.values(dtype) : narrow_weight.values(dtype);
        Fragment to_grids = columns_.to_grids(col);
        if (args.dge.by_row) {
#pragma unroll
          for (int i = 0; i < Fragment::kSize; ++i) weights[i] *= to_grids_[Fragment::row_of(i) / 8];
        }
#pragma unroll
        for (int i = 0; i < Fragment::kSize; ++i) sums[i] *= fast_dge(weights[i] * to_grids[i], gemm_);
      }
    }
#pragma unroll
    for (int i = 0; i < Fragment::kSize; ++i) sums[i] = sums[i] * factors[i] + bias[i];
    if (args.addend.data) {
      Fragment addends = source.values(args.addend.dtype);
#pragma unroll
      for (int i = 0; i < Fragment::kSize; ++i) sums[i] += addends[i];
    }
    return StoredFragment<Out>::of(sums, args.out.dtype);
  }

 private:
  const TmaGemm& gemm_;
  const Columns& columns_;
  float scales_[2], to_grids_[2];
};

// Their operands are as for `multiply_on_hopper`, and the GEMM `is_possible`.
void multiply_wide(const Context&, const TmaGemm&);       // 16-bit output, fast sums, no DGE
void multiply_promoted(const Context&, const TmaGemm&);   // 16-bit output
void multiply_into_fp32(const Context&, const TmaGemm&);  // promoted too

}  // namespace fp4::gpu
