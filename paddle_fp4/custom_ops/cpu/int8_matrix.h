// An FP8 operand converted for the int8 GEMM: each row is int8 values times a power of two, the row's step.
//
// 4-bit codes fit as they are. If a few of a row's values don't, they go into a sparse matrix. If many don't,
// the row gets a second int8 row for the remainder. This is exact, unless the operand allows rounding.
#pragma once

#include <vector>

#include "kernels.h"
#include "workspace.h"

namespace fp4::cpu {

struct Int8Limits {
  int32_t largest;  // magnitude: 64 or 127
  // The GEMM is faster with smaller values, so those above this go into the sparse matrix, if they are few.
  int32_t preferred;
};

struct SparseValue {
  int32_t column;
  float value;
};
using SparseRow = std::vector<SparseValue>;

struct Int8Matrix {
  // A GEMM may read this many rows at a time, so there is memory past the last row.
  static constexpr int64_t kRowGroup = 16;

  // The `unrounded` columns of an operand that allows rounding go into the sparse matrix.
  Int8Matrix(Workspace& workspace, const Operand& operand, int64_t depth, Int8Limits limits,
             const std::vector<int32_t>& unrounded = {});

  int64_t remainders() const { return int64_t(owners.size()); }
  int64_t all_rows() const { return rows + remainders(); }
  // How many of the rows before this one have a remainder.
  int64_t remainders_before(int64_t row) const;
  // The cost of a product, relative to one with no remainders and no sparse values.
  float relative_cost() const;

  int64_t rows;                   // the operand's own; the remainders' rows follow them
  int64_t width;                  // the depth, rounded up to kOperandAlignment
  int64_t stride;                 // rows are padded with zeros
  int8_t* integers;               // [all_rows, stride]
  std::vector<float> steps;       // for each of all_rows
  std::vector<int64_t> owners;    // for each remainder, in order: the row that it belongs to
  std::vector<SparseRow> sparse;  // for each of rows
  int64_t sparse_count = 0;
};

}  // namespace fp4::cpu
