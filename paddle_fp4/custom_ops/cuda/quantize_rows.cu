// Quantization by token from one read: bounds, outliers, codes and the folded operand. A block holds a
// row in shared memory.
//
// The k-th largest value is found exactly, without visiting the whole row once a digit:
//  1. Each thread keeps two maxima. Each of W warps finds a value that ceil(k / W) of its maxima reach,
//     and the least of those is a cut that k values reach.
//  2. The values strictly past the cut are the candidates, about 1.5 k of them. Ties add none.
//  3. A radix selection runs over the candidates and k copies of the cut, which stand for the ties.
// If the candidates overflow their list, step 3 visits the whole row instead. The low side is the same.
#include "outliers.cuh"
#include "pairs.cuh"
#include "radix.cuh"
#include "staging.cuh"

namespace fp4::gpu {
namespace {

constexpr int kMaxRowBytes = 64 << 10;
constexpr int kMaxRowThreads = 512;

// In shared memory the row follows this, and then the candidates' columns.
struct RowState {
  Selection<uint32_t> selections[kSides];
  uint32_t warp_peaks[kMaxRowThreads / kWarp];
  uint32_t warp_cuts[kSides][kMaxRowThreads / kWarp];
  uint32_t candidates, outliers;
};

FP4_INLINE int row_chunks(int64_t cols) { return int(round_up(cols, kOperandAlignment) / kChunk); }
// A quarter of the row, which holds the candidates of a sorted one too.
FP4_INLINE int candidate_capacity(int64_t cols) { return 2 * row_chunks(cols); }

struct Bounds {
  uint32_t bits[kSides];
};

template <typename T>
class Row {
 public:
  FP4_DEVICE explicit Row(const QuantizeArgs& args)
      : args_(args),
        row_(blockIdx.x),
        cols_(int(args.source.cols)),
        chunk_count_(row_chunks(cols_)),
        state_(shared<RowState>()),
        chunks_(reinterpret_cast<Chunk<T>*>(&state_ + 1)),
        list_(reinterpret_cast<uint16_t*>(chunks_ + chunk_count_)) {}

  FP4_DEVICE void load() const {
    if (is_copyable(args_.source) && is_whole()) {
      const T* from = static_cast<const T*>(args_.source.data) + row_ * cols_;
#pragma unroll 4
      for (int i = threadIdx.x; i < chunk_count_; i += blockDim.x) start_copy(chunks_[i], from + i * kChunk);
    } else {
      stage_through_registers<T>(args_.source, chunk_count_,
                                 [&](int i) { return Destination<T>{row_, i * kChunk, chunks_ + i}; });
    }
    if (warp_index() == 0) {
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        state_.selections[side].bins[lane_index()] = {};
        if (lane_index() == 0) state_.selections[side].rank = rank(side), state_.selections[side].prefix = 0;
      }
      if (lane_index() == 0) state_.candidates = state_.outliers = 0;
    }
    finish_staging();
  }

  FP4_DEVICE bool clamps() const { return args_.below + args_.above > 0; }

