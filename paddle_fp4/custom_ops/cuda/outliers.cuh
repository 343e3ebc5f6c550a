// Outliers are the values past the clamp bounds, which are kept in a side buffer. This file reads and writes
// that buffer, and folds an outlier into an e4m3 GEMM operand.
#pragma once

#include "encoder.cuh"

namespace fp4::gpu {

// One scaling group's slots in the buffer. Each holds an index and a value.
class Slots {
 public:
  // For a caller that knows the dtypes at compile time.
  FP4_DEVICE Slots(const Packed& packed, int64_t group, DType index, DType value)
      : group_{packed.outliers.capacity, slots_of(packed, {packed.outliers.index.data, index}, group),
               slots_of(packed, {packed.outliers.value.data, value}, group)} {}
  FP4_DEVICE Slots(const Packed& packed, int64_t group)
      : Slots(packed, group, packed.outliers.index.dtype, packed.outliers.value.dtype) {}

  // `bits` are those of the value, as a T.
  template <typename T>
  FP4_DEVICE void store(int64_t slot, int64_t index, uint32_t bits) const {
    static_cast<Bits<sizeof(T)>*>(group_.value.data)[slot] = Bits<sizeof(T)>(bits);
    if (group_.index.dtype == DType::i16) {
      static_cast<int16_t*>(group_.index.data)[slot] = int16_t(index);
    } else if (group_.index.dtype == DType::i32) {
      static_cast<int32_t*>(group_.index.data)[slot] = int32_t(index);
    } else {
      static_cast<int64_t*>(group_.index.data)[slot] = index;
    }
  }

  // Called by the whole block. Marks the slots from `first` on as unused.
  template <typename T>
  FP4_DEVICE void clear_from(int64_t first) const {
#pragma unroll 1
    for (int64_t slot = first + threadIdx.x; slot < group_.capacity; slot += blockDim.x)
      store<T>(slot, -1, 0);
  }

  FP4_DEVICE int64_t index(int64_t slot) const { return load_index(group_, slot); }
  // The index, where the group is a row. An unused slot gives a value past every column.
  FP4_DEVICE uint32_t column(int64_t slot) const { return low_bits(group_.index, slot); }
  // Loading and converting are separate so that the loads of several can be in flight together.
  FP4_DEVICE uint32_t value_bits(int64_t slot) const { return low_bits(group_.value, slot); }
  FP4_DEVICE float value_from(uint32_t bits) const { return value_of(bits, group_.value.dtype); }

 private:
  static FP4_DEVICE uint32_t low_bits(Output array, int64_t slot) {
    const int size = int(size_of(array.dtype));
    const char* at = static_cast<const char*>(array.data) + slot * size;
    return size == 2 ? *reinterpret_cast<const uint16_t*>(at) : *reinterpret_cast<const uint32_t*>(at);
  }

  Outliers group_;
};

// The unscaled value of one code in a row.
FP4_DEVICE float decode_at(Format format, const uint8_t* row_codes, int64_t col) {
  const Minifloat grid = minifloat(format);
  return decode(grid, is_four_bit(format) ? (row_codes[col >> 1] >> ((col & 1) * 4)) & 15 : row_codes[col]);
}

// A row's bounds and scales.
struct RowFold {
  float low, high, scale, folded;

  static FP4_DEVICE RowFold of(const Packed& packed, int64_t row) {
    const float* bounds = bounds_of(packed, row);
    return {bounds[0], bounds[1], scale_of(packed, row), folded_scale_of(packed, row)};
  }

  // The operand's byte for an outlier.
  FP4_DEVICE uint8_t operator()(float code_value, float outlier) const {
    return uint8_t(fold_outlier(code_value, residual_of(outlier, low, high), scale, folded));
  }
};

// The codes of `kChunks` chunks from (row, col), with zeros outside the matrix.
template <int kChunks, bool kFourBit>
FP4_DEVICE auto load_codes(const Packed& in, int64_t row, int64_t col) {
  constexpr int kWords = kFourBit ? kChunks : 2 * kChunks;
  if (row >= in.rows) return Words<kWords>{};
  const int64_t first = kFourBit ? col >> 1 : col;
  return load_words<kWords>(codes_of(in, row) + first,
                            count_before(code_bytes(in.format, in.cols), first, 4 * kWords));
}

}  // namespace fp4::gpu
