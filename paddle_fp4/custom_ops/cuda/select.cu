// Finds the clamp bounds (quantiles) and the outliers of scaling groups that don't fit in shared memory: a
// whole tensor, its columns, or very wide rows. The groups are laid out as rows, and a radix selection reads
// them once for each digit.
#include "outliers.cuh"
#include "radix.cuh"

namespace fp4::gpu {
namespace {

using Count = unsigned long long;  // the 64-bit type that atomicAdd takes

constexpr int kThreads = 256;
constexpr int64_t kValuesPerBlock = 16384;
// Limits the histograms' scratch, which is 4 KB a group.
constexpr int64_t kGroupsPerBatch = 2048;

// The wanted key is the `rank`-th largest, from 1, of those that begin with the digits in `prefix`.
struct Selection {
  Histogram<Count> histogram;
  Count rank;
  uint32_t prefix;
};

struct GroupState {
  Selection selections[kSides];
  Count outliers;
};

struct Batch {
  const void* data;  // [all groups, size]
  int64_t first, count, size;
  int64_t span;        // the values that a block takes
  GroupState* states;  // [count], zeroed

  FP4_INLINE int64_t blocks_per_group() const { return ceil_div(size, span); }
  FP4_DEVICE int64_t block_group() const { return blockIdx.x / blocks_per_group(); }

  // Visits this block's part of its group in order, with a chunk for each thread. Some may be empty.
  template <typename T, typename Visit>
  FP4_DEVICE void for_each_chunk(Visit visit) const {
    const T* values = static_cast<const T*>(data) + (first + block_group()) * size;
    const int64_t start = blockIdx.x % blocks_per_group() * span, end = smaller(start + span, size);
    for (int64_t segment = start; segment < end; segment += kThreads * kChunk) {
      const int64_t at = segment + threadIdx.x * kChunk;
      visit(at, load_chunk(values + at, count_before(end, at)), count_before(end, at));
    }
  }
};

template <typename T>
FP4_DEVICE uint32_t bits_at(const Chunk<T>& chunk, int i) {
  constexpr int kPerWord = 4 / sizeof(T);
  return chunk.words[i / kPerWord] >> i % kPerWord * 16 & Keys<T>::kAll;
}

using BlockBins = uint32_t[kSides][kBins];

template <typename T>
__global__ void __launch_bounds__(kThreads) count_digits(const Batch batch, int shift) {
  static_assert(kThreads == kBins);
  BlockBins& bins = shared<BlockBins>();
  Selection* const selections = batch.states[batch.block_group()].selections;
  const uint32_t prefixes[kSides] = {selections[kLow].prefix, selections[kHigh].prefix};
  bins[kLow][threadIdx.x] = bins[kHigh][threadIdx.x] = 0;
  __syncthreads();
  batch.for_each_chunk<T>([&](int64_t, const Chunk<T>& chunk, int count) {
#pragma unroll
    for (int i = 0; i < kChunk * kSides; ++i) {
      const int side = i % kSides, element = i / kSides;
      const uint32_t digits = Keys<T>::of(bits_at<T>(chunk, element), side) >> shift;
      if (element < count && digits >> kDigitBits == prefixes[side])
        atomicAdd(&bins[side][digits % kBins], 1u);
    }
  });
  __syncthreads();
  for (int side = 0; side < kSides; ++side) {
    if (const Count count = bins[side][threadIdx.x])
      atomicAdd(selections[side].histogram.bin(threadIdx.x), count);
  }
}

__global__ void start_selections(const Batch batch, int64_t below, int64_t above) {
  if (item_index() >= batch.count) return;
  batch.states[item_index()].selections[kLow].rank = below + 1;
  batch.states[item_index()].selections[kHigh].rank = above + 1;
}

// Appends the next digit to each prefix, with a block for each group and a warp for each side.
__global__ void narrow_selections(const Batch batch) {
  Selection& selection = batch.states[blockIdx.x].selections[warp_index()];
  selection.histogram.take(selection.rank, [&](uint32_t digit, Count rank) {
    selection.prefix = selection.prefix << kDigitBits | digit;
    selection.rank = rank;
  });
}

template <typename T>
__global__ void write_bounds(const Batch batch, const uint32_t* amax_bits, float* bounds) {
  if (item_index() >= batch.count) return;
  const int64_t group = batch.first + item_index();
  for (int side = 0; side < kSides; ++side) {
    const uint32_t bits = Keys<T>::bound_bits(batch.states[item_index()].selections[side].prefix, side);
    bounds[2 * group + side] = amax_bits[group] < kInfinityBits ? value_of<T>(bits) : 0.f;
  }
}

struct Collection {
  uint32_t warp_counts[kThreads / kWarp];
  Count first_slot;
};

// Each block stores its outliers in order. One block takes a whole token, to keep column order.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    collect_outliers(const Batch batch, const uint32_t* amax_bits, const float* bounds, const Packed out) {
  const int64_t group = batch.first + batch.block_group();
  if (amax_bits[group] >= kInfinityBits) return;
  Collection& collection = shared<Collection>();
  const float low = bounds[2 * group], high = bounds[2 * group + 1];
  const Slots slots(out, group);
  batch.for_each_chunk<T>([&](int64_t at, const Chunk<T>& chunk, int count) {
    uint32_t marks = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float value = element_of<T>(chunk, i);
      marks |= uint32_t(i < count && (value < low || value > high)) << i;
    }
    const uint32_t inclusive_sum = sum_through_lane<uint32_t>(__popc(marks));
    const BlockSums found =
        sum_over_warps(__shfl_sync(kAllLanes, inclusive_sum, kWarp - 1), collection.warp_counts);
    if (threadIdx.x == 0) {
      collection.first_slot = atomicAdd(&batch.states[batch.block_group()].outliers, Count(found.total));
    }
    __syncthreads();
    int64_t slot = collection.first_slot + found.before + inclusive_sum - __popc(marks);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (marks >> i & 1) slots.store<T>(slot++, at + i, bits_at<T>(chunk, i));
    }
  });
}

// A block for each group.
template <typename T>
__global__ void clear_unused_slots(const Batch batch, const Packed out) {
  Slots(out, batch.first + blockIdx.x).clear_from<T>(batch.states[blockIdx.x].outliers);
}

const void* groups_as_rows(const Context& context, const Source& source, bool by_channel) {
  if (!by_channel && source.transform == Transform::none) return source.data;
  void* rows = context.scratch<char>(source.rows * source.cols * size_of(source.dtype));
  evaluate(context, {source, by_channel, {rows, source.dtype}, nullptr});
  return rows;
}

}  // namespace

void select_bounds(const Context& context, const QuantizeArgs& args, const uint32_t* amax_bits,
                   float* bounds) {
  const Source& source = args.source;
  const int64_t groups = group_count(args.out);
  Batch batch{};
  batch.data = groups_as_rows(context, source, args.out.granularity == Granularity::channel);
  batch.size = source.rows * source.cols / groups;
  batch.span = kValuesPerBlock;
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
      launch(context, grid_over(batch.count), write_bounds<T>, batch, amax_bits, bounds);
      if (!args.out.outliers.capacity) continue;
      Batch collected = batch;
      if (args.out.granularity == Granularity::token) collected.span = batch.size;
      launch(context, {batch.count * collected.blocks_per_group(), kThreads, sizeof(Collection)},
             collect_outliers<T>, collected, amax_bits, bounds, args.out);
      launch(context, {batch.count, kThreads}, clear_unused_slots<T>, batch, args.out);
    }
  });
}

}  // namespace fp4::gpu
