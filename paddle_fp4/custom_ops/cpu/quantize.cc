// Values to packed codes, scales and outliers.
#include <mutex>
#include <vector>

#include "block_scales.h"
#include "bytes.h"
#include "device.h"
#include "outliers.h"
#include "rows.h"

namespace fp4::cpu {
namespace {

// Rounds one run of scaled values and packs it into its row.
void write_codes(const QuantizeArgs& args, int64_t row, int64_t col, int64_t count,
                 const float* __restrict scaled) {
  const Packed& out = args.out;
  const Minifloat format = minifloat(out.format);
  uint8_t codes[kRun];
  if (args.rounding == Rounding::nearest_even) {
    for (int64_t i = 0; i < count; ++i) codes[i] = encode_nearest(format, scaled[i]);
  } else if (args.rounding == Rounding::nearest_up) {
    for (int64_t i = 0; i < count; ++i) codes[i] = encode<Rounding::nearest_up>(format, scaled[i]);
  } else {
    const uint32_t key = row_key(*args.seed, args.salt, row), first_pair = uint32_t(col / 2);
    uint16_t noise[kRun];
    for (int32_t i = 0; i < int32_t(ceil_div(count, 2)); ++i) {
      const uint32_t bits = pair_noise(key, first_pair + i);
      noise[2 * i] = uint16_t(bits);
      noise[2 * i + 1] = uint16_t(bits >> 16);
    }
    for (int64_t i = 0; i < count; ++i) codes[i] = encode<Rounding::stochastic>(format, scaled[i], noise[i]);
  }
  uint8_t* __restrict to = codes_of(out, row) + code_bytes(out.format, col);
  if (!is_four_bit(out.format)) return void(std::copy_n(codes, count, to));
  if (count % 2) codes[count] = 0;
  for (int64_t i = 0; i < ceil_div(count, 2); ++i) to[i] = codes[2 * i] | codes[2 * i + 1] << 4;
}

void write_row(const QuantizeArgs& args, int64_t row, const float* scaled) {
  for (int64_t col = 0; col < args.out.cols; col += kRun) {
    write_codes(args, row, col, std::min(kRun, args.out.cols - col), scaled + col);
  }
}

// A NaN multiplier stands for a non-finite group, whose codes are 0.
FP4_INLINE float scaled_value(float value, float low, float high, float multiplier) {
  const float scaled = clamp(value, low, high) * multiplier;
  return multiplier == multiplier ? scaled : 0.f;
}

float store_scale(const QuantizeArgs& args, int64_t group, float amax) {
  const Scale scale = group_scale(amax, minifloat(args.out.format).max, args.scaling);
  scale_of(args.out, group) = scale.stored;
  return is_finite(scale.stored) ? scale.multiplier : quiet_nan();
}

void quantize_tokens(const QuantizeArgs& args) {
  const Packed& out = args.out;
  parallel_ranges(out.rows, out.rows * out.cols, [&](int64_t begin, int64_t end) {
    QuantileClamper clamper(args);
    std::vector<float> values(out.cols);
    for (int64_t row = begin; row < end; ++row) {
      read_source(args.source, row, 0, out.cols, values.data());
      const GroupRange range = clamper.measure(values.data(), out.cols, row);
      const float multiplier = store_scale(args, row, range.amax);
      for (float& value : values) value = scaled_value(value, range.low, range.high, multiplier);
      write_row(args, row, values.data());
      if (out.outliers.folded_scales)
        folded_scale_of(out, row) = folded_scale(scale_of(out, row), range.unclamped_amax);
    }
  });
}

std::vector<GroupRange> measure_channels(const Source& source) {
  std::vector<uint32_t> largest(source.cols, 0);
  std::mutex mutex;
  parallel_ranges(source.rows, source.rows * source.cols / 16, [&](int64_t begin, int64_t end) {
    const int64_t cols = source.cols;
    std::vector<float> room(cols);
    std::vector<uint32_t> thread_largest(cols, 0);
    for (int64_t row = begin; row < end; ++row) {
      const float* values = view_source(source, row, 0, cols, room.data());
      for (int64_t j = 0; j < cols; ++j)
        thread_largest[j] = std::max(thread_largest[j], magnitude_bits(values[j]));
    }
    const std::lock_guard<std::mutex> lock(mutex);
    for (int64_t j = 0; j < cols; ++j) largest[j] = std::max(largest[j], thread_largest[j]);
  });
  std::vector<GroupRange> ranges;
  for (uint32_t bits : largest) ranges.push_back({-kFloatMax, kFloatMax, amax_from_bits(bits), 0.f});
  return ranges;
}

// For the groups that span rows: channels, or the whole tensor.
std::vector<GroupRange> measure_groups(const Kernels& kernels, const Context& context,
                                       const QuantizeArgs& args) {
  const Source& source = args.source;
  const bool by_channel = args.out.granularity == Granularity::channel;
  if (args.below + args.above == 0) {
    if (by_channel) return measure_channels(source);
    float amax = args.range.amax ? *args.range.amax : 0.f;
    if (!args.range.amax) kernels.amax(context, source, false, &amax);
    return {{-kFloatMax, kFloatMax, ranged_amax(args.range, source, amax), 0.f}};
  }
  const int64_t elements = source.rows * source.cols, size = by_channel ? source.rows : elements;
  Workspace workspace(context);
  float* values = workspace.take<float>(elements);
  kernels.evaluate(context, {source, by_channel, {values, DType::f32}, nullptr});
  std::vector<GroupRange> ranges(by_channel ? source.cols : 1);
  parallel_ranges(ranges.size(), elements, [&](int64_t begin, int64_t end) {
    QuantileClamper clamper(args);
    for (int64_t group = begin; group < end; ++group)
      ranges[group] = clamper.measure(values + group * size, size, group);
  });
  return ranges;
}

void quantize_across_rows(const QuantizeArgs& args, const std::vector<GroupRange>& ranges) {
  // A tensor's one range is repeated over a run, so that the same loop serves both granularities.
  const bool by_channel = args.out.granularity == Granularity::channel;
  const int64_t width = by_channel ? args.out.cols : std::clamp<int64_t>(args.out.cols, 1, kRun);
  std::vector<float> low(width), high(width), multiplier(width);
  for (int64_t j = 0; j < width; ++j) {
    const int64_t group = by_channel ? j : 0;
    low[j] = ranges[group].low;
    high[j] = ranges[group].high;
    multiplier[j] = store_scale(args, group, ranges[group].amax);
  }
  for_each_run(args.out.rows, args.out.cols, [&](int64_t row, int64_t col, int64_t count) {
    alignas(64) float room[kRun], scaled[kRun];
    const float* values = view_source(args.source, row, col, count, room);
    prefetch_run({args.source.data, args.source.dtype}, row * args.source.stored_cols + col + count, count);
    const int64_t first = by_channel ? col : 0;
    const float *lows = &low[first], *highs = &high[first], *multipliers = &multiplier[first];
    for (int64_t i = 0; i < count; ++i)
      scaled[i] = scaled_value(values[i], lows[i], highs[i], multipliers[i]);
    write_codes(args, row, col, count, scaled);
  });
}

// A band is the rows that share their scales: one row, or 16 for tiles.
template <Format kFormat>
void quantize_blocks(const QuantizeArgs& args) {
  constexpr int64_t kWidth = block_width(kFormat);
  const Packed& out = args.out;
  const int64_t height = out.granularity == Granularity::tile ? 16 : 1, stride = round_up(out.cols, kWidth);
  parallel_ranges(ceil_div(out.rows, height), out.rows * out.cols, [&](int64_t begin, int64_t end) {
    Workspace workspace;
    float* band = workspace.take<float>(height * stride);
    std::fill_n(band, height * stride, 0.f);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t first = index * height, rows = std::min(height, out.rows - first);
      for (int64_t i = 0; i < rows; ++i) read_source(args.source, first + i, 0, out.cols, band + i * stride);
      for (int64_t col = 0; col < stride; col += kRun) {
        const int64_t count = std::min(kRun, out.cols - col);
        const BlockRun run{band + col, rows, stride, ceil_div(count, kWidth)};
        scale_blocks<kFormat>(run, args.scaling, out.tensor_scale,
                              block_scales_of(out, index) + col / kWidth);
        for (int64_t i = 0; i < rows; ++i) {
          prefetch_run({args.source.data, args.source.dtype},
                       (first + height + i) * args.source.stored_cols + col, count);
          write_codes(args, first + i, col, count, run.values + i * stride);
        }
      }
    }
  });
}

}  // namespace

void CpuKernels::quantize(const Context& context, const QuantizeArgs& given) const {
  QuantizeArgs args = given;
  Packed& out = args.out;
  Workspace workspace(context);
  if (!out.codes) out.codes = workspace.take<uint8_t>(out.rows * code_bytes(out.format, out.cols));
  if (out.format == Format::nvfp4) {
    float largest = args.range.amax ? *args.range.amax : 0.f;
    if (!args.range.amax) amax(context, args.source, true, &largest);
    *out.tensor_scale = nvfp4_tensor_scale(largest, args.scaling);
    if (args.range.history) *args.range.next_history = running_amax(*args.range.history, largest);
    quantize_blocks<Format::nvfp4>(args);
  } else if (out.format == Format::mxfp4) {
    quantize_blocks<Format::mxfp4>(args);
  } else if (out.granularity == Granularity::token) {
    quantize_tokens(args);
  } else {
    quantize_across_rows(args, measure_groups(*this, context, args));
  }
  for (const bool transpose : {false, true}) {
    const OperandOutput& operand = transpose ? args.transposed : args.untransposed;
    expand(context, {out, Expansion::operand, transpose, operand.out, operand.stride, operand.scales});
  }
}

}  // namespace fp4::cpu
