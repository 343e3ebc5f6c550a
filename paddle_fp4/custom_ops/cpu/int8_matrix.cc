#include "int8_matrix.h"

#include <cmath>
#include <numeric>

#include "bytes.h"
#include "rows.h"

namespace fp4::cpu {
namespace {

// The share of its norm by which rounding may move a row. Its e5m2 rounding has already moved it by 5%.
constexpr float kRoundingShare = 0x1p-6f;
// A sparse value costs about as much as this many int8 values.
constexpr int64_t kSparseCost = 16;

// The largest power of two that divides every value of a row of FP8 codes; any one for a row of zeros.
template <Format kFormat>
float common_step(const uint8_t* codes, int64_t count) {
  constexpr Minifloat format = minifloat(kFormat);
  constexpr uint8_t kImplicitOne = 1 << format.mantissa_bits, kNone = 64;
  uint8_t lowest = kNone;  // counted from the lowest bit of a subnormal
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t size = codes[i] & 0x7F, bits = size | kImplicitOne;
    const uint8_t exponent = std::max<uint8_t>(size >> format.mantissa_bits, 1) - 1;
    const uint8_t place = exponent + !(bits & 1) + !(bits & 3) + !(bits & 7);
    lowest = std::min<uint8_t>(lowest, place | (size ? 0 : kNone));
  }
  return lowest == kNone ? 1.f : power_of_two(lowest + format.min_exponent - format.mantissa_bits);
}

int64_t count_above(const float* values, int64_t count, float limit) {
  int32_t above = 0;
  for (int64_t i = 0; i < count; ++i) above += magnitude(values[i]) > limit;
  return above;
}

void collect_above(const float* values, int64_t count, float limit, SparseRow& sparse) {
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
                    int8_t* __restrict integers, SparseRow& sparse) {
  const float limit = largest * step;
  const int32_t limit_bits = int32_t(to_bits(limit));
  int32_t any_above = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t is_above = (limit_bits - int32_t(magnitude_bits(values[i]))) >> 31;
    integers[i] = int8_t(to_bits(from_bits(to_bits(values[i]) & ~is_above) + 0x1.8p23f * step));
    any_above |= is_above;
  }
  if (any_above) collect_above(values, count, limit, sparse);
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

// Evenly spread over half a step each way, in any run of columns: it advances by the golden ratio. Its 16
// bits add exactly to a small integer, so a value that is an integer already stays as it is.
FP4_INLINE float dither(uint32_t seed, int32_t column, float step) {
  return float(int32_t(seed + uint32_t(column) * 0x9E3779B9u) >> 15 | 1) * (0x1p-17f * step);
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
      out[i] = rounded(values[i] + dither(seed, i, step), step);
      return (out[i] - values[i]) * (out[i] - values[i]);
    });
    if (!(std::sqrt(moved) > allowed)) return step;
  }
}

// Converts one thread's rows.
class RowConverter {
 public:
  RowConverter(Int8Matrix& matrix, const Operand& operand, int64_t depth, Int8Limits limits)
      : matrix_(matrix),
        operand_(operand),
        depth_(depth),
        limits_(limits),
        is_e4m3_(operand.values.dtype == DType::e4m3),
        format_(minifloat(is_e4m3_ ? Format::e4m3 : Format::e5m2)),
        padded_codes_(workspace_.take<uint8_t>(matrix.stride)),
        values_(workspace_.take<float>(matrix.stride)),
        dithered_(workspace_.take<float>(matrix.stride)) {
    std::fill(padded_codes_ + depth, padded_codes_ + matrix.stride, 0);
    std::fill(values_ + depth, values_ + matrix.stride, 0.f);
    std::fill(dithered_ + depth, dithered_ + matrix.stride, 0.f);
  }

  // Works on the codes, which it never decodes. Returns false, with nothing written, if too many don't fit.
  bool try_exact(int64_t row) {
    const uint8_t* codes = static_cast<const uint8_t*>(operand_.values.data) + row * operand_.stride;
    if (depth_ < matrix_.stride) codes = static_cast<uint8_t*>(memcpy(padded_codes_, codes, depth_));
    const float step = is_e4m3_ ? common_step<Format::e4m3>(codes, matrix_.stride)
                                : common_step<Format::e5m2>(codes, matrix_.stride);
    int32_t limit = limits_.preferred;
    while (!collect_few_above(codes, limit * step)) {
      if (limit == limits_.largest) return false;
      limit = std::min(2 * limit, limits_.largest);
    }
    prepare_table(step, limit);
    table_.look_up(codes, matrix_.stride, matrix_.integers + row * matrix_.stride);
    matrix_.steps[row] = step;
    matrix_.sparse[row] = sparse_;
    return true;
  }

