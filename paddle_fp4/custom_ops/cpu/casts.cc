// The kernels that read a source tile by tile.
#include <atomic>

#include "device.h"
#include "tile.h"

namespace fp4::cpu {
namespace {

class LargestBits {
 public:
  void add(uint32_t bits) {
    uint32_t seen = bits_.load();
    while (bits > seen && !bits_.compare_exchange_weak(seen, bits)) {
    }
  }
  float amax() const { return amax_from_bits(bits_.load()); }

 private:
  std::atomic<uint32_t> bits_{0};
};

// Writes row `i` of a tile times a copy's factors: one for each column, or if transposed one for each row.
void apply_factors(const Tile& tile, int64_t i, const Cast& cast, bool transposed, float* __restrict to) {
  const float* values = tile.values[i];
  const int64_t count = tile.cols;
  if (transposed || !cast.factors.data || cast.factors.stride == 0) {
    const float factor = cast.factors[transposed ? tile.row + i : 0];
    for (int64_t j = 0; j < count; ++j) to[j] = values[j] * factor;
  } else {
    const float* factors = cast.factors.data + tile.col;
    for (int64_t j = 0; j < count; ++j) to[j] = values[j] * factors[j];
  }
}

}  // namespace

void CpuKernels::amax(const Context&, const Source& source, bool finite_only, float* out) const {
  LargestBits largest;
  for_each_run(source.rows, source.cols, [&](int64_t row, int64_t col, int64_t count) {
    float values[kRun];
    read_source(source, row, col, count, values);
    largest.add(largest_bits(values, count, finite_only));
  });
  *out = largest.amax();
}

void CpuKernels::evaluate(const Context& context, const EvaluateArgs& args) const {
  const Source& source = args.source;
  if (args.out.data) prefer_huge_pages(args.out.data, source.rows * source.cols * size_of(args.out.dtype));
  const ColumnSums sums(context, source, args.column_sums);
  for_each_tile(source.rows, source.cols, [&](Tile& tile) {
    tile.read(source);
    sums.add(tile);
    if (args.out.data) tile.write(args.out, args.transpose ? source.rows : source.cols, args.transpose);
  });
  sums.finish();
}

void CpuKernels::cast_transpose(const Context& context, const CastTransposeArgs& args) const {
  const Cast casts[] = {args.straight, args.transposed};
  const DType dtype = args.format == Format::e4m3 ? DType::e4m3 : DType::e5m2;
  const int64_t rows = args.source.rows, cols = args.source.cols;
  Source source = args.source;
  // An activation costs more to compute twice than to keep between the two passes.
  const Output kept{
      source.transform == Transform::none ? nullptr : large_scratch<float>(context, rows * cols), DType::f32};

  const ColumnSums sums(context, source, args.column_sums);
  LargestBits largest[2];
  for_each_tile(rows, cols, [&](Tile& tile) {
    tile.read(source);
    sums.add(tile);
    if (kept.data) tile.write(kept, cols, false);
    for (int side = 0; side < 2; ++side) {
      uint32_t bits = 0;
      for (int64_t i = 0; i < tile.rows && casts[side].scale; ++i) {
        float values[Tile::kCols];
        apply_factors(tile, i, casts[side], side, values);
        bits = std::max(bits, largest_bits(values, tile.cols));
      }
      largest[side].add(bits);
    }
  });
  sums.finish();
  if (kept.data) source = {kept.data, nullptr, DType::f32, rows, cols, cols, Transform::none, 0};

  Scale scales[2] = {};
  for (int side = 0; side < 2; ++side) {
    if (!casts[side].scale) continue;
    const float amax = ranged_amax(args.range, args.range.amax ? *args.range.amax : largest[side].amax());
    scales[side] = group_scale(amax, minifloat(args.format).max, args.scaling);
    *casts[side].scale = scales[side].stored;
    // A non-finite copy is all padding.
    const int64_t filled = is_finite(amax) ? (side ? rows : cols) : 0;
    zero_padding({casts[side].codes, dtype}, side ? cols : rows, filled, casts[side].stride);
  }
  for_each_tile(rows, cols, [&](Tile& tile) {
    tile.read(source);
    for (int side = 0; side < 2; ++side) {
      if (!casts[side].scale || !is_finite(scales[side].stored)) continue;
      for (int64_t i = 0; i < tile.rows; ++i) {
        float values[Tile::kCols];
        apply_factors(tile, i, casts[side], side, values);
        multiply(values, tile.cols, scales[side].multiplier);
        store(values, tile.cols, {tile.bytes[i], dtype}, 0);
      }
      tile.write_bytes(casts[side].codes, casts[side].stride, side);
    }
  });
}

}  // namespace fp4::cpu
