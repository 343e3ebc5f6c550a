// The general GEMM epilogue, for any mainloop: applies the scales, DGE, bias and addend, then stores.
//
// A mainloop leaves its accumulators ("sums") in shared memory, in strips of 8 rows by 128 columns, and one
// warp finishes each strip. So the dtypes and the options need no template instances, the output needs no
// alignment, and the stores are coalesced along rows.
#pragma once

#include "chunks.cuh"
#include "functions.h"

namespace fp4::gpu {

constexpr int kGemmTile = 128;
constexpr int kStripRows = 8;
// Padded so that tensor-core fragments are written without bank conflicts.
constexpr int kStripStride = kGemmTile + 8;

struct alignas(16) Strip {
  float sums[kStripRows][kStripStride];
};

// A whole tile's sums, for mainloops that end before their epilogue starts.
struct StagedSums {
  Strip strips[kGemmTile / kStripRows];
};

class StripWriter {
 public:
  static constexpr int kLanesPerRow = kGemmTile / kChunk;

  FP4_DEVICE StripWriter(const GemmArgs& args, int64_t first_col)
      : args_(args),
        col_(first_col + lane_index() % kLanesPerRow * kChunk),
        count_(count_before(args.b.rows, col_)),
        column_scales_(load_factors(args.b.scales, col_, args.b.rows)),
        bias_(args.bias.data ? load_values(args.bias, col_, count_) : Values{}),
        dge_scales_(load_factors(args.dge.by_row ? Factors{} : args.dge.scales, col_, args.b.rows)) {}

  // Called by a whole warp. The strip may lie partly or wholly outside the output.
  FP4_DEVICE void write(const Strip& strip, int64_t first_row) const {
    const int64_t scale_row = smaller<int64_t>(first_row + lane_index() % kStripRows, args_.a.rows - 1);
    const float row_scales = args_.a.scales[scale_row];
    const float dge_scales = args_.dge.by_row ? args_.dge.scales[scale_row] : 1.f;
#pragma unroll 1
    for (int row = lane_index() / kLanesPerRow; row < kStripRows; row += kWarp / kLanesPerRow) {
      const float row_scale = __shfl_sync(kAllLanes, row_scales, row);
      const float dge_scale = __shfl_sync(kAllLanes, dge_scales, row);
      const auto sums = reinterpret_cast<const Chunk<float>*>(strip.sums[row])[lane_index() % kLanesPerRow];
      if (first_row + row < args_.a.rows && count_ > 0) {
        write_chunk(unpack<float>(sums), (first_row + row) * args_.b.rows + col_, row_scale, dge_scale);
      }
    }
  }

  // Finishes one row of sums that are in global memory, in the output's shape. `row` must be in range.
  FP4_DEVICE void write_row(Input sums, int64_t row) const {
    if (count_ == 0) return;
    const int64_t index = row * args_.b.rows + col_;
    write_chunk(load_values(sums, index, count_), index, args_.a.scales[row],
                args_.dge.by_row ? args_.dge.scales[row] : 1.f);
  }

 private:
  FP4_DEVICE void write_chunk(Values out, int64_t index, float row_scale, float dge_scale) const {
    const Dge& dge = args_.dge;
    const Chunk<float> weight = dge.weight.data ? fetch(dge.weight, index, count_) : Chunk<float>{};
    const Chunk<float> addend = args_.addend.data ? fetch(args_.addend, index, count_) : Chunk<float>{};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) out[i] = out[i] * args_.alpha * (row_scale * column_scales_[i]);
    if (dge.weight.data) {
      const Values weights = unpack(weight, dge.weight.dtype);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        out[i] *= weight_dge(weights[i], dge.by_row ? dge_scale : dge_scales_[i], dge.k, dge.limit);
      }
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) out[i] += bias_[i];
    if (args_.addend.data) {
      const Values addends = unpack(addend, args_.addend.dtype);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) out[i] += addends[i];
    }
    store_values(args_.out, index, out, count_);
  }

  const GemmArgs& args_;
  const int64_t col_;
  const int count_;
  const Values column_scales_, bias_, dge_scales_;
};

struct TileOrigin {
  int64_t row, col;
};

inline int64_t gemm_tiles(const GemmArgs& args) {
  return ceil_div(args.a.rows, kGemmTile) * ceil_div(args.b.rows, kGemmTile);
}

// Blocks go down bands of 8 tiles, so that those that run together share their operands in L2.
FP4_DEVICE TileOrigin gemm_tile_origin(const GemmArgs& args) {
  constexpr int64_t kBand = 8;
  const int64_t per_band = kBand * ceil_div(args.b.rows, kGemmTile);
  const int64_t first = blockIdx.x / per_band * kBand, within = blockIdx.x % per_band;
  const int64_t height = smaller(ceil_div(args.a.rows, kGemmTile) - first, kBand);
  return {(first + within % height) * kGemmTile, within / height * kGemmTile};
}

// Called by the whole block, once each thread has stored its sums.
FP4_DEVICE void write_tile(const GemmArgs& args, const StagedSums& staged, TileOrigin origin) {
  const StripWriter writer(args, origin.col);
  __syncthreads();
  for (int strip = warp_index(); strip < kGemmTile / kStripRows; strip += blockDim.x / kWarp) {
    writer.write(staged.strips[strip], origin.row + strip * kStripRows);
  }
}

}  // namespace fp4::gpu
