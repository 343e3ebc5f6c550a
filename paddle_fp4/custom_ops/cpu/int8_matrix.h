// An FP8 operand converted for the int8 GEMM: each row is int8 values times a power of two, the row's step.
//
// 4-bit codes fit as they are. If a few of a row's values don't, they go into a sparse matrix. If many don't,
// the row gets a second int8 row for the remainder. This is exact, unless the operand allows rounding.
#pragma once

#include <vector>

#include "kernels.h"

namespace fp4::cpu {

struct Int8Limits {
  int32_t largest;  // magnitude: 64 or 127
  // The GEMM is faster with smaller values, so those above this go into the sparse matrix, if they are few.
  int32_t preferred;
};

class Int8Matrix {
 public:
  struct SparseValue {
    int32_t column;
    float value;
  };

  // Converts every `every`th row. The `unrounded` columns of a rounded operand go into the sparse matrix.
  void convert(const Context& context, const Operand& operand, int64_t depth, Int8Limits limits,
               int64_t every, const std::vector<int32_t>& unrounded = {});
  // The cost of a product, relative to one with no remainders and no sparse values.
  float relative_cost() const;
  int64_t sparse_count() const;

  int64_t rows = 0, all_rows = 0;  // the remainders' rows follow the operand's own
  int64_t stride = 0;              // the depth, padded with zeros
  int8_t* integers = nullptr;
  std::vector<float> steps;                      // for each of all_rows
  std::vector<int64_t> remainder;                // for each of rows: the row that holds its remainder, or -1
  std::vector<int64_t> owner;                    // for each remainder: the row that it belongs to
  std::vector<std::vector<SparseValue>> sparse;  // for each of rows
};

}  // namespace fp4::cpu
