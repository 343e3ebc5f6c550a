// A chunk of scaled values to codes. Rounding to nearest even has short cuts that give `encode`'s bits.
#pragma once

#include <cuda_fp8.h>

#include "chunks.cuh"
#include "scales.h"

namespace fp4::gpu {

// Eight FP8 codes, or in the first word eight 4-bit codes.
using Codes = Words<2>;

template <__nv_fp8_interpretation_t kFormat>
FP4_DEVICE uint32_t convert_pair(float first, float second) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
  // CUDA's own stand-in for the missing instruction goes through doubles.
  constexpr Minifloat kGrid = minifloat(kFormat == __NV_E4M3 ? Format::e4m3 : Format::e5m2);
  return encode(kGrid, first) | encode(kGrid, second) << 8;
#else
  return __nv_cvt_float2_to_fp8x2(make_float2(first, second), __NV_SATFINITE, kFormat);
#endif
}

template <__nv_fp8_interpretation_t kFormat>
FP4_DEVICE Codes convert_chunk(const Values& v) {
  return {{convert_pair<kFormat>(v[0], v[1]) | convert_pair<kFormat>(v[2], v[3]) << 16,
           convert_pair<kFormat>(v[4], v[5]) | convert_pair<kFormat>(v[6], v[7]) << 16}};
}

// Not for NaN, which the hardware keeps and `encode` saturates.
FP4_DEVICE Codes nearest_fp8(Format format, const Values& scaled) {
  return format == Format::e4m3 ? convert_chunk<__NV_E4M3>(scaled) : convert_chunk<__NV_E5M2>(scaled);
}

// As a function of the magnitude x, e2m1's code is min(2x, x + 2, x / 2 + 4, 7), rounded. Adding 2^23
// inside each term does the rounding, once, and leaves the code in the low bits.
template <Format kFormat>
FP4_DEVICE uint32_t nearest_nibbles(const Values& scaled) {
  constexpr float kRound = 0x1p23f;
  constexpr uint32_t kRoundBits = 0x4B000000u;
  uint32_t packed = 0;
#pragma unroll
  for (int i = kChunk - 1; i >= 0; --i) {
    const float x = fabsf(scaled[i]);
    const float code = kFormat == Format::e1m2 ? x + kRound
                                               : fminf(fminf(fmaf(x, 2.f, kRound), x + (kRound + 2.f)),
                                                       fmaf(x, 0.5f, kRound + 4.f));
    packed = __funnelshift_l(to_bits(scaled[i]), packed, 1) * 8 + to_bits(fminf(code, kRound + 7.f));
  }
  return packed - kRoundBits * 0x11111111u;
}

class Encoder {
 public:
  FP4_DEVICE explicit Encoder(const QuantizeArgs& args)
      : format_(args.out.format),
        rounding_(args.rounding),
        seed_(args.rounding == Rounding::stochastic ? *args.seed : 0),
        salt_(args.salt) {}

  // `row` and `col` are those of the chunk's first value.
  FP4_DEVICE Codes operator()(const Values& scaled, int64_t row, int64_t col) const {
    if (rounding_ == Rounding::nearest_up) return by_definition<Rounding::nearest_up>(scaled, 0, 0);
    if (rounding_ == Rounding::stochastic) {
      return by_definition<Rounding::stochastic>(scaled, row_key(seed_, salt_, row), uint32_t(col / 2));
    }
    if (!is_four_bit(format_)) return nearest_fp8(format_, scaled);
    return {{format_ == Format::e1m2 ? nearest_nibbles<Format::e1m2>(scaled)
                                     : nearest_nibbles<Format::e2m1>(scaled)}};
  }

 private:
  template <Rounding kRounding>
  FP4_DEVICE Codes by_definition(const Values& scaled, uint32_t key, uint32_t first_pair) const {
    const Minifloat grid = minifloat(format_);
    uint32_t halves[2] = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const uint32_t noise = pair_noise(key, first_pair + i / 2) >> (i % 2 * 16) & 0xFFFFu;
      halves[i / 4] |= encode<kRounding>(grid, scaled[i], noise) << (i % 4 * (grid.sign_shift + 1));
    }
    return is_four_bit(format_) ? Codes{{halves[0] | halves[1] << 16}} : Codes{{halves[0], halves[1]}};
  }

  Format format_;
  Rounding rounding_;
  int64_t seed_;
  uint32_t salt_;
};

FP4_DEVICE Values times(Values values, float factor) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] *= factor;
  return values;
}

// For `row` inside the matrix.
FP4_DEVICE void store_codes(const Packed& out, int64_t row, int64_t col, const Codes& codes) {
  const int64_t width = code_bytes(out.format, out.cols);
  uint8_t* const line = out.codes + row * width;
  if (is_four_bit(out.format)) {
    store_words(line + (col >> 1), Words<1>{{codes.words[0]}}, count_before(width, col >> 1, 4));
  } else {
    store_words(line + col, codes, count_before(width, col));
  }
}

// The amax that a tensor's scale comes from, given its own or the agreed one.
FP4_DEVICE float ranged_amax(const TensorRange& range, float current) {
  return delayed_amax(history_amax(range.history, range.history_length), current, range.margin);
}

FP4_DEVICE void record_amax(const TensorRange& range, float current) {
  if (range.next_history) advance_history(range.history, range.history_length, current, range.next_history);
}

}  // namespace fp4::gpu
