// The 8-bit format in which partial sums and gradients travel between ranks.
//
// Each 16 values of a row go through a Hadamard transform, which spreads a massive channel over its
// neighbours. Each block of 32 then becomes int8 codes with one bf16 scale. The transform is linear, so parts
// are added as they are, and it is undone once, after the sum.
//
// An encoded row holds its blocks' codes, then their scales, then zeros up to a multiple of 16 bytes. The
// last block is filled with zeros before the transform.
#pragma once

#include "functions.h"
#include "kernels.h"

namespace fp4 {

constexpr int kWireBlock = 32;

FP4_INLINE constexpr int64_t wire_blocks(int64_t cols) { return ceil_div(cols, kWireBlock); }
FP4_INLINE constexpr int64_t wire_code_bytes(int64_t cols) { return wire_blocks(cols) * kWireBlock; }
FP4_INLINE constexpr int64_t wire_row_bytes(int64_t cols) {
  return wire_code_bytes(cols) + round_up(2 * wire_blocks(cols), 16);
}

struct WireEncodeArgs {
  int64_t rows, cols;
  Input values;
  uint8_t* encoded;  // aligned to 4 bytes, as all encoded rows are
};

// out = inverse transform(parts[0] + parts[1] + ...) + bias[j] + addend[i, j], in fp32 and in that order.
struct WireSumArgs {
  int64_t rows, cols;
  const void* parts[SumArgs::kMaxParts];
  int32_t count;
  // If not 0, the parts lie this many bytes apart from parts[0] on, and there may be any number.
  int64_t part_stride;
  Input bias, addend;
  Output out;
  // Keeps finite results within the output's dtype. For a copy of values that were, not for a sum.
  bool saturate;
  // In place of `out`: the sum of the parts, encoded again for the second half of an all-reduce.
  uint8_t* encoded;

  FP4_INLINE const uint8_t* part(int index) const {
    if (part_stride) return static_cast<const uint8_t*>(parts[0]) + index * part_stride;
    return static_cast<const uint8_t*>(parts[index]);
  }
};

// The forward transform takes all of the normalisation. Then neither direction can overflow.
constexpr float kWireTransformFactor = 1.f / 16;

struct WireScale {
  uint16_t bits;     // bf16. NaN marks a block that is not finite, whose codes are all 0
  float multiplier;  // code = round(value * multiplier)
  bool finite;
};

// The smallest normal bf16 value that brings the block's amax within 127.
FP4_INLINE WireScale wire_scale(uint32_t amax_bits) {
  constexpr uint32_t kSmallestNormal = 0x80;
  const uint32_t rounded_up = (to_bits(from_bits(amax_bits) * (1.f / 127)) + 0xFFFFu) >> 16;
  const bool finite = amax_bits < kInfinityBits;
  const uint32_t bits = !finite                        ? kNanBits >> 16
                        : rounded_up < kSmallestNormal ? kSmallestNormal
                                                       : rounded_up;
  // That reciprocal is exact below 1 too, as long as the value is normal.
  return {uint16_t(bits), reciprocal_from_one(from_bits(bits << 16)), finite};
}

// The code is the result's low byte: adding 1.5 * 2^23 rounds to the nearest whole number, ties to even.
FP4_INLINE uint32_t wire_code(float value, float multiplier) {
  return to_bits(value * multiplier + 0x1.8p23f);
}

}  // namespace fp4
