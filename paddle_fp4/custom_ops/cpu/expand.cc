// Packed codes to values, or to a GEMM operand.
#include "device.h"
#include "outliers.h"
#include "tile.h"
#include "vectors.h"

namespace fp4::cpu {
namespace {

// `col` is even, and `to` has room for the zero nibble that ends an odd row.
void decode_codes(const Packed& in, int64_t row, int64_t col, int64_t count, float* __restrict to) {
  if (!is_four_bit(in.format)) {
    return load({in.codes, in.format == Format::e4m3 ? DType::e4m3 : DType::e5m2}, row * in.cols + col, count,
                to);
  }
  const Minifloat format = minifloat(in.format);
  const uint8_t* __restrict pairs = in.codes + row * code_bytes(in.format, in.cols) + col / 2;
  uint8_t codes[Tile::kCols];
  for (int64_t i = 0; i < ceil_div(count, 2); ++i) {
    codes[2 * i] = pairs[i] & 15;
    codes[2 * i + 1] = pairs[i] >> 4;
  }
  for (int64_t i = 0; i < count; ++i) to[i] = decode(format, codes[i]);
}

void apply_block_scales(const Packed& in, int64_t row, int64_t col, int64_t count, float* values) {
  const int64_t width = block_width(in.format), band = in.granularity == Granularity::tile ? row / 16 : row;
  const uint8_t* bytes =
      static_cast<const uint8_t*>(in.scales) + band * ceil_div(in.cols, width) + col / width;
  for (int64_t i = 0; i < count; i += width) {
    multiply(values + i, std::min(width, count - i), block_scale_value(in.format, bytes[i / width]));
  }
}

void expand_run(const ExpandArgs& args, int64_t row, int64_t col, int64_t count, float* values) {
  const Packed& in = args.in;
  const auto* scales = static_cast<const float*>(in.scales);
  decode_codes(in, row, col, count, values);
  if (is_block(in.format)) apply_block_scales(in, row, col, count, values);
  if (args.expansion == Expansion::operand) return;
  if (in.tensor_scale) multiply(values, count, in.tensor_scale[row * in.tensor_scale_stride]);
  if (in.granularity == Granularity::token) multiply(values, count, scales[row]);
  if (in.granularity == Granularity::tensor) multiply(values, count, scales[0]);
  if (in.granularity == Granularity::channel) multiply(values, count, {scales, 1}, col);
  const float largest = largest_value(args.out.dtype);
  for (int64_t i = 0; i < count; ++i) values[i] = clamp(values[i], -largest, largest);
}

// What each 4-bit code becomes in an e4m3 operand.
Byte16 operand_bytes(Format format, float multiplier) {
  uint8_t table[16];
  for (uint32_t code = 0; code < 16; ++code) {
    table[code] = encode(minifloat(Format::e4m3), decode(minifloat(format), code) * multiplier);
  }
  return load_vector<Byte16>(table);
}

void fill_fp8_operand(const Packed& in, Tile& tile) {
  const float* folded = in.outliers.folded_scales;
  const float usual = folded ? 1.f / kFoldFactor : 1.f;
  const Byte16 usual_table = operand_bytes(in.format, usual);
  const int64_t count = code_bytes(in.format, tile.cols);
  for (int64_t i = 0, row = tile.row; i < tile.rows; ++i, ++row) {
    const uint8_t* codes = in.codes + row * code_bytes(in.format, in.cols) + code_bytes(in.format, tile.col);
    if (!is_four_bit(in.format)) {
      memcpy(tile.bytes[i], codes, count);
      continue;
    }
    const float multiplier =
        folded ? fold_multiplier(static_cast<float*>(in.scales)[row], folded[row]) : usual;
    const Byte16 table = multiplier == usual ? usual_table : operand_bytes(in.format, multiplier);
    for (int64_t j = 0; j < count; j += 16) {
      uint8_t last[16] = {};
      const Byte16 pairs =
          load_vector<Byte16>(j + 16 <= count ? codes + j : memcpy(last, codes + j, count - j));
      const Byte16 even = look_up(table, pairs & 15), odd = look_up(table, pairs >> 4);
      store_vector(interleave<0>(even, odd), &tile.bytes[i][2 * j]);
      store_vector(interleave<1>(even, odd), &tile.bytes[i][2 * j + 16]);
    }
  }
}

}  // namespace

void CpuKernels::expand(const Context&, const ExpandArgs& args) const {
  const Packed& in = args.in;
  zero_padding(args.out, args.transpose ? in.cols : in.rows, args.transpose ? in.rows : in.cols, args.stride);
  for_each_tile(in.rows, in.cols, [&](Tile& tile) {
    if (size_of(args.out.dtype) == 1) {
      fill_fp8_operand(in, tile);
      return tile.write_bytes(static_cast<uint8_t*>(args.out.data), args.stride, args.transpose);
    }
    for (int64_t i = 0; i < tile.rows; ++i)
      expand_run(args, tile.row + i, tile.col, tile.cols, tile.values[i]);
    tile.write(args.out, args.stride, args.transpose);
  });
  if (in.outliers.capacity == 0 || in.rows * in.cols == 0) return;
  parallel_ranges(group_count(in), in.rows * in.cols, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) restore_outliers(args, group);
  });
}

}  // namespace fp4::cpu
