// DGE, the activations and the Hadamard transform. exp2 and log2 are written out because libm's
// do not vectorise; both are good to about 1e-7.
#pragma once

#include "types.h"

namespace fp4 {

FP4_INLINE float exp2_of(float x) {
  x = clamp(x, -126.f, 126.f);
  const float shifted = x + 0x1.8p23f;
  const float t = (x - (shifted - 0x1.8p23f)) * 0.69314718f;
  const float tail = 1.f / 24 + t * (1.f / 120 + t * (1.f / 720 + t * (1.f / 5040)));
  const float series = 1.f + t * (1.f + t * (0.5f + t * (1.f / 6 + t * tail)));
  return series * from_bits((to_bits(shifted) + 127u) << 23);
}

// For x >= 0; zero counts as 2^-127.
FP4_INLINE float log2_of(float x) {
  const int32_t exponent = (int32_t(to_bits(x)) - int32_t(to_bits(0.70710678f))) >> 23;
  const float mantissa = from_bits(to_bits(x) - (uint32_t(exponent) << 23));
  const float t = (mantissa - 1.f) / (mantissa + 1.f), u = t * t;
  return float(exponent) +
         2.88539008f * t * (1.f + u * (1.f / 3 + u * (0.2f + u * (1.f / 7 + u * (1.f / 9)))));
}

// The steps of weight_dge, which the CPU takes one at a time.
FP4_INLINE float dge_scaled(float weight, float scale) { return weight / (scale == 0.f ? 1.f : scale); }
FP4_INLINE float dge_distance(float scaled) {
  const float size = magnitude(scaled);
  const float inside = size < 6.f ? size : 6.f;
  const float steps = inside * (inside < 2.f ? 2.f : inside < 4.f ? 1.f : 0.5f);
  return magnitude(2.f * (steps - float(int32_t(steps))) - 1.f);
}
FP4_INLINE float dge_exponent(float distance, float k) { return log2_of(distance) * (1.f / k - 1.f); }
FP4_INLINE float dge_slope(float scaled, float power, float k, float limit) {
  // Rounding can put a channel's largest weight a hair above 6.
  constexpr float kLargest = 6.f * (1.f + 0x1p-20f);
  const float size = magnitude(scaled), slope = power * (1.f / k);
  return size <= kLargest ? (slope < limit ? slope : limit) : size > kLargest ? 0.f : scaled;
}

// The slope that stands in for e2m1's rounding of a weight (arXiv 2501.17116).
FP4_INLINE float weight_dge(float weight, float scale, float k, float limit) {
  const float scaled = dge_scaled(weight, scale);
  return dge_slope(scaled, exp2_of(dge_exponent(dge_distance(scaled), k)), k, limit);
}

// 1 / x for x in [1, 2^126]. The GPU takes the steps of its own division, without the branch for other x.
FP4_INLINE float reciprocal_from_one(float x) {
#ifdef __CUDA_ARCH__
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(x));
  return fmaf(guess, fmaf(-x, guess, 1.f), guess);
#else
  return 1.f / x;
#endif
}

FP4_INLINE float sigmoid(float x) { return reciprocal_from_one(1.f + exp2_of(-1.44269504f * x)); }

FP4_INLINE float gelu_gate(float x) { return sigmoid(1.59576912f * x * (1.f + 0.044715f * x * x)); }
FP4_INLINE float gelu(float x) { return x * gelu_gate(x); }
FP4_INLINE float gelu_slope(float x) {
  const float gate = gelu_gate(x);
  return gate + x * gate * (1.f - gate) * 1.59576912f * (1.f + 0.134145f * x * x);
}

FP4_INLINE float silu(float x) { return x * sigmoid(x); }
FP4_INLINE float silu_slope(float x) {
  const float gate = sigmoid(x);
  return gate * (1.f + x * (1.f - gate));
}

template <int kSpan>
FP4_INLINE void butterflies(float* values) {
  for (int start = 0; start < 16; start += 2 * kSpan) {
    for (int i = start; i < start + kSpan; ++i) {
      const float first = values[i], second = values[i + kSpan];
      values[i] = first + second;
      values[i + kSpan] = first - second;
    }
  }
}

// In place and orthonormal. Bit i of `signs` negates value i first.
FP4_INLINE void hadamard16(float* values, uint32_t signs) {
  for (int i = 0; i < 16; ++i) values[i] *= (signs >> i) & 1 ? -0.25f : 0.25f;
  butterflies<1>(values);
  butterflies<2>(values);
  butterflies<4>(values);
  butterflies<8>(values);
}

}  // namespace fp4
