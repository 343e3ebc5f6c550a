// The GEMM with its epilogue, DGE and ordered sums. Every FP4 and FP8 value is exact in float32, so
// the operands are decoded and oneDNN multiplies them, unless they fit int8.
#include "device.h"
#include "functions.h"
#include "integer_product.h"
#include "rows.h"

namespace fp4::cpu {
namespace {

const float* decoded(const Context& context, const Operand& operand, int64_t depth) {
  if (operand.values.dtype == DType::f32) return static_cast<const float*>(operand.values.data);
  const int64_t elements = (operand.transposed ? depth : operand.rows) * operand.stride;
  float* values = large_scratch<float>(context, elements);
  for_each_run(1, elements, [&](int64_t, int64_t first, int64_t count) {
    load(operand.values, first, count, values + first);
  });
  return values;
}

void multiply_in_loops(const GemmArgs& args, const float* a, const float* b, float* product) {
  const auto steps = [](const Operand& x) {
    return x.transposed ? std::pair{int64_t(1), x.stride} : std::pair{x.stride, int64_t(1)};
  };
  const std::pair<int64_t, int64_t> a_step = steps(args.a), b_step = steps(args.b);
  for_each_run(args.a.rows, args.b.rows, [&](int64_t i, int64_t first, int64_t count) {
    for (int64_t j = first; j < first + count; ++j) {
      const float *left = a + i * a_step.first, *right = b + j * b_step.first;
      float total = 0.f;
#pragma omp simd reduction(+ : total)
      for (int64_t k = 0; k < args.depth; ++k) total += left[k * a_step.second] * right[k * b_step.second];
      product[i * args.b.rows + j] = total;
    }
  });
}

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
  for (int64_t i = 0; i < count; ++i) values[i] *= weight_dge(weights[i], scales[i], k, limit);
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
  const Operand &a = args.a, &b = args.b;
  const int64_t rows = a.rows, cols = b.rows;
  if (rows == 0 || cols == 0) return;
  prefer_huge_pages(args.out.data, rows * cols * size_of(args.out.dtype));
  const bool in_place = args.out.dtype == DType::f32 && args.addend.data != args.out.data;
  float* product = in_place ? static_cast<float*>(args.out.data) : large_scratch<float>(context, rows * cols);

  IntegerProduct integers;
  const bool in_integers = integers.compute(context, onednn_, args, product);
  if (!in_integers) {
    const float *left = decoded(context, a, args.depth), *right = decoded(context, b, args.depth);
    if (onednn_.has_float() && args.depth > 0) {
      onednn_.multiply(left, a.stride, a.transposed, right, b.stride, b.transposed, rows, cols, args.depth,
                       product);
    } else {
      multiply_in_loops(args, left, right, product);
    }
  }
  parallel_ranges(rows, rows * cols, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* values = product + row * cols;
      if (in_integers) integers.to_float(row, values);
      for (int64_t col = 0; col < cols; col += kRun)
        finish_run(args, row, col, std::min(kRun, cols - col), values + col);
      if (!in_place) store(values, cols, args.out, row * cols);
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
