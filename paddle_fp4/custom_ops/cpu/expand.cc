// Packed codes to values, or to a GEMM operand.
#include "device.h"
#include "expand_operand.h"
#include "outliers.h"
#include "unpack.h"

namespace fp4::cpu {
namespace {

// `col` is even, and `count` is at most a tile's width.
void decode_codes(const Packed& in, int64_t row, int64_t col, int64_t count, float* __restrict to) {
  const uint8_t* codes = codes_of(in, row) + code_bytes(in.format, col);
  if (!is_four_bit(in.format))
    return load({codes, in.format == Format::e4m3 ? DType::e4m3 : DType::e5m2}, 0, count, to);
  static const Byte16 e2m1_table = fp8_table(Format::e2m1, 1.f), e1m2_table = fp8_table(Format::e1m2, 1.f);
  alignas(64) uint8_t e4m3[Tile::kCols];
  unpack_codes(codes, count, in.format == Format::e1m2 ? e1m2_table : e2m1_table, e4m3);
  load({e4m3, DType::e4m3}, 0, count, to);
}

template <Format kFormat>
void apply_block_scales(const Packed& in, int64_t row, int64_t col, int64_t count, float* __restrict values) {
  constexpr int64_t kWidth = block_width(kFormat);
  const int64_t band = in.granularity == Granularity::tile ? row / 16 : row, blocks = ceil_div(count, kWidth);
  const uint8_t* bytes = block_scales_of(in, band) + col / kWidth;
  float scales[Tile::kCols / kWidth];
  for (int64_t block = 0; block < blocks; ++block) scales[block] = block_scale_value(kFormat, bytes[block]);
  // A short last block is filled up, so that every block's loop has a fixed length.
  std::fill(values + count, values + blocks * kWidth, 0.f);
  for (int64_t block = 0; block < blocks; ++block) {
#pragma omp simd
    for (int64_t i = 0; i < kWidth; ++i) values[block * kWidth + i] *= scales[block];
  }
}

void expand_run(const ExpandArgs& args, int64_t row, int64_t col, int64_t count, float* values) {
  const Packed& in = args.in;
  const auto* scales = static_cast<const float*>(in.scales);
  prefetch_next_codes(in, row, col);
  decode_codes(in, row, col, count, values);
  if (in.format == Format::mxfp4) apply_block_scales<Format::mxfp4>(in, row, col, count, values);
  if (in.format == Format::nvfp4) apply_block_scales<Format::nvfp4>(in, row, col, count, values);
  if (in.tensor_scale) multiply(values, count, in.tensor_scale[row * in.tensor_scale_stride]);
  if (in.granularity == Granularity::token) multiply(values, count, scale_of(in, row));
  if (in.granularity == Granularity::tensor) multiply(values, count, scales[0]);
  if (in.granularity == Granularity::channel) multiply(values, count, {scales, 1}, col);
  const float largest = largest_value(args.out.dtype);
  for (int64_t i = 0; i < count; ++i) values[i] = clamp(values[i], -largest, largest);
}

void expand_values(const Context& context, const ExpandArgs& args) {
  const Packed& in = args.in;
  Workspace workspace(context);
  const RowAmaxes amaxes(workspace, in.rows, in.cols, args.row_amaxes);
  if (args.out.data) {
    for_each_tile(in.rows, in.cols, [&](Tile& tile) {
      for (int64_t i = 0; i < tile.rows; ++i)
        expand_run(args, tile.row + i, tile.col, tile.cols, tile.values[i]);
      amaxes.add(tile);
      tile.write(args.out, args.stride, args.transpose);
    });
  }
  amaxes.finish();
}

}  // namespace

void CpuKernels::expand(const Context& context, const ExpandArgs& args) const {
  const Packed& in = args.in;
  if (!args.out.data && !args.scales && !args.row_amaxes) return;
  if (args.out.data) {
    const int64_t rows = args.transpose ? in.cols : in.rows, cols = args.transpose ? in.rows : in.cols;
    prefer_huge_pages(args.out.data, rows * args.stride * size_of(args.out.dtype));
    zero_padding(args.out, rows, cols, args.stride);
  }
  args.expansion == Expansion::values ? expand_values(context, args) : expand_operand(args);
  if (!args.out.data || in.outliers.capacity == 0 || in.rows * in.cols == 0) return;
  parallel_ranges(group_count(in), in.rows * in.cols, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) restore_outliers(args, group);
  });
}

}  // namespace fp4::cpu
