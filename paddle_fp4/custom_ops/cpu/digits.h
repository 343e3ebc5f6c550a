// An FP8 operand as rows of int8 digits, each row times a power of two, its unit.
//
// 4-bit codes fit as they are. A row with a few values that don't, its outliers, lists them apart. A row with
// many gets a second row of digits for the remainder. Exact, unless the operand allows rounding.
#pragma once

#include <vector>

#include "kernels.h"

namespace fp4::cpu {

struct DigitRules {
  int32_t largest;  // a digit's magnitude: 64 or 127
  // The GEMM is faster with smaller digits, so larger values than this are listed apart, if they are few.
  int32_t preferred;
};

class Digits {
 public:
  struct Listed {
    int32_t column;
    float value;
  };

  // Converts every `step`th row. A rough operand's `unrounded` columns are listed as they are.
  void convert(const Context& context, const Operand& operand, int64_t depth, DigitRules rules, int64_t step,
               const std::vector<int32_t>& unrounded = {});
  // The cost of a product, over that with one row of digits for each row.
  float growth() const;
  int64_t listed_count() const;

  int64_t rows = 0, all_rows = 0;  // the remainders' rows follow the operand's own
  int64_t stride = 0;              // the depth, padded with zeros
  int8_t* digits = nullptr;
  std::vector<float> units;                 // for each of all_rows
  std::vector<int64_t> remainder;           // for each of rows: the row that holds its remainder, or -1
  std::vector<int64_t> owner;               // for each remainder: the row that it belongs to
  std::vector<std::vector<Listed>> listed;  // for each of rows
};

}  // namespace fp4::cpu
