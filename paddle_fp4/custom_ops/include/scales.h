// From a group's largest magnitude to its scale. Every `amax` here is non-negative, Inf or NaN.
#pragma once

#include "rounding.h"

namespace fp4 {

struct Scale {
  float multiplier;  // code = encode(x * multiplier)
  float stored;      // x_hat = decode(code) * stored. NaN marks a non-finite group, whose codes are all 0.
};

FP4_INLINE Scale group_scale(float amax, float max, Scaling scaling) {
  if (!is_finite(amax)) return {0.f, quiet_nan()};
  if (amax == 0.f) return {0.f, 0.f};
  // The floor keeps both numbers finite and normal.
  amax = amax < max * 0x1p-126f ? max * 0x1p-126f : amax;
  if (scaling == Scaling::exact) return {max / amax, amax / max};
  if (scaling == Scaling::rounded_up) {
    // An e4m3 value times a power of two, which nvfp4's two scales hold exactly.
    constexpr uint32_t kDroppedBits = (1u << 20) - 1;
    const float scale = from_bits((to_bits(amax / max) + kDroppedBits) & ~kDroppedBits);
    return {1.f / scale, scale};
  }
  const int32_t exponent = (int32_t(to_bits(max)) - int32_t(to_bits(amax))) >> 23;
  return {power_of_two(exponent), power_of_two(-exponent)};
}

// A power of two moves no FP8 value unless it over- or underflows, so it need not come from the true amax.
// Taking it from a sample of the rows, with room above, lets a cast measure and convert in one read.
constexpr int64_t kSampleEvery = 32;
constexpr float kSampleRoom = 64.f;

// One row of each 32, at a place that moves on so that no period is missed. The last may lie past the end.
FP4_INLINE int64_t sampled_row(int64_t sample) { return sample * kSampleEvery + sample % kSampleEvery; }

// The scale to try first. Its multiplier is 0 if the sampled rows are all zero or not finite.
FP4_INLINE Scale sampled_guess(float sampled_amax, float max) {
  return group_scale(sampled_amax * kSampleRoom, max, Scaling::pow2);
}
FP4_INLINE bool guess_fits(Scale guess, float amax, float max) {
  return guess.multiplier > 0.f && amax * guess.multiplier <= max;
}
FP4_INLINE Scale sampled_scale(float sampled_amax, float amax, float max) {
  const Scale guess = sampled_guess(sampled_amax, max);
  return guess_fits(guess, amax, max) ? guess : group_scale(amax, max, Scaling::pow2);
}

struct BlockScale {
  float multiplier;
  uint8_t byte;
  bool finite;  // if not, the block's codes are all 0
};

FP4_INLINE BlockScale mxfp4_scale(float amax, Scaling scaling) {
  if (!is_finite(amax)) return {0.f, 255, false};
  int32_t exponent = exponent_of(amax) - 2;
  exponent += scaling == Scaling::rceil && (to_bits(amax) & 0x7FFFFFu) > 0x400000u;
  exponent = exponent < -127 ? -127 : exponent;
  return {power_of_two(-exponent), uint8_t(exponent + 127), true};
}

// `amax` covers the finite values only, so that a NaN spoils its own block and no other.
//
// Under pow2 and mse the tensor scale is a power of two. Any other such scale then gives the same values,
// unless a block's scale leaves e4m3's normal range. So layers, ranks and a server need not agree on one.
// The blocks' scales reach 256, which leaves room for mse's larger candidates.
FP4_INLINE float nvfp4_tensor_scale(float amax, Scaling scaling) {
  const bool is_exact = scaling == Scaling::exact;
  const float scale = is_exact ? amax / 2688.f : group_scale(amax, 6.f * 256.f, Scaling::pow2).stored;
  const float least = is_exact ? 0x1p-120f : 0x1p-110f;
  return scale < least ? least : scale;
}

FP4_INLINE BlockScale nvfp4_scale_of(uint32_t byte, float tensor_scale) {
  return {byte ? 1.f / tensor_scale / decode(minifloat(Format::e4m3), byte) : 0.f, uint8_t(byte), true};
}

// Except under `exact`, a scale may be subnormal or 0, as in a server's kernels.
FP4_INLINE BlockScale nvfp4_scale(float amax, float tensor_scale, Scaling scaling) {
  if (!is_finite(amax)) return {0.f, 0x7F, false};
  const float wanted = clamp(amax / 6.f / tensor_scale, scaling == Scaling::exact ? 0x1p-6f : 0.f, 448.f);
  return nvfp4_scale_of(encode(minifloat(Format::e4m3), wanted), tensor_scale);
}

// A value's squared rounding error in e2m1. It is an integer, so that the order of a sum does not matter.
FP4_INLINE int32_t e2m1_squared_error(float size) {
  const float inside = from_bits(to_bits(size) < to_bits(6.f) ? to_bits(size) : to_bits(6.f));
  // Floats near this number are as far apart as e2m1's values near `inside`.
  const uint32_t binade = to_bits(inside) & kInfinityBits, one = to_bits(1.f);
  const float near = from_bits((binade > one ? binade : one) + (22u << 23));
  const float error = magnitude(size - ((inside + near) - near));
  const int32_t steps =
      int32_t(from_bits(to_bits(error) < to_bits(8.f) ? to_bits(error) : to_bits(8.f)) * 1024.f);
  return steps * steps;
}

// Tries e4m3's values from one below the usual scale to six above, which puts the block's amax near 4.
FP4_INLINE BlockScale nvfp4_best_scale(const float* values, BlockScale usual, float tensor_scale) {
  if (!usual.finite) return usual;
  // A CPU tries them all at once, one to a lane. A GPU's thread has the registers for one.
#ifdef __CUDA_ARCH__
  constexpr int kAtOnce = 1;
#else
  constexpr int kAtOnce = 8;
#endif
  uint32_t best = usual.byte;
  float least = from_bits(kInfinityBits);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int32_t first = usual.byte - 1; first <= usual.byte + 6; first += kAtOnce) {
    int32_t bytes[kAtOnce], sums[kAtOnce] = {};
    float units[kAtOnce], multipliers[kAtOnce];
    for (int k = 0; k < kAtOnce; ++k) {
      bytes[k] = first + k < 1 ? 1 : first + k > 126 ? 126 : first + k;
      units[k] = decode(minifloat(Format::e4m3), bytes[k]);
      multipliers[k] = 1.f / tensor_scale / units[k];
    }
    for (int i = 0; i < 16; ++i) {
#ifndef __CUDACC__
#pragma GCC unroll 1  // or it is unrolled before it can be vectorised
#endif
      for (int k = 0; k < kAtOnce; ++k) sums[k] += e2m1_squared_error(magnitude(values[i]) * multipliers[k]);
    }
    for (int k = 0; k < kAtOnce; ++k) {
      const float error = float(sums[k]) * (units[k] * units[k]);
      best = error < least ? bytes[k] : best;
      least = error < least ? error : least;
    }
  }
  return nvfp4_scale_of(best, tensor_scale);
}

