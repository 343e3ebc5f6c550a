#include "integer_product.h"

#include <atomic>

#include "rows.h"

namespace fp4::cpu {
namespace {

// Below this many weights the conversion costs what the GEMM gains. The number of tokens has no say, so that
// a product is the same whole and in chunks.
constexpr int64_t kSmallestOperand = 1 << 15;
constexpr int64_t kLargestDepth = 1 << 16;  // 127 * 127 * depth stays within int32
constexpr float kLargestWork = 2.5f;        // with remainders, over the same GEMM without
// The share of a rough row's norm that may be dropped. Its e5m2 rounding has already moved it by 5%.
constexpr float kRoughShare = 0x1p-6f;
// Keeps the product of two units normal, and the sums finite.
constexpr int32_t kLargestExponent = 48;

struct Split {
  float unit;        // NaN if the row is out of range
  float left_share;  // the remainder's squared norm over the row's; 0 only if nothing is left
};

// Rounds `values` to multiples of a unit, and leaves the remainders in their place.
Split take_digits(float* __restrict values, int64_t depth, int8_t* __restrict digits) {
  const float peak = from_bits(largest_bits(values, depth));
  // Peaks have at most 8 bits, so they round to 127 units or fewer, unless they are 127.5.
  const int32_t exponent =
      peak == 0.f ? 0 : exponent_of(peak) - 6 + ((to_bits(peak) & 0x7FFFFFu) > 0x7E0000u);
  if (exponent < -kLargestExponent || exponent > kLargestExponent) return {quiet_nan(), 1.f};
  const float unit = power_of_two(exponent), per_unit = power_of_two(-exponent);
  // Integer sums, so that every instruction set decides alike. Remainders count in 1/128 of a unit.
  int32_t whole = 0, left = 0, any = 0;
  for (int64_t i = 0; i < depth; ++i) {
    const float scaled = values[i] * per_unit, nearest = scaled + 0x1.8p23f - 0x1.8p23f;
    const int32_t digit = int32_t(nearest), fraction = int32_t((scaled - nearest) * 128.f);
    digits[i] = int8_t(digit);
    values[i] -= nearest * unit;
    whole += digit * digit;
    left += fraction * fraction;
    any |= int32_t(magnitude_bits(values[i]));
  }
  return {unit, any ? float(left + 1) / (float(whole) * 0x1p14f) : 0.f};
}

// Converts every `step`th row. False if one does not fit in two.
bool convert(const Context& context, const Operand& operand, int64_t depth, int64_t step,
             IntegerProduct::Side& side) {
  side.rows = ceil_div(operand.rows, step);
  side.digits = large_scratch<int8_t>(context, 2 * side.rows * depth);
  side.units.resize(2 * side.rows);
  side.remainder.assign(side.rows, -1);
  side.owner.resize(side.rows);
  std::atomic<int64_t> next_row{side.rows};
  std::atomic<bool> fits{true};
  parallel_ranges(side.rows, side.rows * depth, [&](int64_t begin, int64_t end) {
    std::vector<float> values(depth);
    const auto fill = [&](int64_t row) {
      const Split split = take_digits(values.data(), depth, side.digits + row * depth);
      side.units[row] = split.unit;
      if (!is_finite(split.unit)) fits = false;
      return split.left_share <= (operand.rough ? kRoughShare * kRoughShare : 0.f);
    };
    for (int64_t row = begin; row < end && fits; ++row) {
      load(operand.values, row * step * operand.stride, depth, values.data());
      if (fill(row)) continue;
      side.remainder[row] = next_row++;
      side.owner[side.remainder[row] - side.rows] = row;
      if (!fill(side.remainder[row]) && !operand.rough) fits = false;
    }
  });
  side.all_rows = next_row;
  return fits;
}

bool is_narrow(const Operand& operand) {
  return !operand.transposed && operand.values.dtype != DType::f32 && operand.values.dtype != DType::f16;
}

}  // namespace

bool IntegerProduct::compute(const Context& context, const OneDnn& onednn, const GemmArgs& args,
                             float* product) {
  if (!onednn.has_integer() || !is_narrow(args.a) || !is_narrow(args.b)) return false;
  if (args.b.rows * args.depth < kSmallestOperand || args.depth > kLargestDepth) return false;
  // A few rows first, so that operands which don't fit cost little.
  for (const int64_t samples : {int64_t(16), std::max(args.a.rows, args.b.rows)}) {
    if (!convert(context, args.b, args.depth, ceil_div(args.b.rows, samples), b_)) return false;
    if (!convert(context, args.a, args.depth, ceil_div(args.a.rows, samples), a_)) return false;
    if (float(a_.all_rows * b_.all_rows) > kLargestWork * float(a_.rows * b_.rows)) return false;
  }
  const int64_t depth = args.depth, a_extra = a_.all_rows - a_.rows, b_extra = b_.all_rows - b_.rows;
  right_ = large_scratch<int32_t>(context, a_.rows * b_extra);
  below_ = large_scratch<int32_t>(context, a_extra * b_.all_rows);
  onednn.multiply(a_.digits, b_.digits, a_.rows, b_.rows, depth, reinterpret_cast<int32_t*>(product));
  onednn.multiply(a_.digits, b_.digits + b_.rows * depth, a_.rows, b_extra, depth, right_);
  onednn.multiply(a_.digits + a_.rows * depth, b_.digits, a_extra, b_.all_rows, depth, below_);
  return true;
}

void IntegerProduct::to_float(int64_t row, float* __restrict values) const {
  const int64_t cols = b_.rows, extra = b_.all_rows - cols;
  const float* units = b_.units.data();
  const auto add_remainder_columns = [&](const int32_t* sums, float unit) {
    for (int64_t j = 0; j < extra; ++j) values[b_.owner[j]] += float(sums[j]) * (unit * units[cols + j]);
  };
  float unit = a_.units[row];
  for (int64_t j = 0; j < cols; ++j) values[j] = float(int32_t(to_bits(values[j]))) * (unit * units[j]);
  add_remainder_columns(right_ + row * extra, unit);
  if (a_.remainder[row] < 0) return;

  const int32_t* sums = below_ + (a_.remainder[row] - a_.rows) * b_.all_rows;
  unit = a_.units[a_.remainder[row]];
  for (int64_t j = 0; j < cols; ++j) values[j] += float(sums[j]) * (unit * units[j]);
  add_remainder_columns(sums + cols, unit);
}

}  // namespace fp4::cpu
