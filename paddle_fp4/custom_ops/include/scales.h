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
  const int32_t exponent = (int32_t(to_bits(max)) - int32_t(to_bits(amax))) >> 23;
  return {power_of_two(exponent), power_of_two(-exponent)};
}

// A power of two moves no FP8 value unless it over- or underflows, so it need not come from the true amax.
// Taking it from a sample of the rows, with room above, lets a cast measure and convert in one read.
constexpr int64_t kSampleEvery = 32;
constexpr float kSampleRoom = 64.f;

// One row of each 32, at a place that moves on so that no period is missed. The last may lie past the end.
FP4_INLINE int64_t sampled_row(int64_t sample) { return sample * kSampleEvery + sample % kSampleEvery; }

// The scale to try first. Its multiplier is 0 where the sample gives none.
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
FP4_INLINE float nvfp4_tensor_scale(float amax) {
  const float scale = amax / 2688.f;
  return scale < 0x1p-120f ? 0x1p-120f : scale;
}

FP4_INLINE BlockScale nvfp4_scale(float amax, float tensor_scale) {
  if (!is_finite(amax)) return {0.f, 0x7F, false};
  const uint32_t byte = encode(minifloat(Format::e4m3), clamp(amax / 6.f / tensor_scale, 0x1p-6f, 448.f));
  return {1.f / tensor_scale / decode(minifloat(Format::e4m3), byte), uint8_t(byte), true};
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

// Whether the history's scale stands. If it `corrects`, one that saturates or is far too large does not.
FP4_INLINE bool keeps_past(float past, float current, int32_t margin, bool corrects) {
  const bool misfits =
      current > past * power_of_two(margin) || (current > 0.f && past > current * kStaleRatio);
  return past > 0.f && is_finite(current) && !(corrects && misfits);
}

// The amax that the scale comes from.
FP4_INLINE float delayed_amax(float past, float current, int32_t margin, bool corrects) {
  if (!is_finite(current)) return quiet_nan();
  const float chosen = keeps_past(past, current, margin, corrects) ? past : current;
  return clamp(chosen * power_of_two(margin), 0.f, kFloatMax);
}

FP4_INLINE void advance_history(const int32_t* history, int64_t length, float current, int32_t* next) {
  const int64_t shift = is_finite(current);
  for (int64_t i = 0; i < length; ++i) next[i] = i < shift ? int32_t(to_bits(current)) : history[i - shift];
}

// An outlier's residual is folded into the e4m3 GEMM operand, which holds codes times 2^-8 to make room.
constexpr float kFoldFactor = 256.f;

// The row's scale, widened where its largest value `peak` would saturate the operand.
FP4_INLINE float folded_scale(float scale, float peak) {
  float needed = peak / (448.f * kFoldFactor);
  needed = peak > 0.f && needed < 0x1p-126f ? 0x1p-126f : needed;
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
