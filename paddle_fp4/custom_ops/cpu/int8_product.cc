#include "int8_product.h"

#include <mutex>

#include "avx2_gemm.h"
#include "bytes.h"
#include "epilogue.h"
#include "int8_matrix.h"
#include "int8_tiles.h"
#include "tile.h"

namespace fp4::cpu {
namespace {

constexpr int64_t kLargestDepth = 1 << 16;   // 127 * 127 * depth stays within int32
constexpr float kLargestRoundedCost = 3.f;   // with more sparse values, float32 is as fast
constexpr int64_t kColumnsPerUnrounded = 8;  // fewer would exceed that cost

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
// A rounded row's error is the same in every column. A large column of the other side would magnify that
// error, and a small one with a large gradient would raise it for all. In a weight gradient those columns are
// tokens, and in an input gradient the weight's output channels.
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

// About 16 evenly spaced rows.
Operand sample_of(Operand operand) {
  const int64_t every = ceil_div(operand.rows, 16);
  operand.rows = ceil_div(operand.rows, every);
  operand.stride *= every;
  return operand;
}

// The AVX2 GEMM needs one narrow side, which is never the gradient.
constexpr Int8Limits kWhole{127, 127};
constexpr Int8Limits kNarrowInput{kAvx2NarrowSide, 16};
constexpr Int8Limits kNarrowWeight{kAvx2NarrowSide, kAvx2NarrowSide};

// Both sides of a GEMM, converted.
struct Int8Operands {
  Int8Operands(Workspace& workspace, Int8Gemm gemm, const Operand& left, const Operand& right, int64_t depth,
               const std::vector<int32_t>& unrounded)
      : a(workspace, left, depth, gemm == Int8Gemm::avx2 && right.allows_rounding ? kNarrowInput : kWhole,
          unrounded),
        b(workspace, right, depth, gemm == Int8Gemm::avx2 && !right.allows_rounding ? kNarrowWeight : kWhole,
          unrounded) {
    // A gradient on the right makes this a weight gradient. Then a's rows are not tokens, and may decide.
    const Int8Matrix& exact = right.allows_rounding ? a : b;
    const float largest_cost = gemm == Int8Gemm::onednn ? 2.f : 1.5f;
    const bool has_few_unrounded = right.allows_rounding
                                       ? unrounded.empty() || b.relative_cost() <= kLargestRoundedCost
                                       : int64_t(unrounded.size()) <= depth / kColumnsPerUnrounded;
    beats_floats = exact.relative_cost() <= largest_cost && has_few_unrounded;
  }

  const Int8Matrix a, b;
  bool beats_floats;
};

// Puts the product together from its parts, a tile at a time: the int8 rows, their remainders, and the sparse
// values of each side.
class Int8Product {
 public:
  Int8Product(Workspace& workspace, const GemmPaths& paths, const GemmArgs& args,
              const Int8Operands& operands)
      : a_(operands.a), b_(operands.b), epilogue_(args, workspace), tiles_(paths, a_, b_) {
    by_b_remainders_ = tiles_.multiply(workspace, {0, a_.rows}, {b_.rows, b_.remainders()});
    of_a_remainders_ = tiles_.multiply(workspace, {a_.rows, a_.remainders()}, {0, b_.all_rows()});
    if (a_.sparse_count) transpose_b(workspace);
    if (b_.sparse_count) transpose_a(workspace, args);
  }

  void run() const {
    tiles_.for_each({0, a_.rows}, {0, b_.rows}, [this](const ProductTile& tile) { finish(tile); });
  }

 private:
  static constexpr int64_t kBand = ProductTile::kBandRows;
  // Not a power of two, so that a column of a band does not fall into one set of the cache.
  static constexpr int64_t kBandStride = ProductTile::kMaxCols + 16;

