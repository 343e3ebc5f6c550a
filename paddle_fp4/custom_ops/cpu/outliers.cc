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

}  // namespace

// Narrows the search for the quantiles to a few candidates. The values are split into more lanes than there
// are values to clamp at one end. The smallest of the lanes' maxima is then a lower bound on the high
// quantile, so only values that reach it need sorting. The low end is the mirror image.
void QuantileClamper::find_candidates(const float* values, int64_t count) {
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
  for (int64_t first = 0; first < count; first += kRun) {
    // Few values pass, so they are marked in a vectorised loop and then found eight marks at a time.
    const int64_t run = std::min(kRun, count - first);
    uint8_t marks[kRun + 64];
    for (int64_t i = 0; i < run; ++i)
      marks[i] = (values[first + i] <= low_limit) | (values[first + i] >= high_limit);
    std::fill_n(marks + run, 64, 0);
    for (int64_t i = 0; i < run; i += 64) {
      uint64_t passed = 0;
      for (int byte = 0; byte < 64; byte += 8) {
        uint64_t eight;
        memcpy(&eight, marks + i + byte, 8);
        passed |= (eight * 0x0102040810204080u >> 56) << byte;  // one bit from each byte
      }
      for (; passed; passed &= passed - 1) candidates_.push_back(first + i + __builtin_ctzll(passed));
    }
  }
}

// Returns the candidates that have `below` smaller ones and `above` larger ones.
std::pair<float, float> QuantileClamper::select_bounds() {
  constexpr size_t kMostToCount = 512;
  if (candidate_values_.size() > kMostToCount) {
    const auto low = candidate_values_.begin() + args_.below,
               high = candidate_values_.end() - 1 - args_.above;
    std::nth_element(candidate_values_.begin(), low, candidate_values_.end());
    const float lowest = *low;
    std::nth_element(low, high, candidate_values_.end());
    return {lowest, *high};
  }
  // Counting the smaller values of each is quadratic, but has no branches to mispredict. The value at a rank
  // is the largest that has no more than that many below it.
  const int32_t count = int32_t(candidate_values_.size());
  candidate_values_.resize(round_up(count, 16), kFloatMax);
  const float* chosen = candidate_values_.data();
  float low = -kFloatMax, high = -kFloatMax;
  for (int32_t first = 0; first < count; first += 16) {
    int32_t smaller[16] = {};
    for (int32_t j = 0; j < count; ++j) {
#pragma omp simd
      for (int32_t i = 0; i < 16; ++i) smaller[i] += chosen[j] < chosen[first + i];
    }
    for (int32_t i = 0; i < std::min(16, count - first); ++i) {
      low = std::max(low, smaller[i] <= args_.below ? chosen[first + i] : -kFloatMax);
      high = std::max(high, smaller[i] < count - args_.above ? chosen[first + i] : -kFloatMax);
    }
  }
  return {low, high};
}

GroupRange QuantileClamper::measure(const float* values, int64_t count, int64_t group) {
  const float unclamped_amax = amax_from_bits(amax_bits(values, count));
  GroupRange range{-kFloatMax, kFloatMax, unclamped_amax, unclamped_amax};
  if (args_.below + args_.above == 0) return range;

  range.low = range.high = 0.f;
  candidates_.clear();
  if (is_finite(unclamped_amax)) {
    find_candidates(values, count);
    candidate_values_.resize(candidates_.size());
    for (size_t i = 0; i < candidates_.size(); ++i) candidate_values_[i] = values[candidates_[i]];
    const auto [low, high] = select_bounds();
    // Adding zero turns -0 into +0, whichever of the two the selection picked.
    range.low = low + 0.f;
    range.high = high + 0.f;
    range.amax = std::max(magnitude(range.low), magnitude(range.high));
  }
  if (args_.out.outliers.capacity) store_outliers(values, range, group);
  return range;
}

void QuantileClamper::store_outliers(const float* values, const GroupRange& range, int64_t group) {
  const Outliers& out = args_.out.outliers;
  bounds_of(args_.out, group)[0] = range.low;
  bounds_of(args_.out, group)[1] = range.high;
  size_t kept = 0;
  for (const int64_t position : candidates_) {
    candidates_[kept] = position;
    kept += (values[position] < range.low) | (values[position] > range.high);
  }
  candidates_.resize(kept);
  candidates_.resize(out.capacity, -1);
  candidate_values_.resize(out.capacity);
  const Output index = slots_of(args_.out, out.index, group);
  for (int64_t i = 0; i < out.capacity; ++i) {
    set_index(index, i, candidates_[i]);
    candidate_values_[i] = candidates_[i] < 0 ? 0.f : values[candidates_[i]];
  }
  store(candidate_values_.data(), out.capacity, slots_of(args_.out, out.value, group), 0);
}

void restore_outliers(const ExpandArgs& args, int64_t group) {
  const Packed& in = args.in;
  Outliers outliers = in.outliers;
  outliers.index = slots_of(in, outliers.index, group);
  outliers.value = slots_of(in, outliers.value, group);
  const Minifloat format = minifloat(in.format);
  const float scale = scale_of(in, group), largest = largest_value(args.out.dtype);
  const float low = bounds_of(in, group)[0], high = bounds_of(in, group)[1];
  // Gather a run, compute on it in vectorised loops, and scatter it.
  for (int64_t first = 0; first < outliers.capacity; first += kRun) {
    const int64_t count = std::min(kRun, outliers.capacity - first);
    int64_t offsets[kRun];
    uint32_t codes[kRun];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t position = load_index(outliers, first + i);
      int64_t row = group, col = position;
      if (in.granularity == Granularity::channel) std::swap(row, col);
      if (in.granularity == Granularity::tensor) row = position / in.cols, col = position % in.cols;
      offsets[i] = -1;
      codes[i] = 0;
      if (position < 0 || row >= in.rows || col >= in.cols) continue;
      const uint8_t* bytes = codes_of(in, row);
      codes[i] = is_four_bit(in.format) ? bytes[col / 2] >> col % 2 * 4 & 15 : bytes[col];
      offsets[i] = args.transpose ? col * args.stride + row : row * args.stride + col;
    }
    float values[kRun];
    load({outliers.value.data, outliers.value.dtype}, first, count, values);
    if (args.expansion == Expansion::operand) {
      const float folded = folded_scale_of(in, group);
      for (int64_t i = 0; i < count; ++i) {
        codes[i] = fold_outlier(decode(format, codes[i]), residual_of(values[i], low, high), scale, folded);
      }
      for (int64_t i = 0; i < count; ++i) {
        if (offsets[i] >= 0) static_cast<uint8_t*>(args.out.data)[offsets[i]] = uint8_t(codes[i]);
      }
      continue;
    }
    for (int64_t i = 0; i < count; ++i) {
      const float value =
          clamp(decode(format, codes[i]) * scale + residual_of(values[i], low, high), -largest, largest);
      if (offsets[i] >= 0) store(&value, 1, args.out, offsets[i]);
    }
  }
}

}  // namespace fp4::cpu
