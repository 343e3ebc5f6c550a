#include "int8_matrix.h"

#include <atomic>
#include <cmath>
#include <numeric>

#include "rows.h"

namespace fp4::cpu {
namespace {

// The share of its norm by which rounding may move a row. Its e5m2 rounding has already moved it by 5%.
constexpr float kRoundingShare = 0x1p-6f;
// A sparse value costs about as much as this many int8 values.
constexpr int64_t kSparseCost = 16;

// The largest power of two that divides every value of a row of FP8 codes; any one for a row of zeros.
float common_step(const uint8_t* codes, int64_t count, Minifloat format) {
  const uint8_t implicit_one = uint8_t(1 << format.mantissa_bits), is_e4m3 = format.mantissa_bits == 3;
  uint8_t lowest = 64;  // counted from the lowest bit of a subnormal
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t size = codes[i] & 0x7F, bits = size | implicit_one;
    const uint8_t exponent = std::max<uint8_t>(is_e4m3 ? size >> 3 : size >> 2, 1) - 1;
    const uint8_t place = exponent + !(bits & 1) + !(bits & 3) + !(bits & 7);
    lowest = std::min<uint8_t>(lowest, place | (size ? 0 : 64));
  }
  return lowest == 64 ? 1.f : power_of_two(lowest + format.min_exponent - format.mantissa_bits);
}

int64_t count_above(const float* values, int64_t count, float limit) {
  int32_t above = 0;
  for (int64_t i = 0; i < count; ++i) above += magnitude(values[i]) > limit;
  return above;
}

void collect_above(const float* values, int64_t count, float limit,
                   std::vector<Int8Matrix::SparseValue>& sparse) {
  for (int64_t first = 0; first < count; first += 16) {
    if (!count_above(values + first, 16, limit)) continue;
    for (int64_t i = first; i < first + 16; ++i) {
      if (magnitude(values[i]) > limit) sparse.push_back({int32_t(i), values[i]});
    }
  }
}

FP4_INLINE float rounded(float value, float step) { return value + 0x1.8p23f * step - 0x1.8p23f * step; }

// Rounds to `step`, and moves the values that are too large for int8 into `sparse`.
void write_integers(const float* __restrict values, int64_t count, float step, int32_t largest,
                    int8_t* __restrict integers, std::vector<Int8Matrix::SparseValue>& sparse) {
  const float limit = largest * step;
  int32_t above = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t is_above = -int32_t(magnitude(values[i]) > limit);
    integers[i] = int8_t(to_bits(values[i] + 0x1.8p23f * step) & ~is_above);
    above |= is_above;
  }
  if (above) collect_above(values, count, limit, sparse);
}

// The first limit on the int8 values that leaves few sparse ones, or 0 if there is none.
int32_t choose_limit(const float* values, int64_t count, float step, Int8Limits limits) {
  int32_t largest = limits.preferred;
  while (count_above(values, count, largest * step) > count / kSparseCost) {
    if (largest == limits.largest) return 0;
    largest = std::min(2 * largest, limits.largest);
  }
  return largest;
}

// The finest step that leaves no sparse value. An amax has at most 4 bits, so it is at most 60 or 120 steps.
float step_for_amax(const float* values, int64_t count, int32_t largest) {
  const float amax = from_bits(amax_bits(values, count));
  return amax == 0.f ? 1.f : power_of_two(exponent_of(amax) - (largest > 64 ? 6 : 5));
}

// Adds term(i) in a fixed order, so that every instruction set decides alike.
template <typename Term>
float sum_of(int32_t count, Term term) {
  float lanes[16] = {};
  for (int32_t first = 0; first < count; first += 16) {
#pragma omp simd
    for (int32_t i = 0; i < 16; ++i) lanes[i] += term(first + i);
  }
  return std::accumulate(lanes, lanes + 16, 0.f);
}

// An FP8 value leaves the low bits of a float free, so one maximum finds the amax and its column.
int32_t amax_column(const float* values, int32_t count) {
  int32_t largest = 0;
  for (int32_t i = 0; i < count; ++i) largest = std::max(largest, int32_t(magnitude_bits(values[i])) | i);
  return largest & 0xFFFF;
}

