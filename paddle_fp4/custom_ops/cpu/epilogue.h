// What follows a GEMM's sums: the scales, DGE, the bias and the addend, and the store to the output.
#pragma once

#include "kernels.h"
#include "workspace.h"

namespace fp4::cpu {

class Epilogue {
 public:
  Epilogue(const GemmArgs& args, Workspace& workspace);

  // Whether the output is the sums as they are.
  bool changes_nothing() const;
  // `sums` holds part of a row, and is overwritten. It may be the output itself.
  void finish(int64_t row, int64_t col, int64_t count, float* sums) const;

 private:
  void prefetch(int64_t row, int64_t col, int64_t count) const;
  void finish_piece(int64_t row, int64_t col, int64_t count, float* sums) const;

  const GemmArgs& args_;
  float* column_scales_;
  float* bias_ = nullptr;
};

// Multiplies a run of at most kRun by DGE's slopes. The weight has `cols` columns.
void apply_dge(const Dge& dge, int64_t row, int64_t col, int64_t cols, int64_t count, float* values);

}  // namespace fp4::cpu
