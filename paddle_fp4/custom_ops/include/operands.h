// GEMM operands that stay packed, and slices of operands. See `Blocks` in kernels.h.
#pragma once

#include "kernels.h"

namespace fp4 {

// Tensor cores read a scale for each 16 values, from tiles of 128 rows by 4 scales. The padding is zero.
constexpr int64_t kSwizzledRows = 128, kSwizzledTileBytes = 512;

// The size of the tiles that cover 128 rows.
FP4_INLINE int64_t swizzled_band_bytes(int64_t depth) { return ceil_div(depth, 64) * kSwizzledTileBytes; }
FP4_INLINE int64_t swizzled_bytes(int64_t rows, int64_t depth) {
  return ceil_div(rows, kSwizzledRows) * swizzled_band_bytes(depth);
}
FP4_INLINE int64_t swizzled_index(int64_t row, int64_t block, int64_t depth) {
  return (row >> 7) * swizzled_band_bytes(depth) + (block >> 2) * kSwizzledTileBytes + (row & 31) * 16 +
         (row >> 5 & 3) * 4 + (block & 3);
}

FP4_INLINE bool is_packed(const Operand& operand) { return operand.values.dtype == DType::e2m1; }

inline Operand packed_operand(const Packed& in, Factors scales) {
  Operand out{{in.codes, DType::e2m1}, in.rows, in.record_bytes ? in.record_bytes : ceil_div(in.cols, 2)};
  out.scales = scales;
  out.blocks = {in.format, in.granularity, static_cast<const uint8_t*>(in.scales), in.record_bytes, nullptr};
  return out;
}

// The reverse of `packed_operand`, without the scales that the GEMM applies after its sum.
inline Packed packed_matrix(const Operand& in, int64_t depth) {
  Packed out{in.blocks.format, in.blocks.granularity, in.rows, depth};
  out.codes = static_cast<uint8_t*>(const_cast<void*>(in.values.data));
  out.scales = const_cast<uint8_t*>(in.blocks.scales);
  out.record_bytes = in.blocks.record_bytes;
  return out;
}

// Whether `rows_of` may start at any row. Tiles allow multiples of 16, and a transposed operand only 0.
inline bool has_separate_rows(const Operand& in) {
  return !in.transposed && !(is_packed(in) && in.blocks.granularity == Granularity::tile);
}

inline Operand rows_of(const Operand& in, int64_t first, int64_t count, int64_t depth) {
  Operand out = in;
  out.rows = count;
  out.values.data = static_cast<const char*>(in.values.data) + first * in.stride * size_of(in.values.dtype);
  if (in.scales.data) out.scales.data += first * in.scales.stride;
  if (!is_packed(in)) return out;
  Blocks& blocks = out.blocks;
  const bool is_tiled = blocks.granularity == Granularity::tile;
  blocks.scales = block_scales_of(packed_matrix(in, depth), is_tiled ? first / 16 : first);
  const bool takes_whole_bands =
      first % kSwizzledRows == 0 && (count % kSwizzledRows == 0 || first + count == in.rows);
  blocks.swizzled =
      blocks.swizzled && takes_whole_bands ? blocks.swizzled + swizzled_bytes(first, depth) : nullptr;
  return out;
}

// A matrix of `cols` columns, from `row` on.
template <typename Pointer>
Typed<Pointer> from_row(Typed<Pointer> matrix, int64_t row, int64_t cols) {
  if (matrix.data) matrix.data = (char*)matrix.data + row * cols * size_of(matrix.dtype);
  return matrix;
}

// The GEMM that gives these rows of the output.
inline GemmArgs rows_of(GemmArgs args, int64_t first, int64_t count) {
  args.a = rows_of(args.a, first, count, args.depth);
  args.addend = from_row(args.addend, first, args.b.rows);
  args.out = from_row(args.out, first, args.b.rows);
  Dge& dge = args.dge;
  dge.weight = from_row(dge.weight, first, args.b.rows);
  if (dge.by_row && dge.scales.data) dge.scales.data += first * dge.scales.stride;
  return args;
}

}  // namespace fp4
