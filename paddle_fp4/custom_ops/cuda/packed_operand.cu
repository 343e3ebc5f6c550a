// Prepares a packed matrix for Blackwell's FP4 tensor cores: swizzles its scales, and transposes its codes.
//
// The tensor cores take NVFP4's blocks of 16. An MXFP4 block is two of those, so its scale is written twice,
// as e4m3 and relative to the largest in its row. e4m3 spans only 18 powers of two, so a block with a smaller
// scale is omitted from the GEMM, and `add_omitted_blocks` adds its products afterwards.
#include "epilogue.cuh"
#include "operands.h"
#include "outliers.cuh"

namespace fp4::gpu {
namespace {

// Moves the top of mxfp4's FP8 operand, 2^13, to e4m3's largest power of two.
constexpr float kMxShift = 32.f;

// A block's scale, divided by the row's scale, which the epilogue applies.
FP4_DEVICE float relative_scale(const Packed& in, uint32_t byte, uint32_t largest) {
  if (in.format == Format::nvfp4) return block_scale_value(Format::nvfp4, byte);
  return mxfp4_operand_multiplier(byte, largest) * (1.f / kMxShift);
}
FP4_DEVICE bool is_omitted(float relative) { return 0.f < relative && relative < 0x1p-9f; }

// The stored scale for a row's `block`-th run of 16 values.
FP4_DEVICE uint32_t scale_byte(const Packed& in, int64_t row, int64_t block) {
  const int64_t scale_row = in.granularity == Granularity::tile ? row >> 4 : row;
  return block_scales_of(in, scale_row)[in.format == Format::mxfp4 ? block >> 1 : block];
}

// A warp for each row, padding included. `scales` and `ranges` are null except for mxfp4.
__global__ void swizzle_rows(const __grid_constant__ Packed in, uint8_t* out, float* scales,
                             RowRange* ranges) {
  const int64_t row = item_index() / kWarp;
  const int64_t blocks = row < in.rows ? ceil_div(in.cols, 16) : 0;
  uint32_t largest = 0;
  if (ranges) {
    for (int64_t block = 2 * lane_index(); block < blocks; block += 2 * kWarp) {
      largest = larger(largest, scale_byte(in, row, block));
    }
    largest = __reduce_max_sync(kAllLanes, largest);
  }
  bool omits = false;
  for (int64_t first = 4 * lane_index(); first * 16 < in.cols; first += 4 * kWarp) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t byte = first + i < blocks ? scale_byte(in, row, first + i) : 0;
      if (ranges && first + i < blocks) {
        const float relative = relative_scale(in, byte, largest);
        omits |= is_omitted(relative);
        byte = is_omitted(relative) ? 0 : encode(minifloat(Format::e4m3), relative);
      }
      word |= byte << 8 * i;
    }
    *reinterpret_cast<uint32_t*>(out + swizzled_index(row, first, in.cols)) = word;
  }
  omits = __ballot_sync(kAllLanes, omits);
  if (!ranges || row >= in.rows || lane_index() != 0) return;
  scales[row] = mxfp4_operand_scale(largest) * kMxShift;
  ranges[row] = {uint8_t(largest), omits};
}

using TileRanges = RowRange[2][kGemmTile];

// Adds the omitted blocks' products to the GEMM's output, with a CUDA block for each tile. Nearly all find
// nothing to do.
__global__ void __launch_bounds__(kGemmTile)
    add_to_tile(const __grid_constant__ GemmArgs args, const __grid_constant__ Packed a,
                const __grid_constant__ Packed b, const RowRanges ranges) {
  struct Shared {
    TileRanges ranges;  // of the tile's rows, then of its columns
    uint32_t warp_flags[kGemmTile / kWarp];
  };
  Shared& tile = shared<Shared>();
  const TileOrigin origin = gemm_tile_origin(args);
  const int thread = threadIdx.x;
  tile.ranges[0][thread] =
      ranges.a && origin.row + thread < a.rows ? ranges.a[origin.row + thread] : RowRange{};
  tile.ranges[1][thread] =
      ranges.b && origin.col + thread < b.rows ? ranges.b[origin.col + thread] : RowRange{};
  if (!block_max(tile.ranges[0][thread].omits | tile.ranges[1][thread].omits, tile.warp_flags)) return;

  // The threads share each row that omits blocks, and then what is left of each such column.
#pragma unroll 1
  for (int step = 0; step < 2 * kGemmTile; ++step) {
    const bool is_row = step < kGemmTile;
    const int down = is_row ? step : thread;
    const int across = is_row ? thread : step - kGemmTile;
    const RowRange row_range = tile.ranges[0][down], col_range = tile.ranges[1][across];
    const int64_t row = origin.row + down, col = origin.col + across;
    const bool needs_adding = is_row ? row_range.omits : col_range.omits && !row_range.omits;
    if (!needs_adding || row >= a.rows || col >= b.rows) continue;
    float sum = load_value({args.out.data, args.out.dtype}, row * b.rows + col);
#pragma unroll 1
    for (int64_t first = 0; first < a.cols; first += 16) {
      const float a_scale = relative_scale(a, scale_byte(a, row, first >> 4), row_range.largest);
      const float b_scale = relative_scale(b, scale_byte(b, col, first >> 4), col_range.largest);
      if (!is_omitted(a_scale) && !is_omitted(b_scale)) continue;
#pragma unroll 1
      for (int64_t k = first; k < smaller(first + 16, a.cols); ++k) {
        sum += decode_at(a.format, codes_of(a, row), k) * decode_at(b.format, codes_of(b, col), k) *
               (a_scale * b_scale);
      }
    }
    store_values(args.out, row * b.rows + col, Values{{sum}}, 1);
  }
}

