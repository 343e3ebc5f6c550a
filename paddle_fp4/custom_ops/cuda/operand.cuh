// Helpers that write GEMM operands: register lookup tables from 4-bit codes to FP8 or bf16, and a transposed
// store.
#pragma once

#include "encoder.cuh"
#include "tile.cuh"

namespace fp4::gpu {

// mxfp4's operand is made for e5m2 (see scales.h). As e4m3 it is this much smaller, and its scale larger.
FP4_INLINE float mxfp4_narrowing(DType operand) { return operand == DType::e4m3 ? 128.f : 1.f; }

// A byte for each of a 4-bit format's 8 magnitudes. One instruction looks up four codes.
class OperandTable {
 public:
  FP4_INLINE constexpr OperandTable(uint32_t low, uint32_t high) : low_(low), high_(high) {}

  // The e4m3 table for every row whose scale was not widened to fit an outlier.
  static OperandTable base(const Packed& packed) {
    const float factor = packed.outliers.folded_scales ? fold_multiplier(1.f, 1.f) : 1.f;
    uint64_t bytes = 0;
    for (int code = 0; code < 8; ++code) {
      const float value = decode(minifloat(packed.format), code) * factor;
      bytes |= uint64_t(encode(minifloat(Format::e4m3), value)) << 8 * code;
    }
    return {uint32_t(bytes), uint32_t(bytes >> 32)};
  }

  FP4_DEVICE OperandTable for_row(Format format, float scale, float folded) const {
    if (!(folded > scale)) return *this;
    const Values magnitudes = format == Format::e1m2 ? Values{{0, 1, 2, 3, 4, 5, 6, 7}} : e2m1_magnitudes();
    return of(nearest_fp8(Format::e4m3, times(magnitudes, fold_multiplier(scale, folded))));
  }

  // The table of a block, given its scale and the largest in its row of the operand.
  static FP4_DEVICE OperandTable for_mxfp4(uint32_t byte, uint32_t largest, DType operand) {
    const float multiplier = mxfp4_operand_multiplier(byte, largest) * (1.f / mxfp4_narrowing(operand));
    const Format format = operand == DType::e4m3 ? Format::e4m3 : Format::e5m2;
    return of(nearest_fp8(format, times(e2m1_magnitudes(), multiplier)));
  }

  // `magnitudes` are nibbles without their signs, which are the top bits of the bytes of `signs`.
  FP4_DEVICE Codes operator()(uint32_t magnitudes, Codes signs) const {
    return {{__byte_perm(low_, high_, magnitudes) | (signs.words[0] & 0x80808080u),
             __byte_perm(low_, high_, magnitudes >> 16) | (signs.words[1] & 0x80808080u)}};
  }

  FP4_DEVICE Codes operator()(uint32_t nibbles) const {
    return (*this)(nibbles & 0x77777777u, {{__byte_perm(nibbles << 4, nibbles, 0x5140),
                                            __byte_perm(nibbles << 4, nibbles, 0x7362)}});
  }

 private:
  static FP4_DEVICE Values e2m1_magnitudes() { return {{0.f, 0.5f, 1.f, 1.5f, 2.f, 3.f, 4.f, 6.f}}; }
  static FP4_DEVICE OperandTable of(Codes bytes) { return {bytes.words[0], bytes.words[1]}; }

  uint32_t low_, high_;
};

// The fast path for the default recipe's codes and operand: e2m1, rounded to nearest even. The values must be
// finite and scaled by their own amax, so that none saturates.
template <typename T>
class DefaultCodes {
 public:
  FP4_DEVICE DefaultCodes(Chunk<T> chunk, float multiplier)
      : DefaultCodes(chunk, times({{1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f}}, multiplier)) {}

  FP4_DEVICE DefaultCodes(Chunk<T> chunk, const Values& multipliers) {
    // The spacing of floats near 2^22 x is that of e2m1 near x. So subtracting x from that rounds it.
    Values rounded;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float x = fabsf(element_of<T>(chunk, i) * multipliers[i]);
      const float near = fmaxf(x, 1.5f);
      rounded[i % 2 * 4 + i / 2] = fmaf(near, 0x1p22f, -fmaf(near, 0x1p22f, -x));
    }
    // At the bottom of f16's range, a value's exponent and first mantissa bit are its e2m1 code.
    Chunk<f16> halves = pack<f16>(rounded);
#pragma unroll
    for (uint32_t& pair : halves.words) {
      pair = bit_cast<uint32_t>(__hmul2(bit_cast<__half2>(pair), __float2half2_rn(0x1p-14f)));
    }
    const Codes evens_and_odds = top_bytes(halves);
    magnitudes_ = (evens_and_odds.words[0] >> 1) + (evens_and_odds.words[1] << 3);
    signs_ = top_bytes(chunk);
  }

  FP4_DEVICE uint32_t nibbles() const {
    return magnitudes_ | (__byte_perm(signs_.words[0], signs_.words[1], 0x6420) >> 4 & 0x08080808u) |
           (__byte_perm(signs_.words[0], signs_.words[1], 0x7531) & 0x80808080u);
  }
  FP4_DEVICE Codes operand(OperandTable table) const { return table(magnitudes_, signs_); }

 private:
  static FP4_DEVICE Codes top_bytes(const Words<4>& in) {
    return {{__byte_perm(in.words[0], in.words[1], 0x7531), __byte_perm(in.words[2], in.words[3], 0x7531)}};
  }
  static FP4_DEVICE Codes top_bytes(const Words<8>& in) {
    const auto tops = [&](int i) { return __byte_perm(in.words[i], in.words[i + 1], 0x7632); };
    return top_bytes(Words<4>{{tops(0), tops(2), tops(4), tops(6)}});
  }

  uint32_t magnitudes_;
  Codes signs_;
};

// e2m1 codes as bf16, from a table of the values' high bytes and one of their low bytes.
FP4_DEVICE Chunk<bf16> widen_e2m1(uint32_t nibbles) {
  const Codes high = OperandTable(0x3F3F3F00u, 0x40404040u)(nibbles);
  const Codes low = OperandTable(0xC0800000u, 0xC0804000u)(nibbles & 0x77777777u, {});
  Chunk<bf16> out;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    out.words[i] = __byte_perm(low.words[i / 2], high.words[i / 2], i % 2 ? 0x7362 : 0x5140);
  return out;
}

// Transposes the 8 by 8 bytes from position `at` of the source, and stores them in `out`, which has `cols`
// rows.
FP4_DEVICE void store_transposed_bytes(const Codes (&rows)[kChunk], Position at, void* out, int64_t cols,
                                       int64_t stride) {
  Codes columns[kChunk];
  // Four blocks of 4 by 4 bytes.
#pragma unroll
  for (int block = 0; block < 4; ++block) {
    const int down = block / 2, across = block % 2;
    const auto word = [&](int i) { return rows[4 * down + i].words[across]; };
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint32_t interleave = pair ? 0x7362 : 0x5140;
      const uint32_t upper = __byte_perm(word(0), word(1), interleave);
      const uint32_t lower = __byte_perm(word(2), word(3), interleave);
      columns[4 * across + 2 * pair].words[down] = __byte_perm(upper, lower, 0x5410);
      columns[4 * across + 2 * pair + 1].words[down] = __byte_perm(upper, lower, 0x7632);
    }
  }
  store_rows(static_cast<uint8_t*>(out) + at.col * stride + at.row, stride, columns,
             count_before(cols, at.col), count_before(stride, at.row));
}

}  // namespace fp4::gpu
