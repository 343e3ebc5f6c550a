#include "tile.h"

#include "vectors.h"

namespace fp4::cpu {
namespace {

// A whole row or column of a tile has a size that the compiler knows, and is copied without a call.
template <typename T>
FP4_INLINE void copy_run(const T* from, int64_t count, T* to) {
  if (count == Tile::kRows) return void(memcpy(to, from, Tile::kRows * sizeof(T)));
  if (count == Tile::kCols) return void(memcpy(to, from, Tile::kCols * sizeof(T)));
  memcpy(to, from, count * sizeof(T));
}

template <typename Vector, typename T>
void transpose_into(const Tile& tile, const T (*elements)[Tile::kCols], Output out, int64_t stride) {
  // Lanes past the tile's edge are moved but never stored.
  constexpr int64_t kStrip = 16, kLanes = sizeof(Vector) / sizeof(T);
  alignas(64) T strip[kStrip][Tile::kRows];
  for (int64_t first = 0; first < tile.cols; first += kStrip) {
    const int64_t corner = (tile.col + first) * stride + tile.row;
    for (int64_t j = 2 * kStrip; j < 3 * kStrip; ++j)
      prefetch_run({out.data, out.dtype}, corner + j * stride, tile.rows);
    for (int64_t i = 0; i < tile.rows; i += kLanes) {
      for (int64_t j = 0; j < kStrip; j += kLanes) {
        transpose_square<Vector>(&elements[i][first + j], Tile::kCols, &strip[j][i], Tile::kRows);
      }
    }
    for (int64_t j = 0; j < std::min(kStrip, tile.cols - first); ++j) {
      copy_run(strip[j], tile.rows, static_cast<T*>(out.data) + corner + j * stride);
    }
  }
}

}  // namespace

void Tile::read(const Source& source) {
  for (int64_t i = 0; i < rows; ++i) read_source(source, row + i, col, cols, values[i]);
}

void Tile::prefetch_next(const Source& source, int64_t i) const {
  const bool is_last = col + kCols >= source.cols;
  const int64_t next_row = is_last ? row + kRows + i : row + i, next_col = is_last ? 0 : col + kCols;
  prefetch_run({source.data, source.dtype}, next_row * source.stored_cols + next_col, kCols);
}

void Tile::read_bytes(const void* matrix, int64_t stride) {
  for (int64_t i = 0; i < rows; ++i)
    copy_run(static_cast<const uint8_t*>(matrix) + (row + i) * stride + col, cols, bytes[i]);
}

void Tile::write(Output out, int64_t stride, bool transpose) {
  if (!transpose) {
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t offset = (row + i) * stride + col;
      prefetch_run({out.data, out.dtype}, offset + kCols, kCols);
      store(values[i], cols, out, offset);
    }
  } else if (out.dtype == DType::f32) {
    transpose_into<Float4>(*this, values, out, stride);
  } else {
    for (int64_t i = 0; i < rows; ++i) store(values[i], cols, {halves[i], out.dtype}, 0);
    write_transposed(static_cast<uint16_t*>(out.data), stride);
  }
}

void Tile::write_transposed(uint8_t* out, int64_t stride) const {
  transpose_into<Byte16>(*this, bytes, {out, DType::u8}, stride);
}

void Tile::write_transposed(uint16_t* out, int64_t stride) const {
  transpose_into<Half8>(*this, halves, {out, DType::i16}, stride);
}

void zero_padding(Output out, int64_t rows, int64_t cols, int64_t stride) {
  const int64_t size = size_of(out.dtype);
  for (int64_t i = 0; i < rows && stride > cols; ++i) {
    memset(static_cast<char*>(out.data) + (i * stride + cols) * size, 0, (stride - cols) * size);
  }
}

RowAmaxes::RowAmaxes(Workspace& workspace, int64_t rows, int64_t cols, float* out)
    : rows_(rows),
      across_(ceil_div(cols, Tile::kCols)),
      out_(out),
      partial_(workspace.take<float>(out ? rows * across_ : 0)) {}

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

ColumnSums::ColumnSums(Workspace& workspace, const Source& source, float* out)
    : bands_(ceil_div(source.rows, Tile::kRows)),
      cols_(source.cols),
      out_(out),
      partial_(workspace.take<float>(out ? bands_ * cols_ : 0)) {}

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