// A thread takes a 16 by 16 tile, and a warp 4 across by 8 down, so that it reads and writes whole sectors.
struct TransposeTiles {
  static constexpr int kThreads = 256, kResident = 0;
  ExpandArgs args;

  FP4_DEVICE void operator()(Block block) const {
    const Packed& in = args.in;
    const int64_t warp = block.item() / kWarp, warps_across = ceil_div(in.cols, 64);
    const int64_t down = warp / warps_across * 8 + lane_index() / 4;
    const int64_t across = warp % warps_across * 4 + lane_index() % 4;
    if (down * 16 >= in.rows || across * 16 >= in.cols) return;
    uint64_t rows[16];
#pragma unroll
    for (int i = 0; i < 16; ++i)
      rows[i] = bit_cast<uint64_t>(load_codes<2, true>(in, down * 16 + i, across * 16));
    // Transposes by swapping the off-diagonal quarters of each square, of 16, 8, 4 and then 2 codes a side.
#pragma unroll
    for (int half = 8; half > 0; half /= 2) {
      const uint64_t low = ~uint64_t(0) / ((uint64_t(1) << 4 * half) + 1);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (i & half) continue;
        const uint64_t swap_bits = (rows[i] >> 4 * half ^ rows[i | half]) & low;
        rows[i] ^= swap_bits << 4 * half;
        rows[i | half] ^= swap_bits;
      }
    }
    const uint8_t scale = block_scales_of(in, down)[across];
    args.block_scales[across * ceil_div(in.rows, 16) + down] = scale;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int64_t row = across * 16 + i;
      if (row >= in.cols) break;
      store_words(static_cast<uint8_t*>(args.out.data) + row * args.stride + down * 8,
                  bit_cast<Words<2>>(rows[i]), count_before(args.stride, down * 8));
      args.swizzled[swizzled_index(row, down, in.rows)] = scale;
    }
  }
};

}  // namespace

void zero_swizzled_padding(const Context& context, uint8_t* swizzled, int64_t rows, int64_t depth) {
  const int64_t bytes = swizzled_bytes(rows, depth);
  if (swizzled && bytes > rows * ceil_div(depth, 16)) fill_bytes(context, swizzled, bytes, 0);
}

void transpose_packed(const Context& context, const ExpandArgs& args) {
  const Packed& in = args.in;
  zero_swizzled_padding(context, args.swizzled, in.cols, in.rows);
  launch(context, grid_over(ceil_div(in.rows, 128) * ceil_div(in.cols, 64) * kWarp), TransposeTiles{args});
}

const RowRange* swizzle_scales(const Context& context, Operand& operand, int64_t depth) {
  Blocks& blocks = operand.blocks;
  if (blocks.swizzled && is_aligned(blocks.swizzled, 16)) return nullptr;
  const bool is_mx = blocks.format == Format::mxfp4;
  uint8_t* const out = context.scratch<uint8_t>(swizzled_bytes(operand.rows, depth));
  float* const scales = is_mx ? context.scratch<float>(operand.rows) : nullptr;
  RowRange* const ranges = is_mx ? context.scratch<RowRange>(operand.rows) : nullptr;
  launch(context, grid_over(round_up(operand.rows, kSwizzledRows) * kWarp), swizzle_rows,
         packed_matrix(operand, depth), out, scales, ranges);
  blocks.swizzled = out;
  if (is_mx) operand.scales = {scales, 1};
  return ranges;
}

void add_omitted_blocks(const Context& context, const GemmArgs& args, const RowRanges& ranges) {
  if (!ranges.a && !ranges.b) return;
  launch(context, {gemm_tiles(args), kGemmTile, sizeof(TileRanges) + kGemmTile / kWarp * sizeof(uint32_t)},
         add_to_tile, args, packed_matrix(args.a, args.depth), packed_matrix(args.b, args.depth), ranges);
}

}  // namespace fp4::gpu
