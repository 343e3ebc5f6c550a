// Cache-sized pieces of a matrix, for the kernels that may transpose.
#pragma once

#include "rows.h"

namespace fp4::cpu {

struct Tile {
  static constexpr int64_t kRows = 64, kCols = 256;
  int64_t row, col, rows, cols;
  alignas(64) float values[kRows][kCols];
  // Narrow outputs are transposed after their cast, which costs less.
  alignas(64) uint16_t halves[kRows][kCols];
  alignas(64) uint8_t bytes[kRows][kCols];

  void read(const Source& source);
  // Starts to fetch row `i` of the tile that is read next. It pays between rows of arithmetic.
  void prefetch_next(const Source& source, int64_t i) const;
  void read_bytes(const void* matrix, int64_t stride);
  // Writes `values` as f32, bf16 or f16.
  void write(Output out, int64_t stride, bool transpose);
  // These write `bytes`, and `halves`.
  void write_transposed(uint8_t* out, int64_t stride) const;
  void write_transposed(uint16_t* out, int64_t stride) const;
};

template <typename Body>
void for_each_tile(int64_t rows, int64_t cols, Body body) {
  const int64_t across = ceil_div(cols, Tile::kCols);
  parallel_ranges(ceil_div(rows, Tile::kRows) * across, rows * cols, [&](int64_t begin, int64_t end) {
    Tile tile;
    for (int64_t i = begin; i < end; ++i) {
      tile.row = i / across * Tile::kRows;
      tile.col = i % across * Tile::kCols;
      tile.rows = std::min(Tile::kRows, rows - tile.row);
      tile.cols = std::min(Tile::kCols, cols - tile.col);
      body(tile);
    }
  });
}

void zero_padding(Output out, int64_t rows, int64_t cols, int64_t stride);

// Gathers each row's amax from its tiles.
class RowAmaxes {
 public:
  // Does nothing if `out` is null.
  RowAmaxes(Workspace& workspace, int64_t rows, int64_t cols, float* out);
  void add(const Tile& tile) const;
  void finish() const;

 private:
  int64_t rows_, across_;
  float* out_;
  float* partial_;
};

// Sums each row of tiles separately, then those sums in order, so the result is the same on any threads.
class ColumnSums {
 public:
  // Does nothing if `out` is null.
  ColumnSums(Workspace& workspace, const Source& source, float* out);
  void add(const Tile& tile) const;
  void finish() const;

 private:
  int64_t bands_, cols_;
  float* out_;
  float* partial_;
};

}  // namespace fp4::cpu
