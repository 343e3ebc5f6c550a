// The optimizer's kernels. Each works on one block at a time, in loops of a fixed length.
#include "optimizer.h"

#include <numeric>

#include "device.h"
#include "rows.h"

namespace fp4::cpu {
namespace {

using Block = float[kBlockSize];
using Noise = uint32_t[kBlockSize];

// Calls body(block, first element, elements), with no elements for the blocks past `count`.
template <typename Body>
void for_each_block(int64_t blocks, int64_t count, Body body) {
  parallel_ranges(blocks, blocks * kBlockSize, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      body(block, block * kBlockSize, std::clamp<int64_t>(count - block * kBlockSize, 0, kBlockSize));
    }
  });
}

void read_floats(Input from, int64_t start, int64_t count, Block& to) {
  if (count > 0) load(from, start, count, to);
  std::fill(to + count, to + kBlockSize, 0.f);
}

void read_block(Gradient from, int64_t block, int64_t count, Block& to) {
  if (!from.scales) return read_floats(from.values, block * kBlockSize, count, to);
  const uint8_t* __restrict codes = static_cast<const uint8_t*>(from.values.data) + block * kBlockSize;
  const float scale = from.scales[block];
  for (int i = 0; i < kBlockSize; ++i) to[i] = code_value(codes[i]) * scale;
}

void draw_noise(uint32_t key, int64_t start, Noise& noise) {
  for (uint32_t i = 0; i < kBlockSize; ++i) noise[i] = pair_noise(key, uint32_t(start) + i);
}

// Quantizes a block to FP8 with stochastic rounding, and returns its scale.
template <bool kFlush>
float write_block(const Block& values, const Noise& noise, uint8_t* __restrict codes) {
  const BlockRange range(amax_bits(values, kBlockSize));
  uint32_t wide[kBlockSize];
  for (int i = 0; i < kBlockSize; ++i) {
    wide[i] = stochastic_code(values[i] * range.inverse, code_noise(noise[i]), kFlush);
  }
  std::copy(wide, wide + kBlockSize, codes);
  if (!range.finite) std::fill(codes, codes + kBlockSize, 0);
  return range.scale;
}

// Stores float32, or bf16 with stochastic rounding. `kNoiseBits` picks this array's bits of the noise.
template <uint32_t kNoiseBits(uint32_t)>
void write_floats(const Block& values, const Noise& noise, Output to, int64_t start, int64_t count) {
  if (to.dtype == DType::f32) return store(values, count, to, start);
  uint16_t* __restrict out = static_cast<uint16_t*>(to.data) + start;
  for (int64_t i = 0; i < count; ++i)
    out[i] = uint16_t(stochastic_bf16(values[i], kNoiseBits(noise[i])) >> 16);
}

template <typename Pointer>
Input readable(Typed<Pointer> array) {
  return {array.data, array.dtype};
}

class CpuOptimizerKernels final : public OptimizerKernels {
  void adamw(const Context&, const AdamwArgs& args) const override {
    const float factor = args.factor ? *args.factor : 1.f;
    const Gradient old_moment1{readable(args.moment1.values), args.moment1.scales};
    const auto update = [&](int64_t block, int64_t start, int64_t count) {
      alignas(64) Block gradient, weight, first, second;
      alignas(64) Noise noise;
      read_block(args.gradient, block, count, gradient);
      read_block(old_moment1, block, count, first);
      read_floats(readable(args.moment2), start, count, second);
      read_floats(readable(args.weight), start, count, weight);
      draw_noise(args.key, start, noise);
      advance<kBlockSize>(args.rule, factor, gradient, weight, first, second);
      if (old_moment1.scales) {
        uint8_t* codes = static_cast<uint8_t*>(args.moment1.values.data) + start;
        args.moment1.scales[block] = write_block<true>(first, noise, codes);
      } else {
        store(first, count, args.moment1.values, start);
      }
      write_floats<moment2_noise>(second, noise, args.moment2, start, count);
      write_floats<weight_noise>(weight, noise, args.weight, start, count);
      if (args.rounded.data) store(weight, count, args.rounded, start);
    };
    for_each_block(ceil_div(args.count, kBlockSize), args.count, update);
  }

  void pack_blocks(const Context&, const PackBlocksArgs& args) const override {
    const Gradient parts{{args.part_codes, DType::u8}, args.part_scales};
    for_each_block(args.blocks, args.count, [&](int64_t block, int64_t start, int64_t count) {
      alignas(64) Block total, part;
      alignas(64) Noise noise;
      read_floats(args.values, start, count, total);
      for (int p = 0; p < args.parts; ++p) {
        read_block(parts, p * args.blocks + block, kBlockSize, part);
        for (int i = 0; i < kBlockSize; ++i) total[i] += part[i];
      }
      multiply(total, kBlockSize, args.alpha);
      draw_noise(args.key, start, noise);
      args.scales[block] =
          (args.flush ? write_block<true> : write_block<false>)(total, noise, args.codes + start);
    });
  }

  void block_squares(const Context&, Gradient gradient, int64_t count, float* out) const override {
    for_each_block(ceil_div(count, kBlockSize), count, [&](int64_t block, int64_t, int64_t present) {
      constexpr int kLanes = 16;
      alignas(64) Block values;
      read_block(gradient, block, present, values);
      float sums[kLanes] = {};
      for (int i = 0; i < kBlockSize; i += kLanes) {
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane) sums[lane] += values[i + lane] * values[i + lane];
      }
      out[block] = std::accumulate(sums, sums + kLanes, 0.f);
    });
  }
};

}  // namespace

const OptimizerKernels& optimizer_kernels() {
  static const CpuOptimizerKernels kernels;
  return kernels;
}

}  // namespace fp4::cpu
