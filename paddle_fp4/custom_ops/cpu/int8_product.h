// A product of FP8 operands in int8, which is three to four times as fast as float32.
//
// Whether it is used, and what becomes of a row of `a`, depends on that row and on `b` alone. So a token's
// result is the same whole and in chunks.
#pragma once

#include "int8_matrix.h"
#include "onednn.h"

namespace fp4::cpu {

class Int8Product {
 public:
  // `to_float` is best called on this many rows at a time.
  static constexpr int64_t kBand = 32;

  // False where float32 is the better way: the problem is small, or the operands don't fit.
  // Otherwise each row of `product` holds integers until `to_float` has made it a row of a @ b.T.
  bool compute(const Context& context, const OneDnn& onednn, const GemmArgs& args, float* product);
  // `count` is at most kBand.
  void to_float(const GemmArgs& args, int64_t first, int64_t count, float* product) const;

 private:
  void scale_sums(int64_t row, float* values) const;
  // a's sparse values times b's int8 values, and b's sparse values times the whole of a.
  void add_sparse_of_a(int64_t row, float* values) const;
  void add_sparse_of_b(const GemmArgs& args, int64_t first, int64_t count, float* product) const;

  Int8Matrix a_, b_;
  int32_t* right_ = nullptr;     // a's own rows by b's remainders
  int32_t* below_ = nullptr;     // a's remainders by all of b's rows
  int8_t* b_columns_ = nullptr;  // b's int8 values transposed, for a's sparse values
  bool b_has_sparse_ = false;
};

}  // namespace fp4::cpu
