#include "int8_tiles.h"

#include "threads.h"

namespace fp4::cpu {
namespace {

// Both GEMMs pack a tile's part of b anew, and many rows of a make that cheap.
constexpr int64_t kMaxTileRows = 512, kMinTileSide = 64;
constexpr int64_t kTilesPerThread = 4;

struct TileShape {
  int64_t rows, cols;
};

TileShape choose_tile_shape(int64_t rows, int64_t cols) {
  const int64_t wanted = thread_count() == 1 ? 1 : kTilesPerThread * thread_count();
  int64_t down = ceil_div(rows, kMaxTileRows), across = ceil_div(cols, ProductTile::kMaxCols);
  while (down * across < wanted && std::max(rows / down, cols / across) >= 2 * kMinTileSide) {
    (rows / down >= cols / across ? down : across) *= 2;
  }
  return {round_up(ceil_div(rows, down), ProductTile::kBandRows),
          round_up(ceil_div(cols, across), kMinTileSide)};
}

std::vector<RowSummary> summarize_rows(const Int8Matrix& matrix) {
  std::vector<RowSummary> summaries(matrix.all_rows());
  parallel_ranges(matrix.all_rows(), matrix.all_rows() * matrix.stride, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      summaries[row] = summarize_row(matrix.integers + row * matrix.stride, matrix.stride);
  });
  return summaries;
}

}  // namespace

Int8Tiles::Int8Tiles(const GemmPaths& paths, const Int8Matrix& a, const Int8Matrix& b)
    : paths_(paths), a_(a), b_(b) {
  if (paths.int8 != Int8Gemm::avx2) return;
  a_summaries_ = summarize_rows(a);
  b_summaries_ = summarize_rows(b);
}

void Int8Tiles::for_each(Range a_rows, Range b_rows,
                         const std::function<void(const ProductTile&)>& finish) const {
  if (a_rows.count == 0 || b_rows.count == 0) return;
  const TileShape shape = choose_tile_shape(a_rows.count, b_rows.count);
  const int64_t depth = a_.stride;
  const int64_t down = ceil_div(a_rows.count, shape.rows), across = ceil_div(b_rows.count, shape.cols);
  // A multiply-add takes a small part of the time that other kernels spend on an element.
  const int64_t elements = a_rows.count * b_rows.count * depth / 32;
  parallel_ranges(down * across, elements, [&](int64_t begin, int64_t end) {
    Workspace workspace;
    int32_t* sums = workspace.take<int32_t>(round_up(shape.rows, kAvx2TileRows) * shape.cols);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = a_rows.first + index / across * shape.rows;
      const int64_t col = b_rows.first + index % across * shape.cols;
      const Range rows{row, std::min(shape.rows, a_rows.end() - row)};
      const Range cols{col, std::min(shape.cols, b_rows.end() - col)};
      const int8_t *a = a_.integers + row * depth, *b = b_.integers + col * depth;
      // oneDNN compiles code for each shape, and rounding the shapes up leaves far fewer.
      const TileShape padded{round_up(rows.count, Int8Matrix::kRowGroup),
                             round_up(cols.count, Int8Matrix::kRowGroup)};
      static_assert(Int8Matrix::kRowGroup % kAvx2TileCols == 0);
      if (paths_.int8 == Int8Gemm::onednn) {
        const Side a_side{padded.rows, depth, false}, b_side{padded.cols, depth, false};
        Matmul(paths_.onednn, Matmul::Type::int8, a_side, b_side, depth, 1).run(a, b, sums);
      } else {
        multiply_avx2({a, &a_summaries_[row], rows.count}, {b, &b_summaries_[col], cols.count}, depth, sums,
                      padded.cols);
      }
      finish({rows, cols, sums, padded.cols});
    }
  });
}

const int32_t* Int8Tiles::multiply(Workspace& workspace, Range a_rows, Range b_rows) const {
  int32_t* product = workspace.take<int32_t>(a_rows.count * b_rows.count);
  for_each(a_rows, b_rows, [&](const ProductTile& tile) {
    for (int64_t row = tile.rows.first; row < tile.rows.end(); ++row) {
      int32_t* to = product + (row - a_rows.first) * b_rows.count + (tile.cols.first - b_rows.first);
      std::copy_n(tile.sums_of(row), tile.cols.count, to);
    }
  });
  return product;
}

}  // namespace fp4::cpu
