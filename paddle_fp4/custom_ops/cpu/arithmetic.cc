// The GEMM, DGE, the per-token factors of `balance`, and ordered sums.
#include "device.h"
#include "epilogue.h"
#include "float_product.h"
#include "int8_product.h"
#include "rows.h"

namespace fp4::cpu {

void CpuKernels::gemm(const Context& context, const GemmArgs& args) const {
  const int64_t elements = args.a.rows * args.b.rows;
  if (elements == 0) return;
  prefer_huge_pages(args.out.data, elements * size_of(args.out.dtype));
  if (!try_gemm_in_int8(context, paths_, args)) gemm_in_floats(context, paths_, args);
}

void CpuKernels::dge(const Context&, const DgeArgs& args) const {
  for_each_run(args.rows, args.cols, [&](int64_t row, int64_t col, int64_t count) {
    float values[kRun];
    std::fill_n(values, count, 1.f);
    if (args.values.data) load(args.values, row * args.cols + col, count, values);
    apply_dge(args.dge, row, col, args.cols, count, values);
    store(values, count, args.out, row * args.cols + col);
  });
}

void CpuKernels::balance(const Context&, const BalanceArgs& args) const {
  for (int64_t token = 0; token < args.tokens; ++token) {
    const TokenFactors factors = token_factors(args.input_amaxes[token], args.gradient_amaxes[token]);
    args.input_factors[token] = factors.input;
    args.gradient_factors[token] = factors.gradient;
  }
}

void CpuKernels::sum(const Context&, const SumArgs& args) const {
  prefer_huge_pages(args.out.data, args.rows * args.cols * size_of(args.out.dtype));
  for_each_run(args.rows, args.cols, [&](int64_t row, int64_t col, int64_t count) {
    const int64_t offset = row * args.cols + col;
    float values[kRun];
    load({args.parts[0], args.dtype}, offset, count, values);
    for (int part = 1; part < args.count; ++part) add(values, count, {args.parts[part], args.dtype}, offset);
    add(values, count, args.bias, col);
    add(values, count, args.addend, offset);
    store(values, count, args.out, offset);
  });
}

}  // namespace fp4::cpu
