#include "tile.h"

namespace fp4::cpu {
namespace {

using Float4 = float __attribute__((vector_size(16), may_alias));
using Int4 = int32_t __attribute__((vector_size(16)));

template <int... kIndex>
Float4 shuffle(Float4 a, Float4 b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Int4{kIndex...});
#endif
}

void transpose_4x4(const float* from, float* to) {
  const auto row = [&](int i) { return *reinterpret_cast<const Float4*>(from + i * Tile::kCols); };
  const auto column = [&](int i) -> Float4& { return *reinterpret_cast<Float4*>(to + i * Tile::kRows); };
  const Float4 a = shuffle<0, 4, 1, 5>(row(0), row(1)), b = shuffle<0, 4, 1, 5>(row(2), row(3));
  const Float4 c = shuffle<2, 6, 3, 7>(row(0), row(1)), d = shuffle<2, 6, 3, 7>(row(2), row(3));
  column(0) = shuffle<0, 1, 4, 5>(a, b);
  column(1) = shuffle<2, 3, 6, 7>(a, b);
  column(2) = shuffle<0, 1, 4, 5>(c, d);
  column(3) = shuffle<2, 3, 6, 7>(c, d);
}

}  // namespace

void Tile::read(const Source& source) {
  for (int64_t i = 0; i < rows; ++i) read_source(source, row + i, col, cols, values[i]);
}

void Tile::write(Output out, int64_t stride, bool transpose) const {
  if (!transpose) {
    for (int64_t i = 0; i < rows; ++i) store(values[i], cols, out, (row + i) * stride + col);
    return;
  }
  // A whole cache line of each row at a time. Lanes past the tile's edge are moved but never stored.
  constexpr int64_t kStrip = 16;
  alignas(64) float strip[kStrip][kRows];
  for (int64_t first = 0; first < cols; first += kStrip) {
    for (int64_t i = 0; i < rows; i += 4) {
      for (int64_t j = 0; j < kStrip; j += 4) transpose_4x4(&values[i][first + j], &strip[j][i]);
    }
    for (int64_t j = 0; j < std::min(kStrip, cols - first); ++j) {
      store(strip[j], rows, out, (col + first + j) * stride + row);
    }
  }
}

void zero_padding(Output out, int64_t rows, int64_t cols, int64_t stride) {
  const int64_t size = size_of(out.dtype);
  for (int64_t i = 0; i < rows && stride > cols; ++i) {
    memset(static_cast<char*>(out.data) + (i * stride + cols) * size, 0, (stride - cols) * size);
  }
}

ColumnSums::ColumnSums(const Context& context, const Source& source, float* out)
    : bands_(ceil_div(source.rows, Tile::kRows)),
      cols_(source.cols),
      out_(out),
      partial_(out ? context.scratch<float>(bands_ * cols_) : nullptr) {}

void ColumnSums::add(const Tile& tile) const {
  if (!out_) return;
  float* __restrict sums = partial_ + tile.row / Tile::kRows * cols_ + tile.col;
  std::fill_n(sums, tile.cols, 0.f);
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t j = 0; j < tile.cols; ++j) sums[j] += tile.values[i][j];
  }
}

void ColumnSums::finish() const {
  if (!out_) return;
  std::fill_n(out_, cols_, 0.f);
  for (int64_t band = 0; band < bands_; ++band) {
    for (int64_t j = 0; j < cols_; ++j) out_[j] += partial_[band * cols_ + j];
  }
}

}  // namespace fp4::cpu
