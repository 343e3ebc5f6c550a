// Values to codes and back. Free of branches, so that host compilers vectorise it.
#pragma once

#include "types.h"

namespace fp4 {

struct Minifloat {
  int32_t mantissa_bits;
  int32_t min_exponent;  // below 2^min_exponent the grid is even
  int32_t sign_shift;
  float max;
};

// The block formats hold e2m1 codes.
FP4_INLINE constexpr Minifloat minifloat(Format format) {
  if (format == Format::e1m2) return {2, 2, 3, 7.f};
  if (format == Format::e4m3) return {3, -6, 7, 448.f};
  if (format == Format::e5m2) return {2, -14, 7, 57344.f};
  return {1, 0, 3, 6.f};
}

// Saturates, and keeps the sign of a value that rounds to zero. `noise` is 16 random bits.
template <Rounding kRounding = Rounding::nearest_even>
FP4_INLINE uint32_t encode(Minifloat format, float value, uint32_t noise = 0) {
  const uint32_t sign = to_bits(value) >> 31;
  const int32_t bits = int32_t(magnitude_bits(value)), max_bits = int32_t(to_bits(format.max));
  const float size = from_bits(uint32_t(bits < max_bits ? bits : max_bits));
  const int32_t exponent = exponent_of(size) > format.min_exponent ? exponent_of(size) : format.min_exponent;
  const float steps = size * power_of_two(format.mantissa_bits - exponent);
  int32_t whole;
  if constexpr (kRounding == Rounding::nearest_even) {
    whole = int32_t(to_bits(steps + 0x1p23f) & 0xFFu);
  } else {
    const float threshold = kRounding == Rounding::stochastic ? (float(int32_t(noise)) + 0.5f) * 0x1p-16f
                                                              : from_bits(to_bits(0.5f) - 1 + sign);
    whole = int32_t(steps);
    whole += steps - float(whole) > threshold;
  }
  return uint32_t(((exponent - format.min_exponent) << format.mantissa_bits) + whole) |
         (sign << format.sign_shift);
}

// For codes that `encode` gives: it never gives FP8's Inf or NaN.
FP4_INLINE float decode(Minifloat format, uint32_t code) {
  const int32_t rest = int32_t(code & ((1u << format.sign_shift) - 1));
  const uint32_t normal =
      (uint32_t(rest) << (23 - format.mantissa_bits)) + (uint32_t(126 + format.min_exponent) << 23);
  const uint32_t even = to_bits(float(rest) * power_of_two(format.min_exponent - format.mantissa_bits));
  return from_bits((rest < (1 << format.mantissa_bits) ? even : normal) | (code >> format.sign_shift << 31));
}

// Stochastic rounding's generator: a hash of (seed, salt, row, column), the same on every device.
FP4_INLINE uint32_t scramble(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  x = (x ^ (x >> 15)) * 0x735A2D97u;
  return x ^ (x >> 15);
}
FP4_INLINE uint32_t row_key(int64_t seed, uint32_t salt, int64_t row) {
  const uint32_t key = scramble(scramble(scramble(salt + 1) ^ uint32_t(seed)) ^ uint32_t(seed >> 32));
  return scramble(scramble(key ^ uint32_t(row)) + uint32_t(row >> 32));
}
// Noise for columns 2 * pair (the low half) and 2 * pair + 1 (the high half).
FP4_INLINE uint32_t pair_noise(uint32_t key, uint32_t pair) { return scramble(key ^ (pair * 0x61C88647u)); }

}  // namespace fp4