  // Returns the largest magnitude, and leaves each warp's cuts for `find_bounds`.
  FP4_DEVICE float scan() const {
    // The zeros that pad the row must not count as its values, so a partial chunk gives no maximum.
    const int whole = cols_ / kChunk;
    uint32_t keys[kSides][2] = {}, peak = 0;
    if (int(threadIdx.x) < whole) {
      Pair<T> most = Pair<T>::of(chunks_[threadIdx.x], 0), least = most;
#pragma unroll 4
      for (int i = threadIdx.x; i < whole; i += blockDim.x) {
        const Chunk<T> chunk = chunks_[i];
#pragma unroll
        for (int pair = 0; pair < kChunk / 2; ++pair) {
          most = most.max(Pair<T>::of(chunk, pair));
          least = least.min(Pair<T>::of(chunk, pair));
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        keys[kLow][half] = Keys<T>::of(least.bits(half), kLow);
        keys[kHigh][half] = Keys<T>::of(most.bits(half), kHigh);
        peak = larger(peak, larger(size_of_bits(least.bits(half)), size_of_bits(most.bits(half))));
      }
    }
    if (whole * kChunk + int(threadIdx.x) < cols_) {
      peak = larger(peak, size_of_bits(elements()[whole * kChunk + threadIdx.x]));
    }
    peak = __reduce_max_sync(kAllLanes, peak);
    if (lane_index() == 0) state_.warp_peaks[warp_index()] = peak;
#pragma unroll
    for (int side = 0; side < kSides && clamps(); ++side) {
      const uint32_t cut = warp_cut(keys[side], (rank(side) + warps() - 1) / warps());
      if (lane_index() == 0) state_.warp_cuts[side][warp_index()] = cut;
    }
    __syncthreads();
    return from_bits(__reduce_max_sync(kAllLanes, state_.warp_peaks[some_warp()]));
  }

  // For a finite row.
  FP4_DEVICE Bounds find_bounds() const {
    uint32_t cuts[kSides];
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      // A warp with too few values gives key 0, which as a value would be a NaN.
      const uint32_t infinity = pack<T>(Values{{from_bits(kInfinityBits)}}).words[0];
      const uint32_t lowest = Keys<T>::of(infinity, kLow);
      cuts[side] = larger(__reduce_min_sync(kAllLanes, state_.warp_cuts[side][some_warp()]), lowest);
    }
    list_candidates(Pair<T>::twice(Keys<T>::bits_of(cuts[kLow], kLow)),
                    Pair<T>::twice(Keys<T>::bits_of(cuts[kHigh], kHigh)));
    __syncthreads();

    for (int shift = Keys<T>::kBits - kDigitBits; shift >= 0; shift -= kDigitBits) {
      const uint32_t prefixes[kSides] = {state_.selections[kLow].prefix, state_.selections[kHigh].prefix};
      const auto count = [&](uint32_t key, int side, uint32_t copies) {
        if (has_prefix(key, prefixes[side], shift)) {
          atomicAdd(state_.selections[side].bin(digit_of(key, shift)), copies);
        }
      };
      for_each_candidate([&](int, uint32_t bits) {
#pragma unroll
        for (int side = 0; side < kSides; ++side) {
          if (Keys<T>::of(bits, side) > cuts[side]) count(Keys<T>::of(bits, side), side, 1);
        }
      });
      if (threadIdx.x == 0) count(cuts[kLow], kLow, rank(kLow)), count(cuts[kHigh], kHigh, rank(kHigh));
      __syncthreads();
      for (int side = warp_index(); side < kSides; side += warps()) state_.selections[side].narrow();
      __syncthreads();
    }
    return {{Keys<T>::bound_bits(state_.selections[kLow].prefix, kLow),
             Keys<T>::bound_bits(state_.selections[kHigh].prefix, kHigh)}};
  }

  // Clamps the staged row in place, so that `encode` compares nothing.
  FP4_DEVICE void remove_outliers(Bounds bounds) const {
    const Outliers& outliers = args_.out.outliers;
    const float low = value_of<T>(bounds.bits[kLow]), high = value_of<T>(bounds.bits[kHigh]);
    for_each_candidate([&](int col, uint32_t bits) {
      const float value = value_of<T>(bits);
      if (value >= low && value <= high) return;
      elements()[col] = Bits<sizeof(T)>(value < low ? bounds.bits[kLow] : bounds.bits[kHigh]);
      if (outliers.capacity) {
        store_outlier<T>(outliers, row_ * outliers.capacity + atomicAdd(&state_.outliers, 1u), col, bits);
      }
    });
    __syncthreads();
  }

  FP4_DEVICE void clear_unused_slots() const {
    const Outliers& outliers = args_.out.outliers;
    for (int slot = state_.outliers + threadIdx.x; slot < outliers.capacity; slot += blockDim.x) {
      store_outlier<T>(outliers, row_ * outliers.capacity + slot, -1, 0);
    }
  }

