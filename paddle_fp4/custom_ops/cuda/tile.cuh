// A 32 KB tile of a matrix in shared memory, for kernels that reduce along columns or write a transpose.
// Each thread takes a patch of 8 by 8 values, which it can transpose in registers.
#pragma once

#include "staging.cuh"

namespace fp4::gpu {

constexpr int kTileCols = 128;
constexpr int kTileChunks = kTileCols / kChunk;

struct Position {
  int64_t row, col;
};

// A tile's top left corner. `gap` columns are skipped between its halves; see `with_halves_paired`.
struct Origin {
  int64_t row, col, gap;
};

// How a matrix is divided into tiles, which are numbered in row-major order.
struct Tiling {
  Tiling(int64_t rows, int64_t cols, int height, int width = kTileCols)
      : down(ceil_div(rows, height)), across(ceil_div(cols, width)), height(height), width(width) {}

  FP4_INLINE int64_t count() const { return down * across; }
  FP4_DEVICE Origin origin(uint32_t tile) const {
    return {int64_t(tile / uint32_t(across)) * height, int64_t(tile % uint32_t(across)) * width, gap};
  }

  // For swiglu_backward. A tile of 64 gates and their 64 ups reads each input once, and needs half the
  // sigmoids, which otherwise take longer than the memory does.
  Tiling with_halves_paired(const Source& source) const {
    constexpr int kHalf = kTileCols / 2;
    Tiling paired = *this;
    if (source.transform == Transform::swiglu_backward && has_whole_chunks(source) &&
        source.stored_cols > kHalf && source.stored_cols % kHalf == 0) {
      paired.width = kHalf;
      paired.gap = source.stored_cols - kHalf;
    }
    return paired;
  }

  int64_t down, across;
  int height, width;
  int64_t gap = 0;
};

// Which of its tile's patches a thread takes. Neighbouring lanes should store to neighbouring addresses.
struct PatchIndex {
  int down, across;

  static FP4_DEVICE PatchIndex along_rows() {
    return {int(threadIdx.x / kTileChunks), int(threadIdx.x % kTileChunks)};
  }
  template <int kRows>
  static FP4_DEVICE PatchIndex along_columns() {
    return {int(threadIdx.x % (kRows / kChunk)), int(threadIdx.x / (kRows / kChunk))};
  }
  FP4_DEVICE Position from(Origin origin) const {
    return {origin.row + down * kChunk,
            origin.col + across * kChunk + (across < kTileChunks / 2 ? 0 : origin.gap)};
  }
};

template <typename T>
struct Patch {
  Chunk<T> rows[kChunk];

  FP4_DEVICE float at(int row, int col) const { return element_of<T>(rows[row], col); }
  FP4_DEVICE Values column(int col) const {
    Values out;
#pragma unroll
    for (int row = 0; row < kChunk; ++row) out[row] = at(row, col);
    return out;
  }
};

template <typename T>
class Tile {
 public:
  static constexpr int kRows = 256 / sizeof(T);
  static constexpr int kThreads = kRows / kChunk * kTileChunks;

  static FP4_DEVICE PatchIndex along_columns() { return PatchIndex::along_columns<kRows>(); }

  // Swizzled, to avoid bank conflicts down a column of patches too.
  FP4_DEVICE Chunk<T>& at(int row, int chunk) { return chunks_[row][chunk ^ (row / kChunk % 8)]; }

  FP4_DEVICE Patch<T> patch(PatchIndex index) {
    Patch<T> out;
#pragma unroll
    for (int row = 0; row < kChunk; ++row) out.rows[row] = at(index.down * kChunk + row, index.across);
    return out;
  }

  FP4_DEVICE void start_loading(const Source& source, Origin origin) {
    if (is_copyable(source) && origin.row + kRows <= source.rows && origin.col + kTileCols <= source.cols) {
      constexpr int kStep = kThreads / kTileChunks;
      const int first = threadIdx.x / kTileChunks, chunk = threadIdx.x % kTileChunks;
      const T* from = static_cast<const T*>(source.data) + (origin.row + first) * source.cols + origin.col;
#pragma unroll
      for (int row = 0; row < kRows; row += kStep) {
        start_copy(at(first + row, chunk), from + row * source.cols + chunk * kChunk);
      }
      return;
    }
    stage_through_registers<T>(source, kThreads, kRows * kTileChunks, [&](uint32_t i) {
      const int row = i / kTileChunks, chunk = i % kTileChunks;
      return Destination<T>{origin.row + row, origin.col + chunk * kChunk, &at(row, chunk)};
    });
  }

  // In place of `start_loading`, for a tile with a gap.
  FP4_DEVICE void load_paired_halves(const Source& source, Origin origin) {
    constexpr int kHalf = kTileChunks / 2, kStep = kThreads / kHalf;
    const int first = threadIdx.x / kHalf, chunk = threadIdx.x % kHalf;
    const int rows = count_before(source.rows, origin.row, kRows);
    ActivationInputs<T> inputs(source, origin.row + first, origin.col + chunk * kChunk);
    inputs.transform = Transform::gate_backward;  // as it is already, but now the compiler knows
    Chunk<T> next[3] = {};
    if (first < rows) inputs.load(next);
#pragma unroll 1
    for (int row = first; row < kRows; row += kStep) {
      const Chunk<T> current[3] = {next[0], next[1], next[2]};
      inputs.move(source, kStep, 0);
      if (row + kStep < rows) inputs.load(next);
      const Chunk<T> gates = activate<T>(Transform::gate_backward, current);
      const Chunk<T> ups = activate<T>(Transform::up_backward, current);
      at(row, chunk) = row < rows ? gates : Chunk<T>{};
      at(row, kHalf + chunk) = row < rows ? ups : Chunk<T>{};
    }
  }

  FP4_DEVICE void load(const Source& source, Origin origin) {
    start_loading(source, origin);
    finish_staging();
  }

  // Stores the tile in `out`, whose shape is [rows, stride].
  FP4_DEVICE void store(Origin origin, Output out, int64_t rows, int64_t stride) {
    const PatchIndex index = PatchIndex::along_rows();
    const Position to = index.from(origin);
    const int count = count_before(stride, to.col), height = count_before(rows, to.row);
#pragma unroll 1
    for (int i = 0; i < height; ++i) {
      store_values(out, (to.row + i) * stride + to.col, unpack<T>(at(index.down * kChunk + i, index.across)),
                   count);
    }
  }

  // Stores the tile's transpose in `out`, whose shape is [cols, stride].
  FP4_DEVICE void store_transposed(Origin origin, Output out, int64_t cols, int64_t stride) {
    const Patch<T> values = patch(along_columns());
    const Position at = along_columns().from(origin);
    const int count = count_before(stride, at.row);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (at.col + i < cols) store_values(out, (at.col + i) * stride + at.row, values.column(i), count);
    }
  }

 private:
  Chunk<T> chunks_[kRows][kTileChunks];
};

}  // namespace fp4::gpu