// An input's largest amax so far, which fades so that one spike does not set a server's scale for good.
FP4_INLINE int32_t running_amax(int32_t past_bits, float current) {
  const float faded = from_bits(uint32_t(past_bits)) * (1.f - 0x1p-10f);
  return current == 0.f ? past_bits : int32_t(to_bits(current > faded ? current : faded));
}

FP4_INLINE float block_scale_value(Format format, uint32_t byte) {
  if (format == Format::nvfp4) return byte == 0x7F ? quiet_nan() : decode(minifloat(Format::e4m3), byte);
  return byte == 255 ? quiet_nan() : from_bits(byte == 0 ? 0x400000u : byte << 23);
}

// mxfp4 multiplies as e5m2. Each row of the operand has a scale that puts its largest block at the top of
// e5m2's range, so blocks up to 28 binades below that one are exact. A non-finite block makes the scale NaN.
FP4_INLINE int32_t mxfp4_operand_exponent(uint32_t largest_byte) {
  return largest_byte < 14 ? -126 : int32_t(largest_byte) - 140;
}
FP4_INLINE float mxfp4_operand_scale(uint32_t largest_byte) {
  return largest_byte == 255 ? quiet_nan() : power_of_two(mxfp4_operand_exponent(largest_byte));
}
// What a block's decoded codes are multiplied by, before they are encoded as e5m2.
FP4_INLINE float mxfp4_operand_multiplier(uint32_t byte, uint32_t largest_byte) {
  const int32_t exponent = int32_t(byte) - 127 - mxfp4_operand_exponent(largest_byte);
  return largest_byte == 255 || exponent < -20 ? 0.f : power_of_two(exponent);
}

