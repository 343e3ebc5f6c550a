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

// `column` is the matrix's column of values[0]; `row` counts only for the transposed copy.
void apply_factors(const Cast& cast, bool transposed, int64_t row, int64_t column, float* values,
                   int64_t count) {
  multiply(values, count,
           transposed && cast.factors.data ? Factors{cast.factors.data + row * cast.factors.stride, 0}
                                           : cast.factors,
           column);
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
  const Output kept{source.transform == Transform::none ? nullptr : context.scratch<float>(rows * cols),
                    DType::f32};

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
        std::copy_n(tile.values[i], tile.cols, values);
        apply_factors(casts[side], side, tile.row + i, tile.col, values, tile.cols);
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
    for (int side = 0; side < 2; ++side) {
      if (!casts[side].scale || !is_finite(scales[side].stored)) continue;
      tile.read(source);
      for (int64_t i = 0; i < tile.rows; ++i) {
        apply_factors(casts[side], side, tile.row + i, tile.col, tile.values[i], tile.cols);
        multiply(tile.values[i], tile.cols, scales[side].multiplier);
      }
      tile.write({casts[side].codes, dtype}, casts[side].stride, side);
    }
  });
}

}  // namespace fp4::cpu
