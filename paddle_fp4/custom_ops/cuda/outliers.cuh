// The side buffer of outliers, and 4-bit codes as an e4m3 GEMM operand with the outliers folded in.
#pragma once

#include "encoder.cuh"

namespace fp4::gpu {

// `bits` are those of the value, as a T.
template <typename T>
FP4_DEVICE void store_outlier(const Outliers& outliers, int64_t slot, int64_t index, uint32_t bits) {
  static_cast<Bits<sizeof(T)>*>(outliers.value.data)[slot] = Bits<sizeof(T)>(bits);
  if (outliers.index.dtype == DType::i16) {
    static_cast<int16_t*>(outliers.index.data)[slot] = int16_t(index);
  } else if (outliers.index.dtype == DType::i32) {
    static_cast<int32_t*>(outliers.index.data)[slot] = int32_t(index);
  } else {
    static_cast<int64_t*>(outliers.index.data)[slot] = index;
  }
}

FP4_DEVICE float load_residual(const Outliers& outliers, int64_t group, int64_t slot) {
  const float value = load_values({outliers.value.data, outliers.value.dtype}, slot, 1)[0];
  return residual_of(value, outliers.bounds[2 * group], outliers.bounds[2 * group + 1]);
}

FP4_DEVICE float decode_at(const Packed& packed, int64_t row, int64_t col) {
  const uint8_t* line = packed.codes + row * code_bytes(packed.format, packed.cols);
  const uint32_t code = is_four_bit(packed.format) ? line[col >> 1] >> (col & 1) * 4 & 15 : line[col];
  return decode(minifloat(packed.format), code);
}

// The operand's byte for the outlier in `slot`, which lies at (row, col).
FP4_DEVICE uint8_t folded_byte(const Packed& packed, int64_t row, int64_t col, int64_t slot) {
  return uint8_t(fold_outlier(decode_at(packed, row, col), load_residual(packed.outliers, row, slot),
                              static_cast<const float*>(packed.scales)[row],
                              packed.outliers.folded_scales[row]));
}

// The e4m3 bytes of a 4-bit format's 8 magnitudes, times a factor. They fit two registers, in which
// one instruction looks up four codes.
class OperandTable {
 public:
  FP4_INLINE OperandTable(Format format, float factor) {
    uint64_t bytes = 0;
    for (int code = 0; code < 8; ++code) {
      bytes |= uint64_t(encode(minifloat(Format::e4m3), decode(minifloat(format), code) * factor))
               << 8 * code;
    }
    low_ = uint32_t(bytes);
    high_ = uint32_t(bytes >> 32);
  }

  // The table of every row whose scale was not widened.
  static OperandTable usual(const Packed& packed) {
    return {packed.format, packed.outliers.folded_scales ? fold_multiplier(1.f, 1.f) : 1.f};
  }

  FP4_DEVICE OperandTable for_row(Format format, float scale, float folded) const {
    return folded > scale ? OperandTable(format, fold_multiplier(scale, folded)) : *this;
  }

  FP4_DEVICE Codes operator()(uint32_t nibbles) const {
    constexpr uint32_t kSigns = 0x80808080u;
    const uint32_t sizes = nibbles & 0x77777777u, even = nibbles << 4;
    return {{__byte_perm(low_, high_, sizes) | (__byte_perm(even, nibbles, 0x5140) & kSigns),
             __byte_perm(low_, high_, sizes >> 16) | (__byte_perm(even, nibbles, 0x7362) & kSigns)}};
  }

 private:
  uint32_t low_, high_;
};

}  // namespace fp4::gpu
