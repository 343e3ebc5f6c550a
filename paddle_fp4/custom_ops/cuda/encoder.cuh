// Rounds a chunk of scaled values to FP4 or FP8 codes. The common rounding modes have fast paths, which give
// the same bits as the reference, `encode`.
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
  // CUDA's own emulation of the missing instruction goes through doubles.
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

// Shifts a value's sign, and the code in the low bits of `rounded`, into a word. The higher bits add up to
// a constant, which `without_carries` takes away.
FP4_DEVICE uint32_t push_nibble(uint32_t packed, float value, float rounded) {
  return __funnelshift_l(to_bits(value), packed, 1) * 8 + to_bits(rounded);
}
FP4_DEVICE uint32_t without_carries(uint32_t packed, float zero) {
  return packed - to_bits(zero) * 0x11111111u;
}

// As a function of the magnitude x, e2m1's code is min(2x, x + 2, x / 2 + 4, 7), rounded. Adding 2^23
// inside each term does the rounding, once, and leaves the code in the low bits.
template <Format kFormat>
FP4_DEVICE uint32_t nearest_nibbles(const Values& scaled) {
  constexpr float kRound = 0x1p23f;
  uint32_t packed = 0;
#pragma unroll
  for (int i = kChunk - 1; i >= 0; --i) {
    const float x = fabsf(scaled[i]);
    const float code = kFormat == Format::e1m2 ? x + kRound
                                               : fminf(fminf(fmaf(x, 2.f, kRound), x + (kRound + 2.f)),
                                                       fmaf(x, 0.5f, kRound + 4.f));
    packed = push_nibble(packed, scaled[i], fminf(code, kRound + 7.f));
  }
  return without_carries(packed, kRound);
}

// Stochastic rounding takes the ceiling of that minimum less (noise + 1/2) / 2^16. Every step rounds up,
// which never carries a sum past a number that a float holds, so the ceiling is exact.
FP4_DEVICE uint32_t stochastic_e2m1(const Values& scaled, uint32_t key, uint32_t first_pair) {
  constexpr float kRound = 0x1.8p23f, kHalf = 0x1p-17f;
  uint32_t packed = 0;
#pragma unroll
  for (int i = kChunk - 1; i >= 0; --i) {
    const float x = fabsf(scaled[i]);
    const float steps = fminf(fminf(__fmaf_ru(x, 2.f, -kHalf), __fadd_ru(x, 2.f - kHalf)),
                              fminf(__fmaf_ru(x, 0.5f, 4.f - kHalf), 7.f));
    // 128 + noise / 2^16.
    const float noise =
        from_bits(__byte_perm(pair_noise(key, first_pair + i / 2), to_bits(128.f), i % 2 ? 0x7632 : 0x7610));
    packed = push_nibble(packed, scaled[i], __fadd_ru(__fadd_ru(steps, -noise), kRound + 128.f));
  }
  return without_carries(packed, kRound);
}

class Encoder {
 public:
  FP4_DEVICE explicit Encoder(const QuantizeArgs& args)
      : format_(args.out.format),
        rounding_(args.rounding),
        seed_(args.rounding == Rounding::stochastic ? *args.seed : 0),
        salt_(args.salt) {}

  FP4_DEVICE uint32_t noise_key(int64_t row) const {
    return rounding_ == Rounding::stochastic ? row_key(seed_, salt_, row) : 0;
  }

  // `key` is that of the chunk's row, and `col` the column of its first value.
  FP4_DEVICE uint32_t e2m1(const Values& scaled, uint32_t key, int64_t col) const {
    if (rounding_ == Rounding::nearest_even) return nearest_nibbles<Format::e2m1>(scaled);
    if (rounding_ == Rounding::stochastic) return stochastic_e2m1(scaled, key, uint32_t(col >> 1));
    return encode_generic<Rounding::nearest_up>(Format::e2m1, scaled, 0, 0).words[0];
  }

  FP4_DEVICE Codes operator()(const Values& scaled, uint32_t key, int64_t col) const {
    if (rounding_ == Rounding::nearest_up) return encode_generic<Rounding::nearest_up>(format_, scaled, 0, 0);
    if (format_ == Format::e2m1) return {{e2m1(scaled, key, col)}};
    if (rounding_ == Rounding::stochastic) {
      return encode_generic<Rounding::stochastic>(format_, scaled, key, uint32_t(col >> 1));
    }
    return format_ == Format::e1m2 ? Codes{{nearest_nibbles<Format::e1m2>(scaled)}}
                                   : nearest_fp8(format_, scaled);
  }

 private:
  template <Rounding kRounding>
  static FP4_DEVICE Codes encode_generic(Format format, const Values& scaled, uint32_t key,
                                         uint32_t first_pair) {
    const Minifloat grid = minifloat(format);
    uint32_t halves[2] = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const uint32_t noise = pair_noise(key, first_pair + i / 2) >> (i % 2 * 16) & 0xFFFFu;
      halves[i / 4] |= encode<kRounding>(grid, scaled[i], noise) << (i % 4 * (grid.sign_shift + 1));
    }
    return is_four_bit(format) ? Codes{{halves[0] | halves[1] << 16}} : Codes{{halves[0], halves[1]}};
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

// `row` must be inside the matrix.
FP4_DEVICE void store_codes(const Packed& out, int64_t row, int64_t col, const Codes& codes) {
  if (!out.codes) return;
  const int64_t width = code_bytes(out.format, out.cols);
  uint8_t* const row_codes = codes_of(out, row);
  if (is_four_bit(out.format)) {
    store_words(row_codes + (col >> 1), Words<1>{{codes.words[0]}}, count_before(width, col >> 1, 4));
  } else {
    store_words(row_codes + col, codes, count_before(width, col));
  }
}

// The amax that a per-tensor scale comes from, with the history and margin applied. `current` is the tensor's
// own amax, or the one that the ranks share.
FP4_DEVICE float ranged_amax(const TensorRange& range, float current) {
  return delayed_amax(history_amax(range.history, range.history_length), current, range.margin,
                      range.corrects);
}

// An empty source, like a non-finite one, leaves the history as it is.
FP4_DEVICE void record_amax(const TensorRange& range, const Source& source, float current) {
  if (!range.next_history) return;
  const bool is_empty = source.rows == 0 || source.cols == 0;
  advance_history(range.history, range.history_length, is_empty ? quiet_nan() : current, range.next_history);
}

}  // namespace fp4::gpu