  void transpose_b(Workspace& workspace) {
    uint8_t* columns = workspace.take<uint8_t>(b_.width * b_.all_rows());
    for_each_tile(b_.all_rows(), b_.width, [&](Tile& tile) {
      tile.read_bytes(b_.integers, b_.stride);
      tile.write_transposed(columns, b_.all_rows());
    });
    b_columns_ = reinterpret_cast<int8_t*>(columns);
  }

  void transpose_a(Workspace& workspace, const GemmArgs& args) {
    const int64_t bands = ceil_div(a_.rows, kBand), band_size = a_.width * kBand;
    float* all_bands = workspace.take<float>(bands * band_size);
    parallel_ranges(bands, bands * band_size, [&](int64_t begin, int64_t end) {
      for (int64_t band = begin; band < end; ++band)
        transpose_band(args.a, args.depth, band * kBand, all_bands + band * band_size);
    });
    a_bands_ = all_bands;
  }

  // Decodes the rows from `first` on, as [depth, kBand]. Rows past the last are zeros.
  static void transpose_band(const Operand& operand, int64_t depth, int64_t first, float* out) {
    const auto* codes = static_cast<const uint8_t*>(operand.values.data) + first * operand.stride;
    alignas(64) uint8_t columns[Tile::kCols * kBand] = {};
    Tile tile;
    tile.row = tile.col = 0;
    tile.rows = std::min(kBand, operand.rows - first);
    for (int64_t col = 0; col < depth; col += Tile::kCols) {
      tile.cols = std::min(Tile::kCols, depth - col);
      tile.read_bytes(codes + col, operand.stride);
      tile.write_transposed(columns, kBand);
      load({columns, operand.values.dtype}, 0, tile.cols * kBand, out + col * kBand);
    }
  }

  void finish(const ProductTile& tile) const {
    const Range cols = tile.cols;
    const int64_t first_remainder = b_.remainders_before(cols.first);
    const Range remainders{first_remainder, b_.remainders_before(cols.end()) - first_remainder};
    // Only b's sparse values need more than one row at a time.
    const int64_t height = b_.sparse_count ? kBand : 1;
    alignas(64) float band[kBand][kBandStride];
    for (int64_t first = tile.rows.first; first < tile.rows.end(); first += height) {
      const int64_t count = std::min(height, tile.rows.end() - first);
      for (int64_t i = 0, row = first; i < count; ++i, ++row) {
        scale_sums(row, tile.sums_of(row), cols, remainders, band[i]);
        add_sparse_of_a(row, cols, remainders, band[i]);
      }
      if (b_.sparse_count) add_sparse_of_b(first / kBand, count, cols, band);
      for (int64_t i = 0; i < count; ++i) epilogue_.finish(first + i, cols.first, cols.count, band[i]);
    }
  }

  // `remainders` are those of b that belong to `cols`.
  void scale_sums(int64_t row, const int32_t* sums, Range cols, Range remainders,
                  float* __restrict values) const {
    const float* steps = b_.steps.data() + cols.first;
    const auto add_b_remainders = [&](const int32_t* remainder_sums, float step) {
      for (int64_t j = remainders.first; j < remainders.end(); ++j)
        values[b_.owners[j] - cols.first] += float(remainder_sums[j]) * (step * b_.steps[b_.rows + j]);
    };
    float step = a_.steps[row];
    for (int64_t j = 0; j < cols.count; ++j) values[j] = float(sums[j]) * (step * steps[j]);
    add_b_remainders(by_b_remainders_ + row * b_.remainders(), step);

    const int64_t remainder = a_.remainders_before(row);
    if (remainder == a_.remainders() || a_.owners[remainder] != row) return;
    sums = of_a_remainders_ + remainder * b_.all_rows();
    step = a_.steps[a_.rows + remainder];
    for (int64_t j = 0; j < cols.count; ++j) values[j] += float(sums[cols.first + j]) * (step * steps[j]);
    add_b_remainders(sums + b_.rows, step);
  }

