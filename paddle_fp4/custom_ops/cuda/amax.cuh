// Amaxes (per tensor, row or column) and column sums, for any kernel that has a tile in shared memory.
#pragma once

#include "pairs.cuh"
#include "tile.cuh"

namespace fp4::gpu {

// Where a pass writes what it measures. Each amax is held as its bits (kNanBits if it is not finite), so that
// an integer atomic can raise it, and must start at zero. All outputs are optional.
struct AmaxOutputs {
  uint32_t* amax_bits;  // of the source times `column_factors`
  Factors column_factors;
  bool finite_only;                  // for `amax_bits` with no factors
  uint32_t* row_factored_amax_bits;  // of the source times `row_factors`; needs `amax_bits` too
  Factors row_factors;
  uint32_t* column_amax_bits;
  uint32_t* row_amax_bits;
  float* tile_sums;  // [rows of tiles, cols], for `add_tile_sums`
};

// Measures the source in a pass of its own.
void measure_source(const Context&, const Source&, const AmaxOutputs&, const Tiling&);
// The same for `amax_bits` alone, of a Hadamard source.
void measure_rotated(const Context&, const Source&, const AmaxOutputs&);
Tiling tiling_for(const Source&, int64_t rows, int64_t cols);

// Zeroes an array of amaxes, for `raise_amax` to fill. Returns null if `amaxes` is null.
inline uint32_t* zeroed_amaxes(const Context& context, float* amaxes, int64_t count) {
  return amaxes ? fill_bytes(context, reinterpret_cast<uint32_t*>(amaxes), count, 0) : nullptr;
}

// Scratch for the tiles' partial column sums, or null if `column_sums` is null.
float* tile_sums_for(const Context&, const Tiling&, int64_t cols, const float* column_sums);
void add_tile_sums(const Context&, const Tiling&, int64_t cols, const float* tile_sums, float* column_sums);

// Each warp's two tensor-wide amaxes, for a block of up to 8 warps.
using TensorAmaxes = uint32_t[2][8];

template <typename T>
struct MeasuredTile {
  Tile<T> tile;
  TensorAmaxes warp_amaxes;
};

FP4_DEVICE void raise_amax(uint32_t* out, uint32_t bits) {
  atomicMax(out, bits < kInfinityBits ? bits : kNanBits);
}

// Called by the whole block. Raises `amax_bits` and `row_factored_amax_bits` with only one atomic each,
// because all blocks contend for them.
FP4_DEVICE void raise_tensor_amaxes(const AmaxOutputs& outputs, uint32_t by_column, uint32_t by_row,
                                    TensorAmaxes& warp_amaxes) {
  by_column = __reduce_max_sync(kAllLanes, by_column);
  by_row = __reduce_max_sync(kAllLanes, by_row);
  if (lane_index() == 0) {
    warp_amaxes[0][warp_index()] = by_column;
    warp_amaxes[1][warp_index()] = by_row;
  }
  __syncthreads();
  uint32_t* out = nullptr;
  if (threadIdx.x == 0) {
    out = outputs.amax_bits;
  } else if (threadIdx.x == 1) {
    out = outputs.row_factored_amax_bits;
  }
  if (!out) return;
  uint32_t amax_bits = 0;
#pragma unroll 1
  for (int warp = 0; warp < warp_count(); ++warp)
    amax_bits = larger(amax_bits, warp_amaxes[threadIdx.x][warp]);
  raise_amax(out, amax_bits);
}

// The amax of 8 rows or columns, each times its own factor. Rounding is monotonic, so the largest product in
// each is its amax times its factor.
FP4_DEVICE uint32_t factored_amax_bits(const uint32_t (&amax_bits_each)[kChunk], const Values& factors) {
  uint32_t amax_bits = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    amax_bits = larger(amax_bits, magnitude_bits(from_bits(amax_bits_each[i]) * factors[i]));
  return amax_bits;
}

template <typename T>
FP4_DEVICE uint32_t finite_amax_bits(Tile<T>& tile, PatchIndex index) {
  uint32_t amax_bits = 0;
#pragma unroll 1
  for (int row = 0; row < kChunk; ++row) {
    const Values values = unpack<T>(tile.at(index.down * kChunk + row, index.across));
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      amax_bits = larger(amax_bits, is_finite(values[i]) ? magnitude_bits(values[i]) : 0u);
  }
  return amax_bits;
}

// Called by the whole block. Adds one tile to every output that is not null.
template <typename T>
FP4_DEVICE void measure_tile(const AmaxOutputs& outputs, const Source& source, MeasuredTile<T>& staged,
                             Origin origin) {
  if (!outputs.amax_bits && !outputs.column_amax_bits && !outputs.row_amax_bits && !outputs.tile_sums) return;
  constexpr int kLanesDown = Tile<T>::kRows / kChunk;
  const PatchIndex index = Tile<T>::along_columns();
  const Position at = index.from(origin);
  // After a reduction down the tile, its first 8 lanes each write one of the patch's columns.
  const bool writes_column = index.down < kChunk && at.col + index.down < source.cols;

  Pair<T> column_amaxes[kChunk / 2] = {};
  uint32_t column_amax_bits[kChunk], row_amax_bits[kChunk];
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    const Chunk<T> chunk = staged.tile.at(index.down * kChunk + row, index.across);
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) column_amaxes[i] = column_amaxes[i].max_abs(Pair<T>::of(chunk, i));
    row_amax_bits[row] = amax_bits_of(chunk_max_abs(Pair<T>::twice(0), chunk));
  }
