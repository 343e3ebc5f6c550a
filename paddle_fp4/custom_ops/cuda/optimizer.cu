// The optimizer's kernels. A thread takes one chunk, so half a warp takes a block, and each array is read
// and written once.
#include "chunks.cuh"
#include "optimizer.h"

namespace fp4::gpu {
namespace {

constexpr int kLanesPerBlock = kBlockSize / kChunk;

// A thread's chunk. The lanes of a warp that are past the last block still take part in its shuffles.
struct Place {
  int64_t index, block;
  bool inside;
  int count;
  bool whole;  // known when compiling: the chunk is inside, full and aligned

  FP4_DEVICE Place(int64_t blocks, int64_t elements, bool whole = false)
      : index(item_index() * kChunk),
        block(uint64_t(item_index()) / kLanesPerBlock),
        inside(whole || block < blocks),
        count(whole ? kChunk : count_before(elements, index)),
        whole(whole) {}

  FP4_DEVICE bool leads_block() const { return inside && lane_index() % kLanesPerBlock == 0; }

  template <typename T>
  FP4_DEVICE Chunk<T> load(const void* array) const {
    const T* data = static_cast<const T*>(array) + index;
    return whole ? *reinterpret_cast<const Chunk<T>*>(data) : load_chunk(data, present<T>());
  }
  template <typename T>
  FP4_DEVICE void store(void* array, const Chunk<T>& chunk) const {
    T* data = static_cast<T*>(array) + index;
    if (!whole) return store_words(data, chunk, present<T>());
    *reinterpret_cast<Chunk<T>*>(data) = chunk;
  }

 private:
  // Codes fill their last block.
  template <typename T>
  FP4_DEVICE int present() const {
    return sizeof(T) == 1 ? inside * kChunk : count;
  }
};

// A chunk of an array as it was loaded. T is uint8_t for blocks.
template <typename T>
struct Fetched {
  Chunk<T> chunk;

  FP4_DEVICE Fetched(const void* data, const float*, const Place& at) : chunk(at.load<T>(data)) {}
  FP4_DEVICE Values values() const { return unpack<T>(chunk); }
};

template <>
struct Fetched<uint8_t> {
  Words<2> codes;
  float scale;

  FP4_DEVICE Fetched(const void* data, const float* scales, const Place& at)
      : codes(at.load<uint8_t>(data)), scale(at.inside ? scales[at.block] : 0.f) {}

  // Moved down a bit, a code is the fp16 of 1/256 of its value, subnormals included.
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
  gradient.scales ? body(uint8_t{}) : with_float_type(gradient.values.dtype, body);
}

FP4_DEVICE Words<kChunk> draw_noise(uint32_t key, const Place& at) {
  Words<kChunk> noise;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) noise.words[i] = pair_noise(key, uint32_t(at.index) + i);
  return noise;
}

FP4_DEVICE void write_block(const Values& values, const Words<kChunk>& noise, bool flush, void* codes,
                            float* scales, const Place& at) {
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
  if (at.leads_block()) scales[at.block] = range.scale;
}

template <typename T, uint32_t kShare(uint32_t)>
FP4_DEVICE void write_floats(const Values& values, const Words<kChunk>& noise, void* to, const Place& at) {
  Chunk<T> out;
  if constexpr (std::is_same_v<T, float>) {
    out = pack<float>(values);
  } else {
    const auto round = [&](int i) { return stochastic_bf16(values[i], kShare(noise.words[i])); };
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) out.words[i] = __byte_perm(round(2 * i), round(2 * i + 1), 0x7632);
  }
  at.store<T>(to, out);
}

template <typename Weight, typename Moment1, typename Stored, bool kWhole>
__global__ void apply_adamw(const __grid_constant__ AdamwArgs args) {
  constexpr bool kInBlocks = std::is_same_v<Moment1, uint8_t>;
  using Moment2 = std::conditional_t<kInBlocks, bf16, float>;
  const Place at(ceil_div(args.count, kBlockSize), args.count, kWhole);
  if (kWhole && at.index >= args.count) return;
  const Fetched<Stored> gradient(args.gradient.values.data, args.gradient.scales, at);
  const Fetched<Moment1> moment1(args.moment1.values.data, args.moment1.scales, at);
  const Fetched<Moment2> moment2(args.moment2.data, nullptr, at);
  const Fetched<Weight> weight(args.weight.data, nullptr, at);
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
  const Place at(args.blocks, args.count);
  const Fetched<T> values(args.values.data, nullptr, at);
  const Words<kChunk> noise = draw_noise(args.key, at);
  Values total = values.values();
#pragma unroll 2
  for (int64_t p = 0; p < args.parts; ++p) {
    const uint8_t* codes = args.part_codes + p * args.blocks * kBlockSize;
    const Values part = Fetched<uint8_t>(codes, args.part_scales + p * args.blocks, at).values();
#pragma unroll
    for (int i = 0; i < kChunk; ++i) total[i] += part[i];
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) total[i] *= args.alpha;
  write_block(total, noise, args.flush, args.codes, args.scales, at);
}

template <typename Stored>
__global__ void square_blocks(Gradient gradient, int64_t count, float* out) {
  const Place at(ceil_div(count, kBlockSize), count);
  const Values values = Fetched<Stored>(gradient.values.data, gradient.scales, at).values();
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum += values[i] * values[i];
#pragma unroll
  for (int step = 1; step < kLanesPerBlock; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  if (at.leads_block()) out[at.block] = sum;
}

Grid grid_over_blocks(int64_t blocks) { return grid_over(blocks * kLanesPerBlock); }

// Checking each access would add a fifth to the instructions, of which the step has few to spare.
bool fills_aligned_warps(const AdamwArgs& args) {
  return args.count % (kWarp * kChunk) == 0 && is_aligned(args.weight.data, 16) &&
         is_aligned(args.gradient.values.data, 16) && is_aligned(args.moment1.values.data, 16) &&
         is_aligned(args.moment2.data, 16);
}

template <typename Weight, typename Stored>
auto adamw_in_blocks(bool whole) {
  return whole ? apply_adamw<Weight, uint8_t, Stored, true> : apply_adamw<Weight, uint8_t, Stored, false>;
}

class GpuOptimizerKernels final : public OptimizerKernels {
  void adamw(const Context& context, const AdamwArgs& args) const override {
    with_stored_type(args.gradient, [&](auto stored) {
      using Stored = decltype(stored);
      const bool whole = fills_aligned_warps(args);
      const auto kernel = !args.moment1.scales              ? apply_adamw<float, float, Stored, false>
                          : args.weight.dtype == DType::f32 ? adamw_in_blocks<float, Stored>(whole)
                                                            : adamw_in_blocks<bf16, Stored>(whole);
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
