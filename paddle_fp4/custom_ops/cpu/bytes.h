// Operations on runs of FP8 codes and int8 values that compilers do not find in plain loops. The AVX-512
// build uses the AVX2 forms.
#pragma once

#include <algorithm>

#include "rounding.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace fp4::cpu {

// The functions that take no count work on this many codes.
constexpr int64_t kCodeGroup = 32;

// Bit i is set where the magnitude of code i is above `limit`, a code with no sign.
FP4_INLINE uint32_t mask_above(const uint8_t* codes, uint8_t limit) {
#ifdef __AVX2__
  const __m256i group = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes));
  const __m256i sizes = _mm256_and_si256(group, _mm256_set1_epi8(0x7F));
  return _mm256_movemask_epi8(_mm256_cmpgt_epi8(sizes, _mm256_set1_epi8(limit)));
#else
  uint32_t mask = 0;
  for (int i = 0; i < kCodeGroup; ++i) mask |= uint32_t((codes[i] & 0x7F) > limit) << i;
  return mask;
#endif
}

// Maps FP8 codes to int8: the magnitude is looked up in a table, and the sign is kept.
class CodeTable {
 public:
  static constexpr int kSize = 128;

  void set(const int8_t (&entries)[kSize]) {
    memcpy(entries_, entries, kSize);
#ifdef __AVX2__
    for (int i = 16; i < kSize; ++i) entries_[i] ^= entries[i - 16];
#endif
  }

  // `count` is a multiple of kCodeGroup.
  void look_up(const uint8_t* codes, int64_t count, int8_t* out) const {
#ifdef __AVX2__
    // A shuffle looks up 16 entries, and gives 0 for a negative index. Each 16 are stored XORed with the 16
    // before, so the XOR of all the shuffles is the entry of the last one whose index was not negative.
    __m256i parts[kSize / 16];
    for (int part = 0; part < kSize / 16; ++part)
      parts[part] =
          _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(entries_) + part));
    for (int64_t i = 0; i < count; i += kCodeGroup) {
      const __m256i group = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes + i));
      __m256i index = _mm256_and_si256(group, _mm256_set1_epi8(0x7F)), found = _mm256_setzero_si256();
      for (const __m256i part : parts) {
        found = _mm256_xor_si256(found, _mm256_shuffle_epi8(part, index));
        index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
      }
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i), _mm256_sign_epi8(found, group));
    }
#else
    for (int64_t i = 0; i < count; ++i)
      out[i] = codes[i] & 0x80 ? -entries_[codes[i] & 0x7F] : entries_[codes[i]];
#endif
  }

 private:
  int8_t entries_[kSize];
};

// sums[i] += factor * values[i]. With a fixed count, the sums can stay in registers between calls.
template <int kCount>
FP4_INLINE void add_scaled_int8(const int8_t* values, float factor, float (&sums)[kCount]) {
#ifdef __AVX2__
#pragma GCC unroll 8
  for (int i = 0; i < kCount; i += 8) {
    const __m256i wide = _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(values + i)));
    _mm256_storeu_ps(sums + i, _mm256_loadu_ps(sums + i) + factor * _mm256_cvtepi32_ps(wide));
  }
#else
  for (int i = 0; i < kCount; ++i) sums[i] += factor * values[i];
#endif
}

// Decodes e4m3 or e5m2. Both are float16 with fewer bits, which the CPU converts in one instruction.
template <Format kFormat>
FP4_INLINE void decode_fp8(const uint8_t* __restrict codes, int64_t count, float* __restrict out) {
  int64_t i = 0;
#if defined(__AVX2__) && defined(__F16C__)
  for (; i + 8 <= count; i += 8) {
    const __m128i eight = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes + i));
    const __m128i halves = _mm_unpacklo_epi8(_mm_setzero_si128(), eight);
    if constexpr (kFormat == Format::e5m2) {
      _mm256_storeu_ps(out + i, _mm256_cvtph_ps(halves));
    } else {
      // The exponent has one bit fewer, so it moves down by one, and its bias is 8 less than float16's.
      const __m128i moved = _mm_and_si128(_mm_srai_epi16(halves, 1), _mm_set1_epi16(int16_t(0xBFFF)));
      _mm256_storeu_ps(out + i, _mm256_mul_ps(_mm256_cvtph_ps(moved), _mm256_set1_ps(256.f)));
    }
  }
#endif
  for (; i < count; ++i) out[i] = decode(minifloat(kFormat), codes[i]);
}

// What `encode` gives for nearest_even, in about half the operations: one float addition does the rounding.
FP4_INLINE uint32_t encode_nearest(Minifloat format, float value) {
  const int32_t dropped_bits = 23 - format.mantissa_bits;
  const int32_t lowest = int32_t(to_bits(power_of_two(format.min_exponent))),
                max = int32_t(to_bits(format.max));
  const int32_t bits = int32_t(magnitude_bits(value)), size = bits < max ? bits : max;
  const int32_t binade = std::max(size & int32_t(kInfinityBits), lowest);
  // Floats near this number are as far apart as the format's values are near `size`, so adding `size` counts
  // steps in its low byte. That byte starts with the code's sign and exponent.
  const uint32_t sign = to_bits(value) >> 31 << format.sign_shift,
                 exponent = (binade - lowest) >> dropped_bits;
  const float rounder = from_bits(binade + (dropped_bits << 23) + sign + exponent);
  return to_bits(from_bits(size) + rounder) & 0xFF;
}

}  // namespace fp4::cpu
