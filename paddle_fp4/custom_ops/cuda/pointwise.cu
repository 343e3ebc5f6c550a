// Elementwise kernels: DGE outside a GEMM, the sum of the ranks' partial products, and the per-token factors
// that balance an input against its gradient. A thread takes one chunk of a row, or one token.
#include "chunks.cuh"
#include "functions.h"
#include "scales.h"

namespace fp4::gpu {
namespace {

struct Span {
  int64_t row, col, index;
  int count;  // 0 past the last row
};

Grid grid_over_chunks(int64_t rows, int64_t cols) { return grid_over(rows * ceil_div(cols, kChunk)); }

FP4_DEVICE Span thread_span(int64_t rows, int64_t cols) {
  const int64_t row = item_index() / ceil_div(cols, kChunk);
  const int64_t col = (item_index() - row * ceil_div(cols, kChunk)) * kChunk;
  return {row, col, row * cols + col, row < rows ? count_before(cols, col) : 0};
}

__global__ void apply_dge(const DgeArgs args) {
  const Span at = thread_span(args.rows, args.cols);
  if (at.count == 0) return;
  const Dge& dge = args.dge;
  const Chunk<float> weight = fetch(dge.weight, at.index, at.count);
  const Chunk<float> given = args.values.data ? fetch(args.values, at.index, at.count) : Chunk<float>{};
  const Values column_scales = load_factors(dge.by_row ? Factors{} : dge.scales, at.col, args.cols);
  const float row_scale = dge.by_row ? dge.scales[at.row] : 1.f;
  const Values weights = unpack(weight, dge.weight.dtype), values = unpack(given, args.values.dtype);
  Values out;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float slope = weight_dge(weights[i], dge.by_row ? row_scale : column_scales[i], dge.k, dge.limit);
    out[i] = args.values.data ? values[i] * slope : slope;
  }
  store_values(args.out, at.index, out, at.count);
}

__global__ void add_parts(const __grid_constant__ SumArgs args) {
  const Span at = thread_span(args.rows, args.cols);
  if (at.count == 0) return;
  Values total = load_values({args.parts[0], args.dtype}, at.index, at.count);
  const auto add = [&](Input term, int64_t index) {
    const Values values = load_values(term, index, at.count);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) total[i] += values[i];
  };
#pragma unroll 1
  for (int part = 1; part < args.count; ++part) add({args.parts[part], args.dtype}, at.index);
  if (args.bias.data) add(args.bias, at.col);
  if (args.addend.data) add(args.addend, at.index);
  store_values(args.out, at.index, total, at.count);
}

struct BalanceTokens {
  static constexpr int kThreads = 256, kResident = 0;
  BalanceArgs args;

  FP4_DEVICE void operator()(Block block) const {
    const int64_t token = block.item();
    if (token >= args.tokens) return;
    const TokenFactors factors = token_factors(args.input_amaxes[token], args.gradient_amaxes[token]);
    args.input_factors[token] = factors.input;
    args.gradient_factors[token] = factors.gradient;
  }
};

}  // namespace

void balance(const Context& context, const BalanceArgs& args) {
  launch(context, grid_over(args.tokens), BalanceTokens{args});
}

void dge(const Context& context, const DgeArgs& args) {
  launch(context, grid_over_chunks(args.rows, args.cols), apply_dge, args);
}

void sum(const Context& context, const SumArgs& args) {
  launch(context, grid_over_chunks(args.rows, args.cols), add_parts, args);
}

}  // namespace fp4::gpu
