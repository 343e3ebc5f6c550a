// The kernels that read a `Source` without packing it: amax, evaluate and cast_transpose.
#include <atomic>

#include "device.h"
#include "tile.h"

namespace fp4::cpu {
namespace {

// An amax that several threads update.
class SharedAmax {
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

// One of cast_transpose's two FP8 outputs, with its amax and its scale.
class Fp8Output {
 public:
  Fp8Output(const CastTransposeArgs& args, bool transposed)
      : args_(args), cast_(transposed ? args.transposed : args.untransposed), transposed_(transposed) {}

  // Takes a provisional scale from the amax of the sampled rows.
  void guess_scale() {
    guess_ = sampled_guess(largest_.amax(), minifloat(args_.format).max);
    multiplier_ = guess_.multiplier;
  }

  void measure(const float* values, int64_t row, int64_t col, int64_t count) {
    if (!cast_.scale) return;
    float scaled[kRun];
    apply_factors(values, row, col, count, scaled);
    largest_.add(amax_bits(scaled, count));
  }

  // Updates the amax from the tile, and casts the tile if there is a scale yet.
  void convert(Tile& tile) {
    if (!cast_.scale) return;
    uint32_t bits = 0;
    for (int64_t i = 0; i < tile.rows; ++i) {
      tile.prefetch_next(args_.source, i);
      alignas(64) float scaled[Tile::kCols];
      apply_factors(tile.values[i], tile.row + i, tile.col, tile.cols, scaled);
      if (!has_final_scale_) bits = std::max(bits, amax_bits(scaled, tile.cols));
      if (!has_scale()) continue;
      multiply(scaled, tile.cols, multiplier_);
      if (transposed_) {
        store(scaled, tile.cols, {tile.bytes[i], dtype()}, 0);
      } else {
        const int64_t offset = (tile.row + i) * cast_.stride + tile.col;
        prefetch_run({cast_.codes, dtype()}, offset + Tile::kCols, Tile::kCols);
        store(scaled, tile.cols, {cast_.codes, dtype()}, offset);
      }
    }
    largest_.add(bits);
    if (has_scale() && transposed_) tile.write_transposed(cast_.codes, cast_.stride);
  }

  // Stores the final scale, once the amax is known. Returns true if the codes must be written with it.
  bool finalize_scale() {
    if (!cast_.scale) return false;
    const Source& source = args_.source;
    const float max = minifloat(args_.format).max;
    const float amax =
        ranged_amax(args_.range, source, args_.range.amax ? *args_.range.amax : largest_.amax());
    const bool fits = guess_fits(guess_, amax, max);
    const Scale scale = fits ? guess_ : group_scale(amax, max, args_.scaling);
    *cast_.scale = scale.stored;
    multiplier_ = scale.multiplier;
    has_final_scale_ = true;
    // The codes of a non-finite output are all 0.
    const int64_t filled = is_finite(amax) ? (transposed_ ? source.rows : source.cols) : 0;
    zero_padding({cast_.codes, dtype()}, transposed_ ? source.cols : source.rows, filled, cast_.stride);
    return !fits && is_finite(amax);
  }

 private:
  bool has_scale() const { return has_final_scale_ || multiplier_ > 0.f; }
  DType dtype() const { return args_.format == Format::e4m3 ? DType::e4m3 : DType::e5m2; }

  void apply_factors(const float* values, int64_t row, int64_t col, int64_t count,
                     float* __restrict to) const {
    if (transposed_ || !cast_.factors.data || cast_.factors.stride == 0) {
      const float factor = cast_.factors[transposed_ ? row : 0];
      for (int64_t j = 0; j < count; ++j) to[j] = values[j] * factor;
    } else {
      const float* factors = cast_.factors.data + col;
      for (int64_t j = 0; j < count; ++j) to[j] = values[j] * factors[j];
    }
  }

  const CastTransposeArgs& args_;
  const Cast& cast_;
  const bool transposed_;
  SharedAmax largest_;
  Scale guess_{};
  float multiplier_ = 0.f;
  bool has_final_scale_ = false;
};

}  // namespace

void CpuKernels::amax(const Context&, const Source& source, bool finite_only, float* out) const {
  SharedAmax largest;
  for_each_run(source.rows, source.cols, [&](int64_t row, int64_t col, int64_t count) {
    alignas(64) float room[kRun];
    largest.add(amax_bits(view_source(source, row, col, count, room), count, finite_only));
  });
  *out = largest.amax();
}

void CpuKernels::evaluate(const Context& context, const EvaluateArgs& args) const {
  const Source& source = args.source;
  if (args.out.data) prefer_huge_pages(args.out.data, source.rows * source.cols * size_of(args.out.dtype));
  Workspace workspace(context);
  const ColumnSums sums(workspace, source, args.column_sums);
  const RowAmaxes amaxes(workspace, source.rows, source.cols, args.row_amaxes);
  for_each_tile(source.rows, source.cols, [&](Tile& tile) {
    tile.read(source);
    sums.add(tile);
    amaxes.add(tile);
    if (args.out.data) tile.write(args.out, args.transpose ? source.rows : source.cols, args.transpose);
  });
  sums.finish();
  amaxes.finish();
}

void CpuKernels::cast_transpose(const Context& context, const CastTransposeArgs& args) const {
  const int64_t rows = args.source.rows, cols = args.source.cols;
  Source source = args.source;
  Fp8Output outputs[] = {{args, false}, {args, true}};
  // An activation costs more to compute twice than to keep between two passes.
  const bool caches = args.scaling != Scaling::sampled && source.transform != Transform::none;
  Workspace workspace(context);
  float* cached = workspace.take<float>(caches ? rows * cols : 0);
  if (args.scaling == Scaling::sampled) {
    for_each_run(ceil_div(rows, kSampleEvery), cols, [&](int64_t sample, int64_t col, int64_t count) {
      const int64_t row = sampled_row(sample);
      if (row >= rows) return;
      float values[kRun];
      read_source(source, row, col, count, values);
      for (Fp8Output& output : outputs) output.measure(values, row, col, count);
    });
    for (Fp8Output& output : outputs) output.guess_scale();
  }

  const ColumnSums sums(workspace, source, args.column_sums);
  for_each_tile(rows, cols, [&](Tile& tile) {
    tile.read(source);
    sums.add(tile);
    if (caches) tile.write({cached, DType::f32}, cols, false);
    for (Fp8Output& output : outputs) output.convert(tile);
  });
  sums.finish();

  const bool unwritten[] = {outputs[0].finalize_scale(), outputs[1].finalize_scale()};
  if (!unwritten[0] && !unwritten[1]) return;
  if (caches) source = {cached, nullptr, DType::f32, rows, cols, cols, Transform::none, 0};
  for_each_tile(rows, cols, [&](Tile& tile) {
    tile.read(source);
    for (int side = 0; side < 2; ++side) {
      if (unwritten[side]) outputs[side].convert(tile);
    }
  });
}

}  // namespace fp4::cpu