  FP4_DEVICE void encode(Scale scale, OperandTable table) const {
    if (args_.out.format == Format::e2m1 && args_.rounding == Rounding::nearest_even &&
        is_finite(scale.stored) && is_whole() && is_aligned(args_.out.codes, 4) &&
        is_aligned(args_.operand, 8)) {
      return encode_whole_e2m1(scale.multiplier, table);
    }
    const Encoder encoder(args_);
    for (int i = threadIdx.x; i < chunk_count_; i += blockDim.x) {
      const int col = i * kChunk;
      const Chunk<T> chunk = chunks_[i];
      const Codes codes =
          is_finite(scale.stored) ? encoder(times(unpack<T>(chunk), scale.multiplier), row_, col) : Codes{};
      store_codes(args_.out, row_, col, codes);
      if (args_.operand) store_words(operand() + col, table(codes.words[0]), kChunk);
    }
  }

  // Reads back what the block has just written.
  FP4_DEVICE void fold_outliers() const {
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < state_.outliers; i += blockDim.x) {
      const int64_t slot = row_ * args_.out.outliers.capacity + i, col = load_index(args_.out.outliers, slot);
      operand()[col] = folded_byte(args_.out, row_, col, slot);
    }
  }

 private:
  static FP4_DEVICE uint32_t size_of_bits(uint32_t bits) { return magnitude_bits(value_of<T>(bits)); }
  static FP4_DEVICE int warps() { return blockDim.x / kWarp; }
  // Together a warp's lanes name every warp.
  static FP4_DEVICE int some_warp() { return smaller(lane_index(), warps() - 1); }

  FP4_DEVICE bool is_whole() const { return cols_ == chunk_count_ * kChunk; }
  FP4_DEVICE uint32_t rank(int side) const { return uint32_t(side == kLow ? args_.below : args_.above) + 1; }
  FP4_DEVICE Bits<sizeof(T)>* elements() const { return reinterpret_cast<Bits<sizeof(T)>*>(chunks_); }
  FP4_DEVICE uint8_t* operand() const { return args_.operand + row_ * (chunk_count_ * kChunk); }

  // A key that at least `share` of the warp's 64 reach, and as few more as ties allow.
  static FP4_DEVICE uint32_t warp_cut(const uint32_t (&keys)[2], int share) {
    if (share > 2 * kWarp) return 0;
    uint32_t low = __reduce_min_sync(kAllLanes, smaller(keys[0], keys[1]));
    uint32_t high = __reduce_max_sync(kAllLanes, larger(keys[0], keys[1]));
    while (low < high) {
      const uint32_t middle = high - (high - low) / 2;
      const int reached = __popc(__ballot_sync(kAllLanes, keys[0] >= middle)) +
                          __popc(__ballot_sync(kAllLanes, keys[1] >= middle));
      if (reached == share) return middle;
      reached > share ? low = middle : high = middle - 1;
    }
    return low;
  }

  // The default recipe's loop, with every decision and bounds check taken out.
  FP4_DEVICE void encode_whole_e2m1(float multiplier, OperandTable table) const {
    uint32_t* const codes = reinterpret_cast<uint32_t*>(args_.out.codes) + row_ * chunk_count_;
    Codes* const bytes = args_.operand ? reinterpret_cast<Codes*>(operand()) : nullptr;
#pragma unroll 2
    for (int i = threadIdx.x; i < chunk_count_; i += blockDim.x) {
      const Chunk<T> chunk = chunks_[i];
      const uint32_t nibbles = nearest_nibbles<Format::e2m1>(times(unpack<T>(chunk), multiplier));
      codes[i] = nibbles;
      if (bytes) bytes[i] = table(nibbles);
    }
  }