#pragma unroll
  for (int col = 0; col < kChunk; ++col)
    column_amax_bits[col] = magnitude_bits_of(column_amaxes[col / 2], col % 2);

  if (outputs.tile_sums) {
    Values sums{};
#pragma unroll
    for (int row = 0; row < kChunk; ++row) {
      const Values values = unpack<T>(staged.tile.at(index.down * kChunk + row, index.across));
#pragma unroll
      for (int col = 0; col < kChunk; ++col) sums[col] += values[col];
    }
    float to_write = 0.f;
#pragma unroll
    for (int col = 0; col < kChunk; ++col) {
#pragma unroll
      for (int step = 1; step < kLanesDown; step *= 2)
        sums[col] += __shfl_xor_sync(kAllLanes, sums[col], step);
      to_write = col == index.down ? sums[col] : to_write;
    }
    if (writes_column)
      outputs.tile_sums[origin.row / Tile<T>::kRows * source.cols + at.col + index.down] = to_write;
  }
  if (outputs.column_amax_bits) {
    uint32_t to_write = 0;
#pragma unroll
    for (int col = 0; col < kChunk; ++col) {
      const uint32_t amax_bits = max_across<1, kLanesDown>(column_amax_bits[col]);
      to_write = col == index.down ? amax_bits : to_write;
    }
    if (writes_column) raise_amax(outputs.column_amax_bits + at.col + index.down, to_write);
  }
  if (outputs.row_amax_bits) {
#pragma unroll
    for (int row = 0; row < kChunk; ++row) {
      const uint32_t amax_bits = max_across<kLanesDown, kWarp>(row_amax_bits[row]);
      if (lane_index() < kLanesDown && at.row + row < source.rows)
        raise_amax(outputs.row_amax_bits + at.row + row, amax_bits);
    }
  }
  if (!outputs.amax_bits) return;

  uint32_t tensor_bits[2] = {
      factored_amax_bits(column_amax_bits, load_factors(outputs.column_factors, at.col, source.cols)),
      factored_amax_bits(row_amax_bits, load_factors(outputs.row_factors, at.row, source.rows))};
  if (outputs.finite_only && tensor_bits[0] >= kInfinityBits)
    tensor_bits[0] = finite_amax_bits(staged.tile, index);
  raise_tensor_amaxes(outputs, tensor_bits[0], tensor_bits[1], staged.warp_amaxes);
}

}  // namespace fp4::gpu
