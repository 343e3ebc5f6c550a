// Picks the quantizer, and holds the general one: a pass for the groups' peaks, then one for the codes.
#include "outliers.cuh"
#include "survey.cuh"

namespace fp4::gpu {
namespace {

struct Groups {
  int64_t count;
  const uint32_t* peaks;
  float* bounds;       // null if nothing is clamped
  float* multipliers;  // NaN for a non-finite group
};

__global__ void settle_scales(const QuantizeArgs args, const Groups groups) {
  const int64_t group = item_index();
  if (group >= groups.count) return;
  const float peak = args.range.amax ? *args.range.amax : from_bits(groups.peaks[group]);
  float amax = ranged_amax(args.range, peak);
  if (groups.bounds && is_finite(peak)) {
    amax = larger(magnitude(groups.bounds[2 * group]), magnitude(groups.bounds[2 * group + 1]));
  }
  const Scale scale = group_scale(amax, minifloat(args.out.format).max, args.scaling);
  static_cast<float*>(args.out.scales)[group] = scale.stored;
  groups.multipliers[group] = is_finite(scale.stored) ? scale.multiplier : quiet_nan();
  if (args.out.outliers.folded_scales)
    args.out.outliers.folded_scales[group] = folded_scale(scale.stored, peak);
  record_amax(args.range, peak);
}

template <typename T>
__global__ void __launch_bounds__(Tile<T>::kThreads, 4)
    encode_tiles(const QuantizeArgs args, const Groups groups, const Tiling tiling) {
  Tile<T>& tile = shared<Tile<T>>();
  const Packed& out = args.out;
  const Position origin = tiling.origin(blockIdx.x);
  tile.start_loading(args.source, origin);
  const PatchIndex index = PatchIndex::along_rows();
  const Position at = index.from(origin);
  const bool by_token = out.granularity == Granularity::token;
  const bool by_channel = out.granularity == Granularity::channel;
  Values multipliers = load_factors({by_token ? nullptr : groups.multipliers, by_channel}, at.col, out.cols);
  const Encoder encoder(args);
  finish_staging();

  const int rows = count_before(out.rows, at.row), count = count_before(out.cols, at.col);
#pragma unroll 1
  for (int i = 0; i < rows; ++i) {
    const int64_t row = at.row + i;
    Values values = unpack<T>(tile.at(index.down * kChunk + i, index.across));
    if (by_token) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) multipliers[j] = groups.multipliers[row];
    }
    if (groups.bounds) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        const int64_t group = by_token ? row : by_channel ? at.col + j : 0;
        if (j < count) values[j] = clamp(values[j], groups.bounds[2 * group], groups.bounds[2 * group + 1]);
      }
    }
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] = multipliers[j] >= 0.f ? values[j] * multipliers[j] : 0.f;
    store_codes(out, row, at.col, encoder(values, row, at.col));
  }
}

void quantize_groups(const Context& context, const QuantizeArgs& args) {
  const Source& source = args.source;
  const Packed& out = args.out;
  const Tiling tiling = tiling_for(source, source.rows, source.cols);
  Groups groups{};
  groups.count = group_count(out);
  if (groups.count == 0) return;
  groups.multipliers = context.scratch<float>(groups.count);
  if (!args.range.amax) {
    uint32_t* const peaks = zeroed_scratch<uint32_t>(context, groups.count);
    Survey survey{};
    if (out.granularity == Granularity::tensor) survey.peak = peaks;
    if (out.granularity == Granularity::token) survey.row_peaks = peaks;
    if (out.granularity == Granularity::channel) survey.column_peaks = peaks;
    survey_source(context, source, survey, tiling);
    groups.peaks = peaks;
  }
  if (args.below + args.above > 0) {
    groups.bounds = out.outliers.bounds ? out.outliers.bounds : context.scratch<float>(2 * groups.count);
    select_bounds(context, args, groups.peaks, groups.bounds);
  }
  launch(context, grid_over(groups.count), settle_scales, args, groups);
  with_float_type(staged_dtype(source), [&](auto element) {
    using T = decltype(element);
    launch(context, {tiling.count(), Tile<T>::kThreads, sizeof(Tile<T>)}, encode_tiles<T>, args, groups,
           tiling);
  });
  if (args.operand) {
    expand(
        context,
        {out, Expansion::operand, false, {args.operand, DType::e4m3}, round_up(out.cols, kOperandAlignment)});
  }
}

bool is_plain_cast(const QuantizeArgs& args) {
  return !is_four_bit(args.out.format) && args.out.granularity == Granularity::tensor &&
         args.rounding == Rounding::nearest_even && args.below + args.above == 0;
}

}  // namespace

void quantize(const Context& context, const QuantizeArgs& args) {
  const Packed& out = args.out;
  if (is_block(out.format)) return quantize_blocks(context, args);
  if (out.granularity == Granularity::token && fits_shared_memory(args.source))
    return quantize_rows(context, args);
  if (!is_plain_cast(args)) return quantize_groups(context, args);
  const Cast straight{{}, out.codes, out.cols, static_cast<float*>(out.scales)};
  cast_transpose(context, {args.source, out.format, args.scaling, args.range, straight, {}, nullptr});
}

}  // namespace fp4::gpu