  // sums[j] = the sparse row times b's int8 row `b_rows.first + j`
  void multiply_sparse(const SparseRow& sparse, Range b_rows, float* __restrict sums) const {
    constexpr int64_t kInRegisters = 64;
    const int64_t stride = b_.all_rows();
    const int8_t* columns = b_columns_ + b_rows.first;
    int64_t first = 0;
    for (; first + kInRegisters <= b_rows.count; first += kInRegisters) {
      float partial[kInRegisters] = {};
      for (const auto [column, value] : sparse)
        add_scaled_int8(columns + column * stride + first, value, partial);
      std::copy_n(partial, kInRegisters, sums + first);
    }
    if (first == b_rows.count) return;
    std::fill(sums + first, sums + b_rows.count, 0.f);
    for (const auto [column, value] : sparse) {
      for (int64_t j = first; j < b_rows.count; ++j) sums[j] += value * columns[column * stride + j];
    }
  }

  // a's sparse values times b's int8 rows.
  void add_sparse_of_a(int64_t row, Range cols, Range remainders, float* __restrict values) const {
    const SparseRow& sparse = a_.sparse[row];
    if (sparse.empty()) return;
    alignas(64) float sums[ProductTile::kMaxCols];
    multiply_sparse(sparse, cols, sums);
    const float* steps = b_.steps.data() + cols.first;
    for (int64_t j = 0; j < cols.count; ++j) values[j] += sums[j] * steps[j];
    multiply_sparse(sparse, {b_.rows + remainders.first, remainders.count}, sums);
    for (int64_t j = remainders.first; j < remainders.end(); ++j)
      values[b_.owners[j] - cols.first] += sums[j - remainders.first] * b_.steps[b_.rows + j];
  }

  // b's sparse values times the whole of a, for one band of rows.
  void add_sparse_of_b(int64_t band, int64_t rows, Range cols, float (*values)[kBandStride]) const {
    const float* a_columns = a_bands_ + band * a_.width * kBand;
    for (int64_t j = 0; j < cols.count; ++j) {
      const SparseRow& sparse = b_.sparse[cols.first + j];
      if (sparse.empty()) continue;
      float sums[kBand] = {};
      for (const auto [column, value] : sparse) {
        const float* a_column = a_columns + column * kBand;
#pragma omp simd
        for (int64_t i = 0; i < kBand; ++i) sums[i] += value * a_column[i];
      }
      for (int64_t i = 0; i < rows; ++i) values[i][j] += sums[i];
    }
  }

  const Int8Matrix &a_, &b_;
  const Epilogue epilogue_;
  const Int8Tiles tiles_;
  const int32_t* by_b_remainders_;     // a's own rows by b's remainders
  const int32_t* of_a_remainders_;     // a's remainders by all of b's rows
  const int8_t* b_columns_ = nullptr;  // b's int8 rows, transposed
  const float* a_bands_ = nullptr;     // a's values as [band, depth, kBand]
};

}  // namespace

bool try_gemm_in_int8(const Context& context, const GemmPaths& paths, const GemmArgs& args) {
  if (paths.int8 == Int8Gemm::none || !is_fp8(args.a) || !is_fp8(args.b)) return false;
  if (args.b.rows * args.depth < kSmallestNarrowOperand || args.depth > kLargestDepth) return false;
  std::vector<int32_t> unrounded;
  if (args.b.allows_rounding && args.promote) unrounded = outlier_columns(args.a, args.depth);
  if (args.a.allows_rounding && !args.b.allows_rounding) unrounded = outlier_columns(args.b, args.depth);

  // A few rows first, so that operands which don't fit cost little.
  Workspace workspace(context);
  const Int8Operands sample(workspace, paths.int8, sample_of(args.a), sample_of(args.b), args.depth,
                            unrounded);
  if (!sample.beats_floats) return false;
  const Int8Operands operands(workspace, paths.int8, args.a, args.b, args.depth, unrounded);
  if (!operands.beats_floats) return false;
  Int8Product(workspace, paths, args, operands).run();
  return true;
}

}  // namespace fp4::cpu