// Evenly spread over (-1/2, 1/2), in any run of columns: it advances by the golden ratio. Its 16 bits add
// exactly to a small integer, so a value that is an integer already stays as it is.
FP4_INLINE float dither(uint32_t seed, int32_t column) {
  return float(int32_t(seed + uint32_t(column) * 0x9E3779B9u) >> 15 | 1) * 0x1p-17f;
}

// Writes the row as multiples of a step, and returns the step. A heavy tail is left to the sparse matrix, so
// that the rest can have a finer step.
//
// Rounding to nearest would drop every value under half a step. In a softmax's gradient those share a sign,
// and add up to as much as the amax does. So values are dithered, which leaves each one's mean where it is.
float round_dithered(const float* __restrict values, int32_t count, int32_t largest, float* __restrict out) {
  const float allowed =
      kRoundingShare * std::sqrt(sum_of(count, [=](int32_t i) { return values[i] * values[i]; }));
  // Rows need different dithers, but a row's place and scale change with the batch that it is in.
  const int32_t column = amax_column(values, count);
  const uint32_t seed = uint32_t(column + 1) * 0xC13FA9A9u;
  for (float step = step_for_amax(values + column, 1, largest);; step /= 2) {
    const float variance = sum_of(count, [=](int32_t i) {
      const float off = magnitude(values[i] - rounded(values[i], step));
      return off * (step - off);
    });
    // To keep only the lucky draws would be a bias too, so a step needs room for an unlucky one.
    if (variance > 0.f && std::sqrt(variance) + step > allowed) continue;
    const float moved = sum_of(count, [=](int32_t i) {
      out[i] = rounded(values[i] + dither(seed, i) * step, step);
      return (out[i] - values[i]) * (out[i] - values[i]);
    });
    if (!(std::sqrt(moved) > allowed)) return step;
  }
}

}  // namespace

void Int8Matrix::convert(const Context& context, const Operand& operand, int64_t depth, Int8Limits limits,
                         int64_t every, const std::vector<int32_t>& unrounded) {
  rows = ceil_div(operand.rows, every);
  stride = round_up(depth, kOperandAlignment);
  integers = large_scratch<int8_t>(context, (operand.allows_rounding ? 1 : 2) * rows * stride);
  steps.resize(2 * rows);
  remainder.assign(rows, -1);
  owner.resize(rows);
  sparse.assign(rows, {});
  const Minifloat format = minifloat(operand.values.dtype == DType::e4m3 ? Format::e4m3 : Format::e5m2);
  std::atomic<int64_t> next_row{rows};
  parallel_ranges(rows, rows * depth, [&](int64_t begin, int64_t end) {
    const int64_t count = stride;
    const Buffer<float> buffer(2 * count);
    float *values = buffer, *dithered = values + count;
    std::fill(values + depth, values + count, 0.f);
    for (int64_t row = begin; row < end; ++row) {
      const auto write = [&](const float* from, int64_t to, float step, int32_t largest) {
        steps[to] = step;
        write_integers(from, count, step, largest, integers + to * count, sparse[row]);
      };
      const int64_t offset = row * every * operand.stride;
      load(operand.values, offset, depth, values);
      if (operand.allows_rounding) {
        for (const int32_t column : unrounded) {
          if (values[column] != 0.f) sparse[row].push_back({column, values[column]});
          values[column] = 0.f;
        }
        write(dithered, row, round_dithered(values, count, limits.largest, dithered), limits.largest);
        continue;
      }
      const float common =
          common_step(static_cast<const uint8_t*>(operand.values.data) + offset, depth, format);
      if (const int32_t largest = choose_limit(values, count, common, limits)) {
        write(values, row, common, largest);
        continue;
      }
      remainder[row] = next_row++;
      owner[remainder[row] - rows] = row;
      for (const int64_t to : {row, remainder[row]}) {
        const float step = step_for_amax(values, count, limits.largest);
        write(values, to, step, limits.largest);
        for (int64_t i = 0; i < count; ++i) values[i] -= rounded(values[i], step);
      }
      collect_above(values, count, 0.f, sparse[row]);
    }
  });
  all_rows = next_row;
}

int64_t Int8Matrix::sparse_count() const {
  int64_t count = 0;
  for (const auto& values : sparse) count += values.size();
  return count;
}

float Int8Matrix::relative_cost() const {
  return float(all_rows * stride + sparse_count() * kSparseCost) / float(rows * stride);
}

}  // namespace fp4::cpu
