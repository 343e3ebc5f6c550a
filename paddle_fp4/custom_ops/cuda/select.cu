// Bounds and outliers for groups that no block can hold: a tensor, its columns, or very wide rows.
// The groups are laid out as rows, and a radix selection reads them once for each digit.
#include "outliers.cuh"
#include "radix.cuh"

namespace fp4::gpu {
namespace {

using Count = unsigned long long;  // the 64-bit type that atomicAdd takes

constexpr int kThreads = 256;
constexpr int64_t kValuesPerBlock = 16384;
// Bounds the histograms' scratch, at 4 KB a group.
constexpr int64_t kGroupsPerBatch = 2048;

struct GroupState {
  Selection<Count> selections[kSides];
  Count outliers;
};

struct Batch {
  const void* data;  // [all groups, size]
  int64_t first, count, size;
  GroupState* states;  // [count], zeroed

  FP4_INLINE int64_t blocks_per_group() const { return ceil_div(size, kValuesPerBlock); }
  FP4_DEVICE int64_t own_group() const { return blockIdx.x / blocks_per_group(); }

  // Visits the index and the bits of each value in this block's part of its group.
  template <typename T, typename Visit>
  FP4_DEVICE void for_each_value(Visit visit) const {
    const T* values = static_cast<const T*>(data) + (first + own_group()) * size;
    const int64_t start = blockIdx.x % blocks_per_group() * kValuesPerBlock;
    const int64_t end = smaller(start + kValuesPerBlock, size);
    for (int64_t at = start + threadIdx.x * kChunk; at < end; at += kThreads * kChunk) {
      const int length = count_before(end, at);
      const Chunk<T> chunk = load_chunk(values + at, length);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        constexpr int kPerWord = 4 / sizeof(T);
        if (i < length) visit(at + i, chunk.words[i / kPerWord] >> i % kPerWord * 16 & Keys<T>::kAll);
      }
    }
  }
};

using BlockBins = uint32_t[kSides][kBins];

template <typename T>
__global__ void __launch_bounds__(kThreads) count_digits(const Batch batch, int shift) {
  static_assert(kThreads == kBins);
  BlockBins& bins = shared<BlockBins>();
  Selection<Count>* const selections = batch.states[batch.own_group()].selections;
  const uint32_t prefixes[kSides] = {selections[kLow].prefix, selections[kHigh].prefix};
  bins[kLow][threadIdx.x] = bins[kHigh][threadIdx.x] = 0;
  __syncthreads();
  batch.for_each_value<T>([&](int64_t, uint32_t bits) {
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      const uint32_t key = Keys<T>::of(bits, side);
      if (has_prefix(key, prefixes[side], shift)) atomicAdd(&bins[side][digit_of(key, shift)], 1u);
    }
  });
  __syncthreads();
  for (int side = 0; side < kSides; ++side) {
    if (const Count count = bins[side][threadIdx.x]) atomicAdd(selections[side].bin(threadIdx.x), count);
  }
}

__global__ void start_selections(const Batch batch, int64_t below, int64_t above) {
  if (item_index() >= batch.count) return;
  batch.states[item_index()].selections[kLow].rank = below + 1;
  batch.states[item_index()].selections[kHigh].rank = above + 1;
}

// A block for each group, a warp for each side.
__global__ void narrow_selections(const Batch batch) {
  batch.states[blockIdx.x].selections[warp_index()].narrow();
}

template <typename T>
__global__ void write_bounds(const Batch batch, const uint32_t* peaks, float* bounds) {
  if (item_index() >= batch.count) return;
  const int64_t group = batch.first + item_index();
  for (int side = 0; side < kSides; ++side) {
    const uint32_t bits = Keys<T>::bound_bits(batch.states[item_index()].selections[side].prefix, side);
    bounds[2 * group + side] = peaks[group] < kInfinityBits ? value_of<T>(bits) : 0.f;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    collect_outliers(const Batch batch, const uint32_t* peaks, const Outliers outliers) {
  const int64_t group = batch.first + batch.own_group();
  if (peaks[group] >= kInfinityBits) return;
  const float low = outliers.bounds[2 * group], high = outliers.bounds[2 * group + 1];
  Count* const found = &batch.states[batch.own_group()].outliers;
  batch.for_each_value<T>([&](int64_t index, uint32_t bits) {
    if (value_of<T>(bits) >= low && value_of<T>(bits) <= high) return;
    store_outlier<T>(outliers, group * outliers.capacity + atomicAdd(found, Count(1)), index, bits);
  });
}

const void* groups_as_rows(const Context& context, const Source& source, bool by_channel) {
  if (!by_channel && source.transform == Transform::none) return source.data;
  void* rows = context.scratch<char>(source.rows * source.cols * size_of(source.dtype));
  evaluate(context, {source, by_channel, {rows, source.dtype}, nullptr});
  return rows;
}

}  // namespace

void select_bounds(const Context& context, const QuantizeArgs& args, const uint32_t* peaks, float* bounds) {
  const Source& source = args.source;
  const Outliers& outliers = args.out.outliers;
  const int64_t groups = group_count(args.out), slots = groups * outliers.capacity;
  fill_bytes(context, static_cast<char*>(outliers.index.data), slots * size_of(outliers.index.dtype), 0xFF);
  fill_bytes(context, static_cast<char*>(outliers.value.data), slots * size_of(outliers.value.dtype), 0);

  Batch batch{};
  batch.data = groups_as_rows(context, source, args.out.granularity == Granularity::channel);
  batch.size = source.rows * source.cols / groups;
  batch.states = context.scratch<GroupState>(smaller(groups, kGroupsPerBatch));
  with_float_type(source.dtype, [&](auto element) {
    using T = decltype(element);
    for (; batch.first < groups; batch.first += batch.count) {
      batch.count = smaller(groups - batch.first, kGroupsPerBatch);
      const int64_t blocks = batch.count * batch.blocks_per_group();
      fill_bytes(context, batch.states, batch.count, 0);
      launch(context, grid_over(batch.count), start_selections, batch, args.below, args.above);
      for (int shift = Keys<T>::kBits - kDigitBits; shift >= 0; shift -= kDigitBits) {
        launch(context, {blocks, kThreads, sizeof(BlockBins)}, count_digits<T>, batch, shift);
        launch(context, {batch.count, kSides * kWarp}, narrow_selections, batch);
      }
      launch(context, grid_over(batch.count), write_bounds<T>, batch, peaks, bounds);
      if (outliers.capacity) launch(context, {blocks, kThreads}, collect_outliers<T>, batch, peaks, outliers);
    }
  });
}

}  // namespace fp4::gpu