// Delayed scaling. A history holds the bits of past amaxes, newest first; -1 is an empty slot.
// Returns 0 where the history can't give a scale: it is not full yet, or all zeros.
FP4_INLINE float history_amax(const int32_t* history, int64_t length) {
  int32_t largest = 0;
  for (int64_t i = 0; i < length; ++i) largest = history[i] > largest ? history[i] : largest;
  return length == 0 || history[length - 1] < 0 ? 0.f : from_bits(uint32_t(largest));
}

// A past amax this many times the current one pushes too many values into underflow.
constexpr float kStaleRatio = 16.f;

// Whether to use the history's scale. With `corrects`, not if it would saturate or is far too large.
FP4_INLINE bool keeps_history_scale(float past, float current, int32_t margin, bool corrects) {
  const bool is_unfit =
      current > past * power_of_two(margin) || (current > 0.f && past > current * kStaleRatio);
  return past > 0.f && is_finite(current) && !(corrects && is_unfit);
}

// The amax that the scale comes from.
FP4_INLINE float delayed_amax(float past, float current, int32_t margin, bool corrects) {
  if (!is_finite(current)) return quiet_nan();
  const float chosen = keeps_history_scale(past, current, margin, corrects) ? past : current;
  return clamp(chosen * power_of_two(margin), 0.f, kFloatMax);
}

FP4_INLINE void advance_history(const int32_t* history, int64_t length, float current, int32_t* next) {
  const int64_t shift = is_finite(current);
  for (int64_t i = 0; i < length; ++i) next[i] = i < shift ? int32_t(to_bits(current)) : history[i - shift];
}

struct TokenFactors {
  float input, gradient;
};

// Powers of two that make a token as large in a weight gradient's one operand as in the other, and leave
// their product as it is. The input's is 2^round(log2(gradient_amax / input_amax) / 2).
FP4_INLINE TokenFactors token_factors(float input_amax, float gradient_amax) {
  if (!is_finite(input_amax) || !is_finite(gradient_amax)) return {1.f, 1.f};
  if (input_amax == 0.f || gradient_amax == 0.f) return {0.f, 0.f};
  const int32_t binades = (int32_t(to_bits(gradient_amax)) - int32_t(to_bits(input_amax))) >> 23;
  const int32_t half = (binades + 1) >> 1;
  const int32_t exponent = half < -126 ? -126 : half > 126 ? 126 : half;
  return {power_of_two(exponent), power_of_two(-exponent)};
}

// An outlier's residual is folded into the e4m3 GEMM operand, which holds codes times 2^-8 to make room.
constexpr float kFoldFactor = 256.f;

// The row's scale, widened where its largest value would saturate the operand.
FP4_INLINE float folded_scale(float scale, float unclamped_amax) {
  float needed = unclamped_amax / (448.f * kFoldFactor);
  needed = unclamped_amax > 0.f && needed < 0x1p-126f ? 0x1p-126f : needed;
  return needed > scale ? needed : scale;
}
// What each decoded code of the row is multiplied by, before it is encoded as e4m3.
FP4_INLINE float fold_multiplier(float scale, float folded) {
  return (folded > scale ? scale / folded : 1.f) / kFoldFactor;
}
FP4_INLINE float residual_of(float outlier, float low, float high) {
  return outlier - clamp(outlier, low, high);
}
FP4_INLINE uint32_t fold_outlier(float code_value, float residual, float scale, float folded) {
  return encode(minifloat(Format::e4m3),
                code_value * fold_multiplier(scale, folded) + residual / folded / kFoldFactor);
}

}  // namespace fp4
