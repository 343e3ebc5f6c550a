// The kernels of the optimizer, and the arithmetic that they share.
//
// Gradients and first moments are kept as "blocks": e4m3 codes with a power-of-two scale for each 128
// values, and zeros after the last value. A block that is not finite has zero codes and a NaN scale.
#pragma once

#include "kernels.h"
#include "rounding.h"

namespace fp4 {

constexpr int kBlockSize = 128;

// Floats, or with `scales` the codes of blocks.
template <typename Pointer, typename Scale>
struct MaybeBlocks {
  Typed<Pointer> values;
  Scale* scales;
};
using Gradient = MaybeBlocks<const void*, const float>;

struct AdamwRule {
  float beta1, beta2;
  float step_size, epsilon;  // both with the bias corrections in them
  float decay;               // the share of the weight that the step takes away
};

// With blocks for the first moment the second is bf16, and otherwise both are f32. The weight is f32, or
// bf16 beside blocks.
struct AdamwArgs {
  int64_t count;
  Output weight;
  Output rounded;  // the parameter, where `weight` is its master copy
  Gradient gradient;
  const float* factor;  // on the gradient; null for 1
  MaybeBlocks<void*, float> moment1;
  Output moment2;
  AdamwRule rule;
  uint32_t key;
};

// (values + the parts, in order) * alpha, summed in float32 and rounded stochastically.
struct PackBlocksArgs {
  int64_t count, blocks;  // of `values`, which may be absent, and of each part and the result
  Input values;
  int32_t parts;
  const uint8_t* part_codes;
  const float* part_scales;
  float alpha;
  bool flush;
  uint32_t key;
  uint8_t* codes;
  float* scales;
};

class OptimizerKernels {
 public:
  virtual void adamw(const Context&, const AdamwArgs&) const = 0;
  virtual void pack_blocks(const Context&, const PackBlocksArgs&) const = 0;
  // The sum of squares of each block's worth of values, in an order that is the device's own but fixed.
  virtual void block_squares(const Context&, Gradient, int64_t count, float* out) const = 0;

 protected:
  ~OptimizerKernels() = default;
};

// An element's 32 random bits serve its three roundings, each of which is decided by another byte first.
FP4_INLINE uint32_t weight_noise(uint32_t noise) { return noise >> 16; }
FP4_INLINE uint32_t moment2_noise(uint32_t noise) { return noise & 0xFFFFu; }
FP4_INLINE uint32_t code_noise(uint32_t noise) { return noise >> 4 & 0xFFFFFu; }

// The bf16 value is in the high half of the result.
FP4_INLINE uint32_t stochastic_bf16(float value, uint32_t noise) {
  return value != value ? kNanBits : to_bits(value) + noise;
}

// The smallest power of two that brings a block's amax within 448.
struct BlockRange {
  bool finite;
  float scale, inverse;

  FP4_INLINE explicit BlockRange(uint32_t amax_bits) {
    // Between these limits every decoded value is a normal float.
    const int32_t wanted = int32_t((amax_bits + 0x1FFFFFu) >> 23) - 127 - 8;
    const int32_t exponent = wanted < -117 ? -117 : wanted;
    finite = exponent <= 119;
    scale = finite ? power_of_two(exponent) : quiet_nan();
    inverse = power_of_two(-exponent);
  }
};

// e4m3's subnormals are moved to [2^-7, 2^-6), where a float's top mantissa bits count them as well.
constexpr uint32_t kCodeZeroBits = 120u << 23;

// `flush` sends what is below the smallest code to zero. Now and then rounded up, so small a first moment
// would be thousands of times the root of its second.
FP4_INLINE uint32_t stochastic_code(float scaled, uint32_t noise, bool flush) {
  const float size = magnitude(scaled), moved = size * 0.5f + 0x1p-7f;
  const uint32_t bits = to_bits(size > moved ? size : moved) + (flush && size < 0x1p-9f ? 0 : noise);
  return (bits - kCodeZeroBits) >> 20 | to_bits(scaled) >> 31 << 7;
}

FP4_INLINE float code_value(uint32_t code) {
  const float moved = from_bits(((code & 0x7Fu) << 20) + kCodeZeroBits), small = moved + moved - 0x1p-6f;
  return from_bits(to_bits(small < moved ? small : moved) | code >> 7 << 31);
}

// Both are right to 1e-5, by Newton's method from a guess made of the exponent. A GPU's exact root and
// quotient would take more time than the step's memory traffic leaves, and its quick ones give bits that no
// other device does.
FP4_INLINE float square_root(float x) {
  float inverse = from_bits(0x5F375A86u - (to_bits(x) >> 1));
  for (int i = 0; i < 2; ++i) inverse *= 1.5f - 0.5f * x * inverse * inverse;
  return x * inverse;
}
FP4_INLINE float reciprocal(float x) {
  float inverse = from_bits(0x7EF311C7u - to_bits(x));
  for (int i = 0; i < 2; ++i) inverse *= 2.f - x * inverse;
  return inverse;
}

// A stage at a time: in one loop, a CPU would wait on each element's long chain of operations.
template <int kCount>
FP4_INLINE void advance(AdamwRule rule, float factor, const float* __restrict gradients,
                        float* __restrict weights, float* __restrict first, float* __restrict second) {
  float divisors[kCount];
  for (int i = 0; i < kCount; ++i) {
    const float gradient = gradients[i] * factor;
    first[i] = rule.beta1 * first[i] + (1.f - rule.beta1) * gradient;
    second[i] = rule.beta2 * second[i] + (1.f - rule.beta2) * gradient * gradient;
  }
  for (int i = 0; i < kCount; ++i) divisors[i] = square_root(second[i]) + rule.epsilon;
  for (int i = 0; i < kCount; ++i) {
    // Newton's method makes NaN of a second moment that has overflowed. The quotient is 0, as in stock AdamW.
    const uint32_t keep = to_bits(second[i]) == kInfinityBits ? 0 : ~0u;
    const float inverse = from_bits(to_bits(reciprocal(divisors[i])) & keep);
    weights[i] -= rule.decay * weights[i] + rule.step_size * (first[i] * inverse);
  }
}

}  // namespace fp4
