#include "tile.h"

#include "vectors.h"

namespace fp4::cpu {
namespace {

// Calls store_run(elements, count, offset in the output) on each row of the tile, or of its transpose.
template <typename Vector, typename T, typename Store>
void write_runs(const Tile& tile, const T (*elements)[Tile::kCols], int64_t stride, bool transpose,
                Store store_run) {
  if (!transpose) {
    for (int64_t i = 0; i < tile.rows; ++i)
      store_run(elements[i], tile.cols, (tile.row + i) * stride + tile.col);
    return;
  }
  // Lanes past the tile's edge are moved but never stored.
  constexpr int64_t kStrip = 16, kLanes = sizeof(Vector) / sizeof(T);
  alignas(64) T strip[kStrip][Tile::kRows];
  for (int64_t first = 0; first < tile.cols; first += kStrip) {
    for (int64_t i = 0; i < tile.rows; i += kLanes) {
      for (int64_t j = 0; j < kStrip; j += kLanes) {
        transpose_square<Vector>(&elements[i][first + j], Tile::kCols, &strip[j][i], Tile::kRows);
      }
    }
    for (int64_t j = 0; j < std::min(kStrip, tile.cols - first); ++j) {
      store_run(strip[j], tile.rows, (tile.col + first + j) * stride + tile.row);
    }
  }
}

}  // namespace

void Tile::read(const Source& source) {
  for (int64_t i = 0; i < rows; ++i) read_source(source, row + i, col, cols, values[i]);
}

void Tile::write(Output out, int64_t stride, bool transpose) const {
  write_runs<Float4>(*this, values, stride, transpose, [&](const float* run, int64_t count, int64_t offset) {
    store(run, count, out, offset);
  });
}

void Tile::write_bytes(uint8_t* out, int64_t stride, bool transpose) const {
  write_runs<Byte16>(*this, bytes, stride, transpose, [&](const uint8_t* run, int64_t count, int64_t offset) {
    memcpy(out + offset, run, count);
  });
}

void zero_padding(Output out, int64_t rows, int64_t cols, int64_t stride) {
  const int64_t size = size_of(out.dtype);
  for (int64_t i = 0; i < rows && stride > cols; ++i) {
    memset(static_cast<char*>(out.data) + (i * stride + cols) * size, 0, (stride - cols) * size);
  }
}

RowAmaxes::RowAmaxes(const Context& context, int64_t rows, int64_t cols, float* out)
    : rows_(rows),
      across_(ceil_div(cols, Tile::kCols)),
      out_(out),
      partial_(context, out ? rows * across_ : 0) {}

void RowAmaxes::add(const Tile& tile) const {
  if (!out_) return;
  for (int64_t i = 0; i < tile.rows; ++i) {
    partial_[(tile.row + i) * across_ + tile.col / Tile::kCols] =
        amax_from_bits(amax_bits(tile.values[i], tile.cols));
  }
}

void RowAmaxes::finish() const {
  if (!out_) return;
  for (int64_t row = 0; row < rows_; ++row)
    out_[row] = amax_from_bits(amax_bits(partial_ + row * across_, across_));
}

ColumnSums::ColumnSums(const Context& context, const Source& source, float* out)
    : bands_(ceil_div(source.rows, Tile::kRows)),
      cols_(source.cols),
      out_(out),
      partial_(context, out ? bands_ * cols_ : 0) {}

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
