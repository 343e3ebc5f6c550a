#include "digits.h"

#include <atomic>
#include <numeric>

#include "rows.h"

namespace fp4::cpu {
namespace {

// The share of a rough row's norm that may be dropped. Its e5m2 rounding has already moved it by 5%.
constexpr float kRoughShare = 0x1p-6f;
// A listed value costs about as much as this many digits.
constexpr int64_t kListedCost = 16;

// The largest power of two that divides every value of a row of FP8 codes; any one for a row of zeros.
float common_unit(const uint8_t* codes, int64_t count, Minifloat format) {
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

void list_above(const float* values, int64_t count, float limit, std::vector<Digits::Listed>& listed) {
  for (int64_t first = 0; first < count; first += 16) {
    if (!count_above(values + first, 16, limit)) continue;
    for (int64_t i = first; i < first + 16; ++i) {
      if (magnitude(values[i]) > limit) listed.push_back({int32_t(i), values[i]});
    }
  }
}

FP4_INLINE float rounded(float value, float unit) { return value + 0x1.8p23f * unit - 0x1.8p23f * unit; }

// Rounds to `unit`, and lists the values that are too large for a digit.
void write_digits(const float* __restrict values, int64_t count, float unit, int32_t largest,
                  int8_t* __restrict digits, std::vector<Digits::Listed>& listed) {
  const float limit = largest * unit;
  int32_t above = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t is_above = -int32_t(magnitude(values[i]) > limit);
    digits[i] = int8_t(to_bits(values[i] + 0x1.8p23f * unit) & ~is_above);
    above |= is_above;
  }
  if (above) list_above(values, count, limit, listed);
}

// The first limit on a digit that leaves few values to list, or 0 if there is none.
int32_t roomy_limit(const float* values, int64_t count, float unit, DigitRules rules) {
  int32_t largest = rules.preferred;
  while (count_above(values, count, largest * unit) > count / kListedCost) {
    if (largest == rules.largest) return 0;
    largest = std::min(2 * largest, rules.largest);
  }
  return largest;
}

// The finest unit that leaves nothing to list. A peak has at most 4 bits, so it is at most 60 or 120 units.
float peak_unit(const float* values, int64_t count, int32_t largest) {
  const float peak = from_bits(largest_bits(values, count));
  return peak == 0.f ? 1.f : power_of_two(exponent_of(peak) - (largest > 64 ? 6 : 5));
}

// In a fixed order, so that every instruction set decides alike.
template <typename Term>
float sum_of_squares(const float* values, int64_t count, Term term) {
  float lanes[16] = {};
  for (int64_t first = 0; first < count; first += 16) {
#pragma omp simd
    for (int i = 0; i < 16; ++i) lanes[i] += term(values[first + i]) * term(values[first + i]);
  }
  return std::accumulate(lanes, lanes + 16, 0.f);
}

// A heavy tail is listed, so that the rest can have a finer unit.
float rough_unit(const float* values, int64_t count, int32_t largest) {
  const float allowed = sum_of_squares(values, count, [](float x) { return x * kRoughShare; });
  float unit = peak_unit(values, count, largest);
  while (sum_of_squares(values, count, [unit](float x) { return x - rounded(x, unit); }) > allowed) unit /= 2;
  return unit;
}

}  // namespace

void Digits::convert(const Context& context, const Operand& operand, int64_t depth, DigitRules rules,
                     int64_t step) {
  rows = ceil_div(operand.rows, step);
  stride = round_up(depth, kOperandAlignment);
  digits = large_scratch<int8_t>(context, (operand.rough ? 1 : 2) * rows * stride);
  units.resize(2 * rows);
  remainder.assign(rows, -1);
  owner.resize(rows);
  listed.assign(rows, {});
  const Minifloat format = minifloat(operand.values.dtype == DType::e4m3 ? Format::e4m3 : Format::e5m2);
  std::atomic<int64_t> next_row{rows};
  parallel_ranges(rows, rows * depth, [&](int64_t begin, int64_t end) {
    const int64_t count = stride;
    const Buffer<float> buffer(count);
    float* values = buffer;
    std::fill(values + depth, values + count, 0.f);
    for (int64_t row = begin; row < end; ++row) {
      const auto write = [&](int64_t to, float unit, int32_t largest) {
        units[to] = unit;
        write_digits(values, count, unit, largest, digits + to * count, listed[row]);
      };
      const int64_t offset = row * step * operand.stride;
      load(operand.values, offset, depth, values);
      if (operand.rough) {
        write(row, rough_unit(values, count, rules.largest), rules.largest);
        continue;
      }
      const float common =
          common_unit(static_cast<const uint8_t*>(operand.values.data) + offset, depth, format);
      if (const int32_t largest = roomy_limit(values, count, common, rules)) {
        write(row, common, largest);
        continue;
      }
      remainder[row] = next_row++;
      owner[remainder[row] - rows] = row;
      for (const int64_t to : {row, remainder[row]}) {
        const float unit = peak_unit(values, count, rules.largest);
        write(to, unit, rules.largest);
        for (int64_t i = 0; i < count; ++i) values[i] -= rounded(values[i], unit);
      }
      list_above(values, count, 0.f, listed[row]);
    }
  });
  all_rows = next_row;
}

int64_t Digits::listed_count() const {
  int64_t count = 0;
  for (const auto& values : listed) count += values.size();
  return count;
}

float Digits::growth() const {
  return float(all_rows * stride + listed_count() * kListedCost) / float(rows * stride);
}

}  // namespace fp4::cpu
