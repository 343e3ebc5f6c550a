// A GEMM in int8, which CPUs with VNNI run about four times as fast as float32.
//
// Each row of an operand becomes integers times a power of two. 4-bit codes fit exactly. A row that does
// not fit, for its outliers say, gets a second row for the remainder, and the two products are added.
#pragma once

#include <vector>

#include "kernels.h"
#include "onednn.h"

namespace fp4::cpu {

class IntegerProduct {
 public:
  // False where float32 is the better way: the problem is small, or the operands don't fit.
  // Otherwise each row of `product` holds integers until `to_float` has made it a row of a @ b.T.
  bool compute(const Context& context, const OneDnn& onednn, const GemmArgs& args, float* product);
  void to_float(int64_t row, float* values) const;

  struct Side {
    int64_t rows = 0, all_rows = 0;  // the remainders' rows follow the operand's own
    int8_t* digits = nullptr;
    std::vector<float> units;        // for each of all_rows
    std::vector<int64_t> remainder;  // for each of rows: the row that holds its remainder, or -1
    std::vector<int64_t> owner;      // for each remainder: the row that it belongs to
  };

 private:
  Side a_, b_;
  int32_t* right_ = nullptr;  // a's own rows by b's remainders
  int32_t* below_ = nullptr;  // a's remainders by all of b's rows
};

}  // namespace fp4::cpu
