// The GEMM with its epilogue, DGE, the per-token factors of `balance`, and ordered sums.
#include "device.h"
#include "float_product.h"
#include "functions.h"
#include "int8_product.h"
#include "rows.h"

namespace fp4::cpu {
namespace {

void fill_factors(Factors factors, int64_t first, int64_t count, float* to) {
  std::fill_n(to, count, 1.f);
  multiply(to, count, factors, first);
}

void apply_dge(const Dge& dge, int64_t row, int64_t col, int64_t cols, int64_t count,
               float* __restrict values) {
  if (!dge.weight.data) return;
  float weights[kRun], scales[kRun];
  load(dge.weight, row * cols + col, count, weights);
  if (dge.by_row) {
    std::fill_n(scales, count, dge.scales[row]);
  } else {
    fill_factors(dge.scales, col, count, scales);
  }
  const float k = dge.k, limit = dge.limit;
  // As one loop, weight_dge is too long a dependency chain for the processor to overlap its iterations.
  float scaled[kRun], powers[kRun];
  for (int64_t i = 0; i < count; ++i) {
    scaled[i] = dge_scaled(weights[i], scales[i]);
    powers[i] = dge_distance(scaled[i]);
  }
  for (int64_t i = 0; i < count; ++i) powers[i] = dge_exponent(powers[i], k);
  for (int64_t i = 0; i < count; ++i) powers[i] = exp2_of(powers[i]);
  for (int64_t i = 0; i < count; ++i) values[i] *= dge_slope(scaled[i], powers[i], k, limit);
}

// `values` holds a run of the product, and is overwritten.
void finish_run(const GemmArgs& args, int64_t row, int64_t col, int64_t count, float* __restrict values) {
  const int64_t cols = args.b.rows;
  float scales[kRun];
  fill_factors(args.b.scales, col, count, scales);
  const float alpha = args.alpha, row_scale = args.a.scales[row];
  for (int64_t i = 0; i < count; ++i) values[i] = values[i] * alpha * (row_scale * scales[i]);
  apply_dge(args.dge, row, col, cols, count, values);
  add(values, count, args.bias, col);
  add(values, count, args.addend, row * cols + col);
}

}  // namespace

void CpuKernels::gemm(const Context& context, const GemmArgs& args) const {
  const int64_t rows = args.a.rows, cols = args.b.rows;
  if (rows == 0 || cols == 0) return;
  prefer_huge_pages(args.out.data, rows * cols * size_of(args.out.dtype));
  const bool in_place = args.out.dtype == DType::f32 && args.addend.data != args.out.data;
  const Buffer<float> scratch(context, in_place ? 0 : rows * cols);
  float* product = in_place ? static_cast<float*>(args.out.data) : scratch;

  Int8Product integers;
  const bool in_integers = integers.compute(context, onednn_, args, product);
  if (!in_integers) multiply_floats(context, onednn_, args, product);
  parallel_ranges(rows, rows * cols, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += Int8Product::kBand) {
      const int64_t count = std::min(Int8Product::kBand, end - first);
      if (in_integers) integers.to_float(args, first, count, product);
      for (int64_t row = first; row < first + count; ++row) {
        float* values = product + row * cols;
        for (int64_t col = 0; col < cols; col += kRun)
          finish_run(args, row, col, std::min(kRun, cols - col), values + col);
        if (!in_place) store(values, cols, args.out, row * cols);
      }
    }
  });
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
