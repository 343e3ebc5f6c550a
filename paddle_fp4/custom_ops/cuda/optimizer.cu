// The optimizer's kernels: the AdamW step, packing into 8-bit blocks, and each block's sum of squares.
//
// Here a "block" is 128 values that share a scale (see optimizer.h). A thread takes one chunk of 8 values, so
// half a warp takes a block, and each array is read and written once.
#include "chunks.cuh"
#include "optimizer.h"

namespace fp4::gpu {
namespace {

constexpr int kLanesPerBlock = kBlockSize / kChunk;

// A thread's chunk. The lanes of a warp that are past the last block still take part in its shuffles.
struct ChunkPosition {
  int64_t index, block;
  bool inside;
  int count;
  bool is_full;  // a compile-time constant: the chunk is in range, full and aligned

  FP4_DEVICE ChunkPosition(int64_t blocks, int64_t elements, bool is_full = false)
      : index(item_index() * kChunk),
        block(uint64_t(item_index()) / kLanesPerBlock),
        inside(is_full || block < blocks),
        count(is_full ? kChunk : count_before(elements, index)),
        is_full(is_full) {}

  FP4_DEVICE bool is_first_in_block() const { return inside && lane_index() % kLanesPerBlock == 0; }

  template <typename T>
  FP4_DEVICE Chunk<T> load(const void* array) const {
    const T* data = static_cast<const T*>(array) + index;
    return is_full ? *reinterpret_cast<const Chunk<T>*>(data) : load_chunk(data, stored_count<T>());
  }
  template <typename T>
  FP4_DEVICE void store(void* array, const Chunk<T>& chunk) const {
    T* data = static_cast<T*>(array) + index;
    if (!is_full) return store_words(data, chunk, stored_count<T>());
    *reinterpret_cast<Chunk<T>*>(data) = chunk;
  }

 private:
  // Arrays of codes are padded to the end of their last block.
  template <typename T>
  FP4_DEVICE int stored_count() const {
    return sizeof(T) == 1 ? inside * kChunk : count;
  }
};

// A chunk of an array as it was loaded. T is uint8_t for e4m3 codes with block scales.
template <typename T>
struct LoadedChunk {
  Chunk<T> chunk;

  FP4_DEVICE LoadedChunk(const void* data, const float*, const ChunkPosition& at) : chunk(at.load<T>(data)) {}
  FP4_DEVICE Values values() const { return unpack<T>(chunk); }
};

template <>
struct LoadedChunk<uint8_t> {
  Words<2> codes;
  float scale;

  FP4_DEVICE LoadedChunk(const void* data, const float* scales, const ChunkPosition& at)
      : codes(at.load<uint8_t>(data)), scale(at.inside ? scales[at.block] : 0.f) {}

  // Shifted right by one bit, an e4m3 code is the fp16 of 1/256 of its value, subnormals included.
  FP4_DEVICE Values values() const {
    Words<4> halves;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = __byte_perm(codes.words[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
      halves.words[i] = (pair & 0x80008000u) | (pair >> 1 & 0x3F803F80u);
    }
    Values out = unpack<f16>(halves);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) out[i] *= scale * 256.f;
    return out;
  }
};

template <typename Body>
void with_stored_type(Gradient gradient, Body body) {
  if (gradient.scales) return body(uint8_t{});
  with_float_type(gradient.values.dtype, body);
}

FP4_DEVICE Words<kChunk> draw_noise(uint32_t key, const ChunkPosition& at) {
  Words<kChunk> noise;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) noise.words[i] = pair_noise(key, uint32_t(at.index) + i);
  return noise;
}

FP4_DEVICE void write_block(const Values& values, const Words<kChunk>& noise, bool flush, void* codes,
                            float* scales, const ChunkPosition& at) {
  uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) amax = larger(amax, magnitude_bits(values[i]));
  const BlockRange range(max_across<1, kLanesPerBlock>(amax));
  Words<2> out{};
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const uint32_t code = stochastic_code(values[i] * range.inverse, code_noise(noise.words[i]), flush);
    out.words[i / 4] += code << (i % 4 * 8);
  }
  if (!range.finite) out = {};
  at.store<uint8_t>(codes, out);
  if (at.is_first_in_block()) scales[at.block] = range.scale;
}

template <typename T, uint32_t kNoiseBits(uint32_t)>
FP4_DEVICE void write_floats(const Values& values, const Words<kChunk>& noise, void* to,
                             const ChunkPosition& at) {
  Chunk<T> out;
  if constexpr (std::is_same_v<T, float>) {
    out = pack<float>(values);
  } else {
    const auto round = [&](int i) { return stochastic_bf16(values[i], kNoiseBits(noise.words[i])); };
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) out.words[i] = __byte_perm(round(2 * i), round(2 * i + 1), 0x7632);
  }
  at.store<T>(to, out);
}

