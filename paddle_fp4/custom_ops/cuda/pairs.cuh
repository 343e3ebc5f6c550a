// Min, max and range checks on two values at a time, which take one instruction for the 16-bit types.
#pragma once

#include "chunks.cuh"

namespace fp4::gpu {

template <typename T>
struct Pair {
  using Native = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;
  Native both;

  static FP4_DEVICE Pair of(const Chunk<T>& chunk, int i) { return {bit_cast<Native>(chunk.words[i])}; }
  static FP4_DEVICE Pair twice(uint32_t bits) { return {bit_cast<Native>(bits * 0x10001u)}; }
  FP4_DEVICE uint32_t bits(int half) const { return bit_cast<uint32_t>(both) >> 16 * half & 0xFFFFu; }

  // These propagate NaN.
  FP4_DEVICE Pair max(Pair other) const { return {__hmax2_nan(both, other.both)}; }
  FP4_DEVICE Pair min(Pair other) const { return {__hmin2_nan(both, other.both)}; }
  FP4_DEVICE Pair max_abs(Pair other) const { return {__hmax2_nan(both, __habs2(other.both))}; }

  // A mask with 16 bits set for each value that is strictly outside [low, high].
  FP4_DEVICE uint32_t outside(Pair low, Pair high) const {
#if CUDART_VERSION >= 12000
    return __hlt2_mask(both, low.both) | __hgt2_mask(both, high.both);
#else
    // These give 1.0, which has bit 13 set in both types.
    const uint32_t ones =
        bit_cast<uint32_t>(__hlt2(both, low.both)) | bit_cast<uint32_t>(__hgt2(both, high.both));
    return (ones >> 13 & 0x10001u) * 0xFFFFu;
#endif
  }
};

template <>
struct Pair<float> {
  float x, y;

  static FP4_DEVICE Pair of(const Chunk<float>& chunk, int i) {
    return {from_bits(chunk.words[2 * i]), from_bits(chunk.words[2 * i + 1])};
  }
  static FP4_DEVICE Pair twice(uint32_t bits) { return {from_bits(bits), from_bits(bits)}; }
  FP4_DEVICE uint32_t bits(int half) const { return to_bits(half ? y : x); }

  FP4_DEVICE Pair max(Pair other) const {
    return {x > other.x || x != x ? x : other.x, y > other.y || y != y ? y : other.y};
  }
  FP4_DEVICE Pair min(Pair other) const {
    return {x < other.x || x != x ? x : other.x, y < other.y || y != y ? y : other.y};
  }
  FP4_DEVICE Pair max_abs(Pair other) const {
    return {from_bits(larger(to_bits(x), magnitude_bits(other.x))),
            from_bits(larger(to_bits(y), magnitude_bits(other.y)))};
  }
  FP4_DEVICE uint32_t outside(Pair low, Pair high) const {
    return (x < low.x || x > high.x ? 0xFFFFu : 0) | (y < low.y || y > high.y ? 0xFFFF0000u : 0);
  }
};

// The bits of one value's magnitude as a float, and of the larger of the two.
template <typename T>
FP4_DEVICE uint32_t magnitude_bits_of(Pair<T> pair, int half) {
  return magnitude_bits(value_of<T>(pair.bits(half)));
}
template <typename T>
FP4_DEVICE uint32_t amax_bits_of(Pair<T> pair) {
  return larger(magnitude_bits_of(pair, 0), magnitude_bits_of(pair, 1));
}

// The running maximum `magnitudes`, updated with the magnitudes in a chunk.
template <typename T>
FP4_DEVICE Pair<T> chunk_max_abs(Pair<T> magnitudes, Chunk<T> chunk) {
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) magnitudes = magnitudes.max_abs(Pair<T>::of(chunk, i));
  return magnitudes;
}

}  // namespace fp4::gpu
