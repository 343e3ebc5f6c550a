#include "float_product.h"

#include "rows.h"

namespace fp4::cpu {
namespace {

// Up to this many weights, plain loops multiply a few tokens faster than oneDNN can be called. The choice
// ignores the number of tokens, so that a token's sums are always added in the same order.
constexpr int64_t kLargestLoopOperand = 2048;
constexpr int64_t kLoopCols = 16;

// How many values an operand needs decoded.
int64_t narrow_count(const Operand& operand, int64_t depth) {
  if (operand.values.dtype == DType::f32) return 0;
  return (operand.transposed ? depth : operand.rows) * operand.stride;
}

struct Floats {
  const float* data;
  int64_t row_step, depth_step;
};

Floats decoded(const Operand& operand, int64_t depth, float* room) {
  const int64_t count = narrow_count(operand, depth);
  parallel_ranges(count, count, [&](int64_t begin, int64_t end) {
    load(operand.values, begin, end - begin, room + begin);
  });
  const float* data = count ? room : static_cast<const float*>(operand.values.data);
  return operand.transposed ? Floats{data, 1, operand.stride} : Floats{data, operand.stride, 1};
}

void multiply_in_loops(const GemmArgs& args, Floats a, Floats b, float* product) {
  const int64_t rows = args.a.rows, cols = args.b.rows, depth = args.depth;
  parallel_ranges(rows, rows * cols * depth / kLoopCols, [&](int64_t begin, int64_t end) {
    const Buffer<float> buffer(depth * kLoopCols);
    float* __restrict panel = buffer;
    for (int64_t first = 0; first < cols; first += kLoopCols) {
      const int64_t count = std::min(kLoopCols, cols - first);
      for (int64_t j = 0; j < kLoopCols; ++j) {
        const float* from = b.data + std::min(first + j, cols - 1) * b.row_step;
        for (int64_t k = 0; k < depth; ++k) panel[k * kLoopCols + j] = from[k * b.depth_step];
      }
      for (int64_t i = begin; i < end; ++i) {
        float sums[kLoopCols] = {};
        for (int64_t k = 0; k < depth; ++k) {
          const float value = a.data[i * a.row_step + k * a.depth_step];
#pragma omp simd
          for (int64_t j = 0; j < kLoopCols; ++j) sums[j] += value * panel[k * kLoopCols + j];
        }
        std::copy_n(sums, count, product + i * cols + first);
      }
    }
  });
}

}  // namespace

void multiply_floats(const Context& context, const OneDnn& onednn, const GemmArgs& args, float* product) {
  const Buffer<float> a_room(context, narrow_count(args.a, args.depth));
  const Buffer<float> b_room(context, narrow_count(args.b, args.depth));
  const Floats a = decoded(args.a, args.depth, a_room), b = decoded(args.b, args.depth, b_room);
  if (!onednn.has_float() || round_up(args.b.rows, kLoopCols) * args.depth <= kLargestLoopOperand) {
    return multiply_in_loops(args, a, b, product);
  }
  onednn.multiply(a.data, args.a.stride, args.a.transposed, b.data, args.b.stride, args.b.transposed,
                  args.a.rows, args.b.rows, args.depth, product);
}

}  // namespace fp4::cpu