  void with_remainder(int64_t row, int64_t remainder_row) {
    load_row(row);
    for (const int64_t to : {row, remainder_row}) {
      const float step = step_for_amax(values_, matrix_.width, limits_.largest);
      write(values_, to, step);
      for (int64_t i = 0; i < matrix_.width; ++i) values_[i] -= rounded(values_[i], step);
    }
    collect_above(values_, matrix_.width, 0.f, sparse_);
    matrix_.sparse[row] = sparse_;
  }

  void with_rounding(int64_t row, const std::vector<int32_t>& unrounded) {
    load_row(row);
    for (const int32_t column : unrounded) {
      if (values_[column] != 0.f) sparse_.push_back({column, values_[column]});
      values_[column] = 0.f;
    }
    write(dithered_, row, round_dithered(values_, matrix_.width, limits_.largest, dithered_));
    matrix_.sparse[row] = sparse_;
  }

 private:
  void load_row(int64_t row) {
    load(operand_.values, row * operand_.stride, depth_, values_);
    sparse_.clear();
  }

  void write(const float* values, int64_t to, float step) {
    matrix_.steps[to] = step;
    write_integers(values, matrix_.stride, step, limits_.largest, matrix_.integers + to * matrix_.stride,
                   sparse_);
  }

  // Returns false if a second int8 row would cost less than these sparse values.
  bool collect_few_above(const uint8_t* codes, float limit) {
    uint32_t limit_code = encode(format_, limit);
    limit_code -= decode(format_, limit_code) > limit;
    sparse_.clear();
    for (int32_t first = 0, count = matrix_.stride; first < count; first += kCodeGroup) {
      for (uint32_t mask = mask_above(codes + first, limit_code); mask; mask &= mask - 1) {
        if (int64_t(sparse_.size()) == matrix_.width / kSparseCost) return false;
        const int32_t column = first + __builtin_ctz(mask);
        sparse_.push_back({column, decode(format_, codes[column])});
      }
    }
    return true;
  }

  // Most rows of a matrix have the same table.
  void prepare_table(float step, int32_t limit) {
    if (step == table_step_ && limit == table_limit_) return;
    const Minifloat format = format_;
    const float inverse = 1.f / step, largest = std::min(limit * step, format.max);
    int8_t entries[CodeTable::kSize];
    for (int32_t code = 0; code < CodeTable::kSize; ++code) {
      const float value = decode(format, code);
      entries[code] = int8_t(int32_t((value > largest ? 0.f : value) * inverse));
    }
    table_.set(entries);
    table_step_ = step;
    table_limit_ = limit;
  }

  Int8Matrix& matrix_;
  const Operand& operand_;
  const int64_t depth_;
  const Int8Limits limits_;
  const bool is_e4m3_;
  const Minifloat format_;
  Workspace workspace_;
  uint8_t* padded_codes_;
  float *values_, *dithered_;
  SparseRow sparse_;
  CodeTable table_;
  float table_step_ = 0.f;
  int32_t table_limit_ = 0;
};

}  // namespace

Int8Matrix::Int8Matrix(Workspace& workspace, const Operand& operand, int64_t depth, Int8Limits limits,
                       const std::vector<int32_t>& unrounded)
    : rows(operand.rows),
      width(round_up(depth, kOperandAlignment)),
      stride(round_up(depth, kCodeGroup)),
      integers(workspace.take<int8_t>(((operand.allows_rounding ? 1 : 2) * rows + kRowGroup) * stride)),
      steps(rows),
      sparse(rows) {
  std::vector<uint8_t> needs_remainder(rows, false);
  parallel_ranges(rows, rows * depth, [&](int64_t begin, int64_t end) {
    RowConverter converter(*this, operand, depth, limits);
    for (int64_t row = begin; row < end; ++row) {
      if (operand.allows_rounding) {
        converter.with_rounding(row, unrounded);
      } else {
        needs_remainder[row] = !converter.try_exact(row);
      }
    }
  });
  for (int64_t row = 0; row < rows; ++row) {
    if (needs_remainder[row]) owners.push_back(row);
  }
  steps.resize(all_rows());
  parallel_ranges(remainders(), remainders() * depth, [&](int64_t begin, int64_t end) {
    RowConverter converter(*this, operand, depth, limits);
    for (int64_t i = begin; i < end; ++i) converter.with_remainder(owners[i], rows + i);
  });
  for (const SparseRow& values : sparse) sparse_count += values.size();
}

int64_t Int8Matrix::remainders_before(int64_t row) const {
  return std::lower_bound(owners.begin(), owners.end(), row) - owners.begin();
}

float Int8Matrix::relative_cost() const {
  return float(all_rows() * width + sparse_count * kSparseCost) / float(rows * width);
}

}  // namespace fp4::cpu
