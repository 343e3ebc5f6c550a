// The int32 product of two int8 matrices, in tiles that are still in the cache when the caller finishes them.
// The sums are exact, so neither the tiles' size nor the number of threads changes a result.
#pragma once

#include <functional>

#include "avx2_gemm.h"
#include "gemm_paths.h"
#include "int8_matrix.h"

namespace fp4::cpu {

struct Range {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

struct ProductTile {
  // A tile starts at a multiple of this many rows from the start of its range.
  static constexpr int64_t kBandRows = 32;
  static constexpr int64_t kMaxCols = 512;

  Range rows, cols;  // rows of a, and rows of b
  const int32_t* sums;
  int64_t stride;

  const int32_t* sums_of(int64_t row) const { return sums + (row - rows.first) * stride; }
};

class Int8Tiles {
 public:
  Int8Tiles(const GemmPaths& paths, const Int8Matrix& a, const Int8Matrix& b);

  // Calls `finish` on each tile of a[a_rows] @ b[b_rows].T, from several threads.
  void for_each(Range a_rows, Range b_rows, const std::function<void(const ProductTile&)>& finish) const;
  // Returns that product whole.
  const int32_t* multiply(Workspace& workspace, Range a_rows, Range b_rows) const;

 private:
  const GemmPaths& paths_;
  const Int8Matrix &a_, &b_;
  std::vector<RowSummary> a_summaries_, b_summaries_;  // for the AVX2 GEMM
};

}  // namespace fp4::cpu
