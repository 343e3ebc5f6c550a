#include "float_product.h"

#include "epilogue.h"
#include "rows.h"

namespace fp4::cpu {
namespace {

// Up to this many weights, plain loops multiply a few tokens faster than oneDNN can be called. The choice
// ignores the number of tokens, so that a token's sums are always added in the same order.
constexpr int64_t kLargestLoopOperand = 2048;
constexpr int64_t kLoopCols = 16;

Side side_of(const Operand& operand) { return {operand.rows, operand.stride, operand.transposed}; }

// With the rows' padding.
int64_t stored_count(const Operand& operand, int64_t depth) {
  return (operand.transposed ? depth : operand.rows) * operand.stride;
}

const float* as_float32(Workspace& workspace, const Operand& operand, int64_t depth) {
  if (operand.values.dtype == DType::f32) return static_cast<const float*>(operand.values.data);
  const int64_t count = stored_count(operand, depth);
  float* values = workspace.take<float>(count);
  parallel_ranges(count, count, [&](int64_t begin, int64_t end) {
    load(operand.values, begin, end - begin, values + begin);
  });
  return values;
}

// For a bf16 or an FP8 operand.
const uint16_t* as_bf16(Workspace& workspace, const Operand& operand, int64_t depth) {
  if (operand.values.dtype == DType::bf16) return static_cast<const uint16_t*>(operand.values.data);
  const int64_t total = stored_count(operand, depth);
  uint16_t* halves = workspace.take<uint16_t>(total);
  for_each_run(1, total, [&](int64_t, int64_t first, int64_t count) {
    alignas(64) float values[kRun];
    load(operand.values, first, count, values);
    for (int64_t i = 0; i < count; ++i) halves[first + i] = uint16_t(to_bits(values[i]) >> 16);
  });
  return halves;
}

// Returns e such that every value of a bf16 or an FP8 operand is a multiple of 2^e.
int32_t lowest_bit_exponent(const Operand& operand, int64_t depth) {
  constexpr int32_t kOfFp8 = -16, kMantissaBits = 7;
  if (operand.values.dtype != DType::bf16) return kOfFp8;
  const auto* halves = static_cast<const uint16_t*>(operand.values.data);
  const int64_t count = stored_count(operand, depth);
  uint16_t smallest = 0x7F7F;
  parallel_ranges(count, count, [&](int64_t begin, int64_t end) {
    // Subtracting one turns zeros into the largest number, so that the minimum passes over them.
    uint16_t below = 0x7F7E;
    for (int64_t i = begin; i < end; ++i) below = std::min(below, uint16_t((halves[i] & 0x7FFF) - 1));
#pragma omp critical
    smallest = std::min<uint16_t>(smallest, below + 1);
  });
  return exponent_of(bf16_to_float(smallest)) - kMantissaBits;
}

// The bf16 instructions take a subnormal input for zero, and flush a subnormal sum. Neither occurs if all
// values and products are multiples of the smallest normal number, so any other operands go to float32.
bool is_exact_in_bf16(const GemmArgs& args) {
  constexpr int32_t kSmallestNormal = -126;
  for (const DType dtype : {args.a.values.dtype, args.b.values.dtype}) {
    if (dtype == DType::f32 || dtype == DType::f16) return false;
  }
  const int32_t a = lowest_bit_exponent(args.a, args.depth), b = lowest_bit_exponent(args.b, args.depth);
  return std::min({a, b, a + b}) >= kSmallestNormal;
}

// Whether the bf16 GEMM is worth planning. The number of tokens in `a` is ignored, as above.
bool is_large(const GemmArgs& args) {
  constexpr int64_t kThinnest = 16;
  const bool is_thin =
      args.depth < kThinnest || args.b.rows < kThinnest || (args.a.transposed && args.a.rows < kThinnest);
  return !is_thin && args.b.rows * args.depth >= kSmallestNarrowOperand;
}

struct Floats {
  Floats(const float* values, const Operand& operand)
      : data(values),
        row_step(operand.transposed ? 1 : operand.stride),
        depth_step(operand.transposed ? operand.stride : 1) {}

  const float* data;
  int64_t row_step, depth_step;
};

void multiply_in_loops(const GemmArgs& args, Floats a, Floats b, float* product) {
  const int64_t rows = args.a.rows, cols = args.b.rows, depth = args.depth;
  parallel_ranges(rows, rows * cols * depth / kLoopCols, [&](int64_t begin, int64_t end) {
    Workspace workspace;
    float* __restrict panel = workspace.take<float>(depth * kLoopCols);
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

// product = a @ b.T
void multiply(const Context& context, const GemmPaths& paths, const GemmArgs& args, float* product) {
  Workspace workspace(context);
  const Side a_side = side_of(args.a), b_side = side_of(args.b);
  const int64_t depth = args.depth;
  if (paths.bf16 && is_large(args) && is_exact_in_bf16(args)) {
    const uint16_t *a = as_bf16(workspace, args.a, depth), *b = as_bf16(workspace, args.b, depth);
    return Matmul(paths.onednn, Matmul::Type::bf16, a_side, b_side, depth, thread_count()).run(a, b, product);
  }
  const float *a = as_float32(workspace, args.a, depth), *b = as_float32(workspace, args.b, depth);
  if (!paths.onednn.is_loaded() || round_up(args.b.rows, kLoopCols) * depth <= kLargestLoopOperand) {
    return multiply_in_loops(args, {a, args.a}, {b, args.b}, product);
  }
  paths.onednn.sgemm(a, a_side, b, b_side, depth, product);
}

}  // namespace

void gemm_in_floats(const Context& context, const GemmPaths& paths, const GemmArgs& args) {
  const int64_t rows = args.a.rows, cols = args.b.rows;
  Workspace workspace(context);
  const Epilogue epilogue(args, workspace);
  const bool in_place = args.out.dtype == DType::f32 && args.addend.data != args.out.data;
  float* product = in_place ? static_cast<float*>(args.out.data) : workspace.take<float>(rows * cols);
  multiply(context, paths, args, product);
  if (epilogue.changes_nothing()) return;
  for_each_run(rows, cols, [&](int64_t row, int64_t col, int64_t count) {
    epilogue.finish(row, col, count, product + row * cols + col);
  });
}

}  // namespace fp4::cpu