  // Four chunks at a time, so that a word holds their hits: bit 16 * half + 4 * chunk + pair.
  FP4_DEVICE void list_candidates(Pair<T> low, Pair<T> high) const {
    for (int first = threadIdx.x; first < chunk_count_; first += 4 * blockDim.x) {
      uint32_t hits = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i * int(blockDim.x) >= chunk_count_) break;
        const Chunk<T> chunk = chunks_[first + i * blockDim.x];
#pragma unroll
        for (int pair = 0; pair < kChunk / 2; ++pair) {
          hits |= Pair<T>::of(chunk, pair).outside(low, high) & 0x10001u << (4 * i + pair);
        }
      }
      if (!hits) continue;
      int slot = atomicAdd(&state_.candidates, uint32_t(__popc(hits)));
      if (slot + __popc(hits) > candidate_capacity(cols_)) continue;
      for (; hits; hits &= hits - 1) {
        const uint32_t bit = __ffs(hits) - 1;
        list_[slot++] = uint16_t((first + bit / 4 % 4 * blockDim.x) * kChunk + bit % 4 * 2 + bit / 16);
      }
    }
  }

  template <typename Visit>
  FP4_DEVICE void for_each_candidate(Visit visit) const {
    const bool listed = int(state_.candidates) <= candidate_capacity(cols_);
    const int count = listed ? state_.candidates : cols_;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int col = listed ? list_[i] : i;
      if (col < cols_) visit(col, elements()[col]);
    }
  }

  const QuantizeArgs& args_;
  const int64_t row_;
  const int cols_, chunk_count_;
  RowState& state_;
  Chunk<T>* const chunks_;
  uint16_t* const list_;
};

template <typename T>
__global__ void __launch_bounds__(kMaxRowThreads, 2)
    quantize_row(const __grid_constant__ QuantizeArgs args, const OperandTable usual_table) {
  const Row<T> row(args);
  const Outliers& outliers = args.out.outliers;
  row.load();
  const float peak = row.scan();
  float amax = peak, low = 0.f, high = 0.f;
  if (row.clamps() && is_finite(peak)) {
    const Bounds bounds = row.find_bounds();
    row.remove_outliers(bounds);
    low = value_of<T>(bounds.bits[kLow]);
    high = value_of<T>(bounds.bits[kHigh]);
    amax = larger(magnitude(low), magnitude(high));
  }
  const Scale scale = group_scale(amax, minifloat(args.out.format).max, args.scaling);
  const float folded = outliers.folded_scales ? folded_scale(scale.stored, peak) : scale.stored;
  if (threadIdx.x == 0) {
    const int64_t group = blockIdx.x;
    static_cast<float*>(args.out.scales)[group] = scale.stored;
    if (outliers.bounds) outliers.bounds[2 * group] = low, outliers.bounds[2 * group + 1] = high;
    if (outliers.folded_scales) outliers.folded_scales[group] = folded;
  }
  row.clear_unused_slots();
  row.encode(scale, usual_table.for_row(args.out.format, scale.stored, folded));
  if (args.operand && outliers.folded_scales) row.fold_outliers();
}

}  // namespace

bool fits_shared_memory(const Source& source) {
  return source.cols * size_of(staged_dtype(source)) <= kMaxRowBytes;
}

void quantize_rows(const Context& context, const QuantizeArgs& args) {
  const int chunks = row_chunks(args.source.cols);
  // 64 values a thread, or fewer where the cut would otherwise lie too deep among the maxima.
  const int64_t wanted =
      larger<int64_t>(chunks / 8, smaller<int64_t>(larger(args.below, args.above) * 3 / 2, chunks));
  const int threads = int(smaller<int64_t>(round_up(larger<int64_t>(wanted, 1), kWarp), kMaxRowThreads));
  const size_t list_bytes =
      args.below + args.above ? candidate_capacity(args.source.cols) * sizeof(uint16_t) : 0;
  with_float_type(staged_dtype(args.source), [&](auto element) {
    using T = decltype(element);
    launch(context, {args.source.rows, threads, sizeof(RowState) + chunks * sizeof(Chunk<T>) + list_bytes},
           quantize_row<T>, args, OperandTable::usual(args.out));
  });
}

}  // namespace fp4::gpu