template <typename Weight, typename Moment1, typename Stored, bool kFull>
__global__ void apply_adamw(const __grid_constant__ AdamwArgs args) {
  constexpr bool kInBlocks = std::is_same_v<Moment1, uint8_t>;
  using Moment2 = std::conditional_t<kInBlocks, bf16, float>;
  const ChunkPosition at(ceil_div(args.count, kBlockSize), args.count, kFull);
  if (kFull && at.index >= args.count) return;
  const LoadedChunk<Stored> gradient(args.gradient.values.data, args.gradient.scales, at);
  const LoadedChunk<Moment1> moment1(args.moment1.values.data, args.moment1.scales, at);
  const LoadedChunk<Moment2> moment2(args.moment2.data, nullptr, at);
  const LoadedChunk<Weight> weight(args.weight.data, nullptr, at);
  const float factor = args.factor ? *args.factor : 1.f;
  const Words<kChunk> noise = draw_noise(args.key, at);

  const Values gradients = gradient.values();
  Values weights = weight.values(), first = moment1.values(), second = moment2.values();
  advance<kChunk>(args.rule, factor, gradients.values, weights.values, first.values, second.values);

  write_floats<Weight, weight_noise>(weights, noise, args.weight.data, at);
  write_floats<Moment2, moment2_noise>(second, noise, args.moment2.data, at);
  if constexpr (kInBlocks) {
    write_block(first, noise, true, args.moment1.values.data, args.moment1.scales, at);
  } else {
    at.store<float>(args.moment1.values.data, pack<float>(first));
  }
  if constexpr (std::is_same_v<Weight, float>) {
    if (args.rounded.data) store_values(args.rounded, at.index, weights, at.count);
  }
}

template <typename T>
__global__ void sum_into_blocks(const __grid_constant__ PackBlocksArgs args) {
  const ChunkPosition at(args.blocks, args.count);
  const LoadedChunk<T> values(args.values.data, nullptr, at);
  const Words<kChunk> noise = draw_noise(args.key, at);
  Values total = values.values();
#pragma unroll 2
  for (int64_t p = 0; p < args.parts; ++p) {
    const uint8_t* codes = args.part_codes + p * args.blocks * kBlockSize;
    const Values part = LoadedChunk<uint8_t>(codes, args.part_scales + p * args.blocks, at).values();
#pragma unroll
    for (int i = 0; i < kChunk; ++i) total[i] += part[i];
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) total[i] *= args.alpha;
  write_block(total, noise, args.flush, args.codes, args.scales, at);
}

template <typename Stored>
__global__ void square_blocks(Gradient gradient, int64_t count, float* out) {
  const ChunkPosition at(ceil_div(count, kBlockSize), count);
  const Values values = LoadedChunk<Stored>(gradient.values.data, gradient.scales, at).values();
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum += values[i] * values[i];
#pragma unroll
  for (int step = 1; step < kLanesPerBlock; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  if (at.is_first_in_block()) out[at.block] = sum;
}

Grid grid_over_blocks(int64_t blocks) { return grid_over(blocks * kLanesPerBlock); }

// Whether the kernel can skip its bounds and alignment checks. They add a fifth to its instructions, and it
// is nearly compute-bound already.
bool fills_aligned_warps(const AdamwArgs& args) {
  return args.count % (kWarp * kChunk) == 0 && is_aligned(args.weight.data, 16) &&
         is_aligned(args.gradient.values.data, 16) && is_aligned(args.moment1.values.data, 16) &&
         is_aligned(args.moment2.data, 16);
}

template <typename Weight, typename Stored>
auto adamw_in_blocks(bool is_full) {
  return is_full ? apply_adamw<Weight, uint8_t, Stored, true> : apply_adamw<Weight, uint8_t, Stored, false>;
}

template <typename Stored>
auto adamw_kernel_for(const AdamwArgs& args) {
  if (!args.moment1.scales) return apply_adamw<float, float, Stored, false>;
  const bool is_full = fills_aligned_warps(args);
  if (args.weight.dtype == DType::f32) return adamw_in_blocks<float, Stored>(is_full);
  return adamw_in_blocks<bf16, Stored>(is_full);
}

class GpuOptimizerKernels final : public OptimizerKernels {
  void adamw(const Context& context, const AdamwArgs& args) const override {
    with_stored_type(args.gradient, [&](auto stored) {
      const auto kernel = adamw_kernel_for<decltype(stored)>(args);
      launch(context, grid_over_blocks(ceil_div(args.count, kBlockSize)), kernel, args);
    });
  }

  void pack_blocks(const Context& context, const PackBlocksArgs& args) const override {
    with_float_type(args.values.dtype, [&](auto type) {
      launch(context, grid_over_blocks(args.blocks), sum_into_blocks<decltype(type)>, args);
    });
  }

  void block_squares(const Context& context, Gradient gradient, int64_t count, float* out) const override {
    with_stored_type(gradient, [&](auto stored) {
      const Grid grid = grid_over_blocks(ceil_div(count, kBlockSize));
      launch(context, grid, square_blocks<decltype(stored)>, gradient, count, out);
    });
  }
};

}  // namespace

const OptimizerKernels& optimizer_kernels() {
  static const GpuOptimizerKernels kernels;
  return kernels;
}

}  // namespace fp4::gpu
