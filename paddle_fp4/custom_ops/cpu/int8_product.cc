#include "int8_product.h"

#include <mutex>

#include "avx2_gemm.h"
#include "tile.h"
#include "vectors.h"

namespace fp4::cpu {
namespace {

// Below this many weights the conversion costs what the GEMM gains.
constexpr int64_t kSmallestOperand = 1 << 15;
constexpr int64_t kLargestDepth = 1 << 16;  // 127 * 127 * depth stays within int32
constexpr float kLargestRoundedCost = 3.f;  // with more sparse values, float32 is as fast

bool is_fp8(const Operand& operand) { return size_of(operand.values.dtype) == 1; }

// The largest magnitude in each column of an FP8 operand, with its rows' scales.
std::vector<float> column_amaxes(const Operand& operand, int64_t depth) {
  std::vector<float> amaxes(depth, 0.f);
  std::mutex mutex;
  parallel_ranges(operand.rows, operand.rows * depth / 16, [&, depth](int64_t begin, int64_t end) {
    std::vector<uint8_t> largest_codes(depth, 0);
    std::vector<float> sizes(depth);
    uint8_t* __restrict largest = largest_codes.data();
    for (int64_t row = begin; row < end; ++row) {
      const uint8_t* codes = static_cast<const uint8_t*>(operand.values.data) + row * operand.stride;
      for (int64_t j = 0, count = depth; j < count; ++j)
        largest[j] = std::max<uint8_t>(largest[j], codes[j] & 0x7F);
      // Rows that share a scale are compared as codes, and decoded once.
      const float scale = operand.scales[row];
      if (row + 1 < end && operand.scales[row + 1] == scale) continue;
      load({largest, operand.values.dtype}, 0, depth, sizes.data());
      std::fill_n(largest, depth, 0);
      const std::lock_guard<std::mutex> lock(mutex);
      for (int64_t j = 0; j < depth; ++j) amaxes[j] = std::max(amaxes[j], sizes[j] * scale);
    }
  });
  return amaxes;
}

// The columns whose amax is over 8 times the median one, or under an 8th of it.
//
// A rounded row's error is the same in every column. In a weight gradient, a token with a large input would
// magnify that error, and one with a small input and a large gradient would raise it for all.
std::vector<int32_t> outlier_columns(const Operand& operand, int64_t depth) {
  constexpr float kRatio = 8.f;
  const std::vector<float> amaxes = column_amaxes(operand, depth);
  std::vector<float> nonzero;
  std::copy_if(amaxes.begin(), amaxes.end(), std::back_inserter(nonzero),
               [](float amax) { return amax > 0.f; });
  if (nonzero.empty()) return {};
  const auto median = nonzero.begin() + nonzero.size() / 2;
  std::nth_element(nonzero.begin(), median, nonzero.end());
  std::vector<int32_t> columns;
  for (int32_t j = 0; j < depth; ++j) {
    if (amaxes[j] > *median * kRatio || amaxes[j] * kRatio < *median) columns.push_back(j);
  }
  return columns;
}

int8_t* transposed(const Context& context, const Int8Matrix& side) {
  uint8_t* columns = large_scratch<uint8_t>(context, side.stride * side.all_rows);
  for_each_tile(side.all_rows, side.stride, [&](Tile& tile) {
    for (int64_t i = 0; i < tile.rows; ++i)
      memcpy(tile.bytes[i], side.integers + (tile.row + i) * side.stride + tile.col, tile.cols);
    tile.write_bytes(columns, side.all_rows, true);
  });
  return reinterpret_cast<int8_t*>(columns);
}

}  // namespace

bool Int8Product::compute(const Context& context, const OneDnn& onednn, const GemmArgs& args,
                          float* product) {
  const bool vnni = onednn.has_integer();
  if (!(vnni || onednn.is_avx2()) || !is_fp8(args.a) || !is_fp8(args.b)) return false;
  if (args.b.rows * args.depth < kSmallestOperand || args.depth > kLargestDepth) return false;
  Int8Limits a_limits{127, 127}, b_limits{127, 127};
  if (!vnni && args.b.allows_rounding) a_limits = {kAvx2NarrowSide, 16};
  if (!vnni && !args.b.allows_rounding) b_limits = {kAvx2NarrowSide, kAvx2NarrowSide};
  // A gradient on the right makes this a weight gradient, where a's rows are not tokens and may have a say.
  const Int8Matrix& exact = args.b.allows_rounding ? a_ : b_;
  const float largest_cost = vnni ? 2.f : 1.5f;
  std::vector<int32_t> unrounded;
  if (args.b.allows_rounding && args.promote) unrounded = outlier_columns(args.a, args.depth);
  // A few rows first, so that operands which don't fit cost little.
  for (const int64_t samples : {int64_t(16), std::max(args.a.rows, args.b.rows)}) {
    b_.convert(context, args.b, args.depth, b_limits, ceil_div(args.b.rows, samples), unrounded);
    a_.convert(context, args.a, args.depth, a_limits, ceil_div(args.a.rows, samples));
    if (exact.relative_cost() > largest_cost) return false;
    if (!unrounded.empty() && b_.relative_cost() > kLargestRoundedCost) return false;
  }

  const int64_t depth = a_.stride, a_extra = a_.all_rows - a_.rows, b_extra = b_.all_rows - b_.rows;
  const auto multiply = [&](const int8_t* a, const int8_t* b, int64_t m, int64_t n, int32_t* out) {
    vnni ? onednn.multiply(a, b, m, n, depth, out) : multiply_avx2(a, b, m, n, depth, out);
  };
  right_ = large_scratch<int32_t>(context, a_.rows * b_extra);
  below_ = large_scratch<int32_t>(context, a_extra * b_.all_rows);
  multiply(a_.integers, b_.integers, a_.rows, b_.rows, reinterpret_cast<int32_t*>(product));
  multiply(a_.integers, b_.integers + b_.rows * depth, a_.rows, b_extra, right_);
  multiply(a_.integers + a_.rows * depth, b_.integers, a_extra, b_.all_rows, below_);
  if (a_.sparse_count()) b_columns_ = transposed(context, b_);
  b_has_sparse_ = b_.sparse_count();
  return true;
}

void Int8Product::add_sparse_of_a(int64_t row, float* __restrict values) const {
  const std::vector<Int8Matrix::SparseValue>& sparse = a_.sparse[row];
  const float* steps = b_.steps.data();
  for (int64_t first = 0; first < b_.all_rows && !sparse.empty(); first += kRun) {
    const int64_t count = std::min(kRun, b_.all_rows - first),
                  own = std::clamp<int64_t>(b_.rows - first, 0, count);
    float sums[kRun];
    std::fill_n(sums, count, 0.f);
    for (const auto [column, value] : sparse) {
      const int8_t* integers = b_columns_ + column * b_.all_rows + first;
      for (int64_t j = 0; j < count; ++j) sums[j] += value * integers[j];
    }
    for (int64_t j = 0; j < own; ++j) values[first + j] += sums[j] * steps[first + j];
    for (int64_t j = own; j < count; ++j) values[b_.owner[first + j - b_.rows]] += sums[j] * steps[first + j];
  }
}

void Int8Product::add_sparse_of_b(const GemmArgs& args, int64_t first, int64_t count, float* product) const {
  const Buffer<float> columns(a_.stride * kBand);
  Tile tile;
  tile.row = 0;
  tile.rows = kBand;
  for (tile.col = 0; tile.col < args.depth; tile.col += Tile::kCols) {
    tile.cols = std::min(Tile::kCols, args.depth - tile.col);
    for (int64_t i = 0; i < kBand; ++i) {
      load(args.a.values, (first + std::min(i, count - 1)) * args.a.stride + tile.col, tile.cols,
           tile.values[i]);
    }
    tile.write({columns, DType::f32}, kBand, true);
  }
  // Columns in strips, so that each line of the product is touched once.
  constexpr int64_t kStrip = 16;
  for (int64_t col = 0; col < b_.rows; col += kStrip) {
    const int64_t width = std::min(kStrip, b_.rows - col);
    float strip[kStrip][kBand], turned[kBand][kStrip];
    for (int64_t j = 0; j < width; ++j) {
      float sums[kBand] = {};
      for (const auto [column, value] : b_.sparse[col + j]) {
        const float* values = columns + column * kBand;
#pragma omp simd
        for (int64_t i = 0; i < kBand; ++i) sums[i] += value * values[i];
      }
      std::copy_n(sums, kBand, strip[j]);
    }
    for (int64_t j = 0; j < width; j += 4) {
      for (int64_t i = 0; i < kBand; i += 4)
        transpose_square<Float4>(&strip[j][i], kBand, &turned[i][j], kStrip);
    }
    for (int64_t i = 0; i < count; ++i) {
      float* __restrict values = product + (first + i) * b_.rows + col;
      for (int64_t j = 0; j < width; ++j) values[j] += turned[i][j];
    }
  }
}

void Int8Product::to_float(const GemmArgs& args, int64_t first, int64_t count, float* product) const {
  for (int64_t row = first; row < first + count; ++row) {
    scale_sums(row, product + row * b_.rows);
    add_sparse_of_a(row, product + row * b_.rows);
  }
  if (b_has_sparse_) add_sparse_of_b(args, first, count, product);
}

void Int8Product::scale_sums(int64_t row, float* __restrict values) const {
  const int64_t cols = b_.rows, extra = b_.all_rows - cols;
  const float* steps = b_.steps.data();
  const auto add_remainder_columns = [&](const int32_t* sums, float step) {
    for (int64_t j = 0; j < extra; ++j) values[b_.owner[j]] += float(sums[j]) * (step * steps[cols + j]);
  };
  float step = a_.steps[row];
  for (int64_t j = 0; j < cols; ++j) values[j] = float(int32_t(to_bits(values[j]))) * (step * steps[j]);
  add_remainder_columns(right_ + row * extra, step);
  if (a_.remainder[row] < 0) return;

  const int32_t* sums = below_ + (a_.remainder[row] - a_.rows) * b_.all_rows;
  step = a_.steps[a_.remainder[row]];
  for (int64_t j = 0; j < cols; ++j) values[j] += float(sums[j]) * (step * steps[j]);
  add_remainder_columns(sums + cols, step);
}

}  // namespace fp4::cpu
