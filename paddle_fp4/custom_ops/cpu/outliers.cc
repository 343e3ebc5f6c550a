#include "outliers.h"

#include "rows.h"
#include "scales.h"

namespace fp4::cpu {
namespace {

void set_index(Output index, int64_t slot, int64_t position) {
  if (index.dtype == DType::i16) static_cast<int16_t*>(index.data)[slot] = int16_t(position);
  if (index.dtype == DType::i32) static_cast<int32_t*>(index.data)[slot] = int32_t(position);
  if (index.dtype == DType::i64) static_cast<int64_t*>(index.data)[slot] = position;
}

int64_t get_index(Output index, int64_t slot) {
  if (index.dtype == DType::i16) return static_cast<const int16_t*>(index.data)[slot];
  if (index.dtype == DType::i32) return static_cast<const int32_t*>(index.data)[slot];
  return static_cast<const int64_t*>(index.data)[slot];
}

}  // namespace

// Deal the values into more lanes than are clamped at either end. Every lane's maximum is then at or
// above the smallest of them, so the high bound is too, and only values that reach it can matter.
void Clamper::find_candidates(const float* values, int64_t count) {
  const int64_t lanes = std::min(count, round_up(std::max(args_.below, args_.above) + 1, 16));
  lane_low_.assign(values, values + lanes);
  lane_high_ = lane_low_;
  float* __restrict low = lane_low_.data(), * __restrict high = lane_high_.data();
  for (int64_t first = lanes; first + lanes <= count; first += lanes) {
    for (int64_t i = 0; i < lanes; ++i) {
      const float value = values[first + i];
      low[i] = value < low[i] ? value : low[i];
      high[i] = value > high[i] ? value : high[i];
    }
  }
  const float low_limit = *std::max_element(low, low + lanes),
              high_limit = *std::min_element(high, high + lanes);
  candidates_.resize(count);
  int64_t found = 0, *candidates = candidates_.data();
  for (int64_t i = 0; i < count; ++i) {
    candidates[found] = i;
    found += (values[i] <= low_limit) | (values[i] >= high_limit);
  }
  candidate_count_ = found;
}

GroupRange Clamper::measure(const float* values, int64_t count, int64_t group) {
  const float peak = amax_from_bits(largest_bits(values, count));
  GroupRange range{-kFloatMax, kFloatMax, peak, peak};
  if (args_.below + args_.above == 0) return range;

  range.low = range.high = 0.f;
  candidate_count_ = 0;
  if (is_finite(peak)) {
    find_candidates(values, count);
    sorted_.resize(candidate_count_);
    for (int64_t i = 0; i < candidate_count_; ++i) sorted_[i] = values[candidates_[i]];
    const auto low = sorted_.begin() + args_.below, high = sorted_.end() - 1 - args_.above;
    // Adding zero turns -0 into +0, whichever of the two the selection happened on.
    std::nth_element(sorted_.begin(), low, sorted_.end());
    range.low = *low + 0.f;
    std::nth_element(low, high, sorted_.end());
    range.high = *high + 0.f;
    range.amax = std::max(magnitude(range.low), magnitude(range.high));
  }
  if (args_.out.outliers.capacity) keep_outliers(values, range, group);
  return range;
}

void Clamper::keep_outliers(const float* values, const GroupRange& range, int64_t group) const {
  const Outliers& out = args_.out.outliers;
  out.bounds[2 * group] = range.low;
  out.bounds[2 * group + 1] = range.high;
  int64_t slot = group * out.capacity;
  const auto keep = [&](int64_t position, float value) {
    set_index(out.index, slot, position);
    store(&value, 1, out.value, slot++);
  };
  for (int64_t i = 0; i < candidate_count_; ++i) {
    const float value = values[candidates_[i]];
    if (value < range.low || value > range.high) keep(candidates_[i], value);
  }
  while (slot < (group + 1) * out.capacity) keep(-1, 0.f);
}

void restore_outliers(const ExpandArgs& args, int64_t group) {
  const Packed& in = args.in;
  const Outliers& outliers = in.outliers;
  const float scale = static_cast<const float*>(in.scales)[group], largest = largest_value(args.out.dtype);
  for (int64_t slot = group * outliers.capacity; slot < (group + 1) * outliers.capacity; ++slot) {
    const int64_t position = get_index(outliers.index, slot);
    int64_t row = group, col = position;
    if (in.granularity == Granularity::channel) std::swap(row, col);
    if (in.granularity == Granularity::tensor) row = position / in.cols, col = position % in.cols;
    if (position < 0 || row >= in.rows || col >= in.cols) continue;

    const uint8_t* codes = in.codes + row * code_bytes(in.format, in.cols);
    const float code = decode(minifloat(in.format),
                              is_four_bit(in.format) ? codes[col / 2] >> col % 2 * 4 & 15 : codes[col]);
    float value;
    load({outliers.value.data, outliers.value.dtype}, slot, 1, &value);
    const float residual = residual_of(value, outliers.bounds[2 * group], outliers.bounds[2 * group + 1]);
    const int64_t offset = args.transpose ? col * args.stride + row : row * args.stride + col;
    if (args.expansion == Expansion::operand) {
      static_cast<uint8_t*>(args.out.data)[offset] =
          fold_outlier(code, residual, scale, outliers.folded_scales[group]);
    } else {
      value = clamp(code * scale + residual, -largest, largest);
      store(&value, 1, args.out, offset);
    }
  }
}

}  // namespace fp4::cpu
