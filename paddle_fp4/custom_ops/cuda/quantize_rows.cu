// Per-token quantization that reads the source once. It finds each row's clamp bounds (two quantiles), and
// writes the outliers, the codes, and the GEMM operand with the outliers folded in. A block holds one row in
// shared memory.
//
// The top quantile is the row's k-th largest value. It is found exactly, but without a full radix selection,
// which would pass over the row once for each digit:
//  1. Each thread finds the largest value in its even columns and in its odd ones. Each of the W warps picks
//     a value that at least ceil(k / W) of those maxima reach. At least k values reach the smallest of the
//     picks, so that threshold is a lower bound on the quantile.
//  2. Only values strictly above the threshold need ranking. There are about 1.5 k of these candidates, and
//     ties with the threshold add none. Each warp gathers those of 2048 adjacent columns in order, so the
//     outliers are stored in column order.
//  3. A histogram of the 256 keys from the threshold upward nearly always contains the k-th candidate. If it
//     does not, a radix selection continues from there. With fewer than k candidates, the threshold itself is
//     the answer.
// The bottom quantile is found in the same way, with the order of the keys reversed.
#include "operand.cuh"
#include "outliers.cuh"
#include "pairs.cuh"
#include "radix.cuh"

namespace fp4::gpu {
namespace {

constexpr int kMaxRowBytes = 64 << 10;
constexpr int kMaxRowThreads = 512, kMaxRowWarps = kMaxRowThreads / kWarp;

// Each thread marks the candidates among 64 columns, and each warp gathers their columns in a list. A warp
// whose list would overflow visits all its columns instead.
constexpr int kMarkedChunks = 8, kMarkedCols = kMarkedChunks * kChunk, kWarpCols = kWarp * kMarkedCols;
using CandidateList = uint16_t[kWarpCols / 8];
static_assert(kMaxRowWarps * kWarpCols * sizeof(bf16) >= kMaxRowBytes);

// Shared memory holds this, then the row, then the warps' candidate lists.
struct RowState {
  Histogram<uint32_t> histograms[kSides];
  uint32_t digits[kSides];
  uint32_t warp_amaxes[kMaxRowWarps], warp_thresholds[kSides][kMaxRowWarps], warp_outliers[kMaxRowWarps];
};

FP4_INLINE int row_chunks(uint32_t cols) { return int(round_up(cols, kOperandAlignment) / kChunk); }

// Whether `encode_default` applies: the default recipe's codes, stored in full, aligned chunks.
bool has_default_codes(const QuantizeArgs& args) {
  return args.out.format == Format::e2m1 && args.rounding == Rounding::nearest_even &&
         args.out.cols % kOperandAlignment == 0 && args.out.codes && is_aligned(args.out.codes, 4) &&
         is_aligned(args.untransposed.out.data, 8);
}

// For each side, how many of a warp's maxima must reach its threshold: ceil(k / W).
struct WarpRanks {
  uint32_t low, high;
};

struct Bounds {
  uint32_t bits[kSides];
};

template <typename T>
class Row {
 public:
  FP4_DEVICE Row(const QuantizeArgs& args, int64_t row)
      : args_(args),
        row_(row),
        cols_(int(args.source.cols)),
        chunk_count_(row_chunks(cols_)),
        state_(shared<RowState>()),
        chunks_(reinterpret_cast<Chunk<T>*>(&state_ + 1)),
        list_(reinterpret_cast<CandidateList*>(chunks_ + chunk_count_)[warp_index()]) {}

  template <bool kCopies>
  FP4_DEVICE void load() const {
    if constexpr (kCopies) {
      start_copying_row<T>(args_.source, row_, chunks_, chunk_count_);
    } else {
      start_loading_row<T>(args_.source, row_, chunks_, chunk_count_);
    }
    for (int side = warp_index(); side < kSides; side += warp_count()) {
      state_.histograms[side].bins[lane_index()] = {};
    }
    finish_staging();
  }

  FP4_DEVICE bool clamps() const { return args_.below + args_.above > 0; }

  // Returns the row's amax, and leaves each warp's thresholds in shared memory for `find_bounds`.
  FP4_DEVICE float scan(WarpRanks warp_ranks) const {
    // The zeros that pad the row must not count as its values, so a partial chunk gives no maximum.
    const int full_chunks = cols_ / kChunk;
    uint32_t keys[kSides][2] = {}, amax_bits = 0;
    if (int(threadIdx.x) < full_chunks) {
      Pair<T> highest = Pair<T>::of(chunks_[threadIdx.x], 0), lowest = highest;
#pragma unroll 4
      for (int i = threadIdx.x; i < full_chunks; i += blockDim.x) {
        const Chunk<T> chunk = chunks_[i];
#pragma unroll
        for (int pair = 0; pair < kChunk / 2; ++pair) {
          highest = highest.max(Pair<T>::of(chunk, pair));
          lowest = lowest.min(Pair<T>::of(chunk, pair));
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        keys[kLow][half] = Keys<T>::of(lowest.bits(half), kLow);
        keys[kHigh][half] = Keys<T>::of(highest.bits(half), kHigh);
      }
      amax_bits = larger(amax_bits_of(lowest), amax_bits_of(highest));
    }
    if (full_chunks * kChunk + int(threadIdx.x) < cols_) {
      amax_bits =
          larger(amax_bits, magnitude_bits(value_of<T>(elements()[full_chunks * kChunk + threadIdx.x])));
    }
#pragma unroll
    for (int side = 0; side < kSides && clamps(); ++side) {
      const uint32_t threshold = warp_threshold(keys[side], side == kLow ? warp_ranks.low : warp_ranks.high);
      if (lane_index() == 0) state_.warp_thresholds[side][warp_index()] = threshold;
    }
    return from_bits(block_max(amax_bits, state_.warp_amaxes));
  }

  // Finds both quantiles. The row must be finite.
  FP4_DEVICE Bounds find_bounds() {
    // Lower bounds on each side's k-th largest key. They are raised until they equal it.
    uint32_t lower_bounds[kSides];
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      // A warp with too few values gives key 0, which as a value would be a NaN.
      const uint32_t infinity = pack<T>(Values{{from_bits(kInfinityBits)}}).words[0];
      const uint32_t threshold = state_.warp_thresholds[side][smaller(lane_index(), warp_count() - 1)];
      lower_bounds[side] = larger(__reduce_min_sync(kAllLanes, threshold), Keys<T>::of(infinity, kLow));
    }
    gather_candidates(mark_outside(Pair<T>::twice(Keys<T>::bits_of(lower_bounds[kLow], kLow)),
                                   Pair<T>::twice(Keys<T>::bits_of(lower_bounds[kHigh], kHigh))));

    // First guess that the answer is within 256 keys of the threshold, with one key in each bin. If it is
    // not, start again from the top digit. 256 keys of fp32 span too little for the guess to pay.
    constexpr int kTopShift = Keys<T>::kBits - kDigitBits;
    bool is_guess = sizeof(T) == 2;
    int shift = is_guess ? 0 : kTopShift;
    while (shift >= 0) {
      const bool in_top_bin = raise_lower_bounds(lower_bounds, shift);
      shift = is_guess && in_top_bin ? kTopShift : shift - kDigitBits;
      is_guess = false;
    }
    return {{Keys<T>::bound_bits(lower_bounds[kLow], kLow), Keys<T>::bound_bits(lower_bounds[kHigh], kHigh)}};
  }

  // Stores the outliers and returns their count. Clamps the row in place, so `encode` need not.
  FP4_DEVICE uint32_t remove_outliers(Bounds bounds) const {
    const float low = value_of<T>(bounds.bits[kLow]), high = value_of<T>(bounds.bits[kHigh]);
    const auto is_outside = [&](uint32_t bits) {
      return value_of<T>(bits) < low || value_of<T>(bits) > high;
    };
    uint32_t count = 0;
    for_each_candidate(
        [&](bool is_valid, uint32_t, uint32_t bits) { count += is_valid && is_outside(bits); });
    const BlockSums found = sum_over_warps(__reduce_add_sync(kAllLanes, count), state_.warp_outliers);
    const Slots stored = slots();
    uint32_t next = found.before;
    for_each_candidate([&](bool is_valid, uint32_t col, uint32_t bits) {
      const uint32_t lanes = __ballot_sync(kAllLanes, is_valid && is_outside(bits));
      if (is_valid && is_outside(bits)) {
        elements()[col] = Bits<sizeof(T)>(value_of<T>(bits) < low ? bounds.bits[kLow] : bounds.bits[kHigh]);
        const uint32_t slot = next + __popc(lanes & ((1u << lane_index()) - 1));
        if (args_.out.outliers.capacity) stored.store<T>(slot, col, bits);
      }
      next += __popc(lanes);
    });
    __syncthreads();
    return found.total;
  }

  // The row's outlier slots. bf16 stands for f16 too: only the dtype's byte width matters here.
  FP4_DEVICE Slots slots() const {
    return Slots(args_.out, row_, DType::i16, sizeof(T) == 2 ? DType::bf16 : DType::f32);
  }

  FP4_DEVICE void encode(Scale scale, OperandTable table) const {
    const Encoder encoder(args_);
    const uint32_t key = encoder.noise_key(row_);
    for (int i = threadIdx.x; i < chunk_count_; i += blockDim.x) {
      const int col = i * kChunk;
      const Chunk<T> chunk = chunks_[i];
      const Codes codes =
          is_finite(scale.stored) ? encoder(times(unpack<T>(chunk), scale.multiplier), key, col) : Codes{};
      store_codes(args_.out, row_, col, codes);
      if (!args_.untransposed.out.data) continue;
      store_words(operand() + col, is_four_bit(args_.out.format) ? table(codes.words[0]) : codes, kChunk);
    }
  }

  // The fast path of `encode` where `has_default_codes`: no branches on the format, and no bounds checks.
  FP4_DEVICE void encode_default(Scale scale, OperandTable table) const {
    uint32_t* const codes = reinterpret_cast<uint32_t*>(codes_of(args_.out, row_));
    Codes* const bytes = reinterpret_cast<Codes*>(operand());
    const bool has_operand = args_.untransposed.out.data;
    if (!is_finite(scale.stored)) {
#pragma unroll 1
      for (int i = threadIdx.x; i < chunk_count_; i += blockDim.x) {
        codes[i] = 0;
        if (has_operand) bytes[i] = {};
      }
      return;
    }
#pragma unroll 2
    for (int i = threadIdx.x; i < chunk_count_; i += blockDim.x) {
      const DefaultCodes<T> encoded(chunks_[i], scale.multiplier);
      codes[i] = encoded.nibbles();
      if (has_operand) bytes[i] = encoded.operand(table);
    }
  }

  // Adds each outlier's residual to its byte of the operand. Reads back what the block has just written.
  FP4_DEVICE void fold_outliers(Format format, const RowFold& fold, uint32_t count) const {
    const Slots stored = slots();
    const uint8_t* const codes = codes_of(args_.out, row_);
    __syncthreads();
#pragma unroll 1
    for (uint32_t slot = threadIdx.x; slot < count; slot += blockDim.x) {
      const uint32_t col = stored.column(slot);
      operand()[col] = fold(decode_at(format, codes, col), value_of<T>(stored.value_bits(slot)));
    }
  }

 private:
  FP4_DEVICE uint32_t rank(int side) const { return uint32_t(side == kLow ? args_.below : args_.above) + 1; }
  FP4_DEVICE Bits<sizeof(T)>* elements() const { return reinterpret_cast<Bits<sizeof(T)>*>(chunks_); }
  FP4_DEVICE uint8_t* operand() const {
    return static_cast<uint8_t*>(args_.untransposed.out.data) + row_ * args_.untransposed.stride;
  }

  // Bisects for a threshold that at least `warp_rank` of the warp's 64 keys reach, and at most kSlack more
  // unless they tie.
  static FP4_DEVICE uint32_t warp_threshold(const uint32_t (&keys)[2], uint32_t warp_rank) {
    constexpr uint32_t kSlack = 3;
    if (warp_rank > 2 * kWarp) return 0;
    uint32_t low = __reduce_min_sync(kAllLanes, smaller(keys[0], keys[1]));
    uint32_t high = __reduce_max_sync(kAllLanes, larger(keys[0], keys[1]));
    while (low < high) {
      const uint32_t middle = high - (high - low) / 2;
      const uint32_t reached =
          __reduce_add_sync(kAllLanes, uint32_t(keys[0] >= middle) + (keys[1] >= middle));
      if (reached - warp_rank <= kSlack) return middle;
      if (reached > warp_rank) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // Returns a bit for each of the thread's 64 columns, set where the value is outside [low, high]. Lanes read
  // their chunks in different orders, to avoid bank conflicts.
  FP4_DEVICE uint64_t mark_outside(Pair<T> low, Pair<T> high) const {
    const uint32_t order = threadIdx.x % kMarkedChunks, first = threadIdx.x * kMarkedChunks;
    // Each word covers two chunks: the even columns' bits are in its low half, the odd ones' in its high
    // half.
    uint32_t words[kMarkedChunks / 2] = {};
#pragma unroll
    for (int i = 0; i < kMarkedChunks; ++i) {
      const Chunk<T> chunk = chunks_[smaller<uint32_t>((first | order) ^ i, chunk_count_ - 1)];
#pragma unroll
      for (int pair = 0; pair < kChunk / 2; ++pair) {
        const uint32_t column_bits = 0x20001u << (i % 2 * kChunk + 2 * pair);
        words[i / 2] |= Pair<T>::of(chunk, pair).outside(low, high) & column_bits;
      }
    }
    const auto join = [](uint32_t a, uint32_t b) {
      return __byte_perm(a, b, 0x5410) | __byte_perm(a, b, 0x7632);
    };
    const uint32_t left = join(words[0], words[1]), right = join(words[2], words[3]);
    const uint32_t flip = order * 0x1111;  // puts the chunks back in column order
    const uint64_t marks =
        __byte_perm(left, right, 0x3210 ^ flip) | uint64_t(__byte_perm(left, right, 0x7654 ^ flip)) << 32;
    const int count = cols_ - int(first) * kChunk;
    return count >= kMarkedCols ? marks : marks & ((uint64_t(1) << larger(count, 0)) - 1);
  }

  FP4_DEVICE bool fits_list() const { return candidate_count_ <= sizeof(CandidateList) / sizeof(uint16_t); }

  FP4_DEVICE void gather_candidates(uint64_t marks) {
    const uint32_t inclusive_sum = sum_through_lane<uint32_t>(__popcll(marks));
    candidate_count_ = __shfl_sync(kAllLanes, inclusive_sum, kWarp - 1);
    if (!fits_list()) return;
    // Filled from the back, because the hardware finds a word's highest set bit.
    uint16_t* entry = list_ + inclusive_sum;
#pragma unroll
    for (int half = 1; half >= 0; --half) {
#pragma unroll 1
      for (uint32_t word = uint32_t(marks >> 32 * half); word;) {
        const int bit = 31 - __clz(word);
        word ^= 1u << bit;
        *--entry = uint16_t(threadIdx.x * kMarkedCols + 32 * half + bit);
      }
    }
    __syncwarp();
  }

  // Calls `visit(is_valid, col, bits)` on the warp's candidates in column order, 32 at a time. All lanes make
  // each call; those past the last candidate pass is_valid = false.
  template <typename Visit>
  FP4_DEVICE void for_each_candidate(Visit visit) const {
    const int first = warp_index() * kWarpCols;
    const int count = fits_list() ? candidate_count_ : smaller(cols_ - first, kWarpCols);
#pragma unroll 1
    for (int start = 0; start < count; start += kWarp) {
      const int i = start + lane_index();
      const bool is_valid = i < count;
      const uint32_t col = is_valid && fits_list() ? list_[i] : first + i;
      visit(is_valid, col, is_valid ? elements()[col] : 0);
    }
  }

  // One step of the radix selection. Counts the candidates in bins of 2^shift keys from each lower bound
  // upward, and raises the bound to the bin of the k-th largest key. The top bin also takes all keys past it.
  // Returns whether either side's key was in the top bin.
  FP4_DEVICE bool raise_lower_bounds(uint32_t (&lower_bounds)[kSides], int shift) const {
    for_each_candidate([&](bool is_valid, uint32_t, uint32_t bits) {
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        const uint32_t key = Keys<T>::of(bits, side);
        if (!is_valid || key < lower_bounds[side]) continue;
        const uint32_t digit = smaller<uint32_t>((key - lower_bounds[side]) >> shift, kBins - 1);
        atomicAdd(state_.histograms[side].bin(digit), 1u);
      }
    });
    __syncthreads();
#pragma unroll 1
    for (int side = warp_index(); side < kSides; side += warp_count()) {
      if (lane_index() == 0) state_.digits[side] = 0;
      state_.histograms[side].take(rank(side),
                                   [&](uint32_t digit, uint32_t) { state_.digits[side] = digit; });
    }
    __syncthreads();
    const uint32_t low = state_.digits[kLow], high = state_.digits[kHigh];
    lower_bounds[kLow] += low << shift;
    lower_bounds[kHigh] += high << shift;
    return larger(low, high) == kBins - 1;
  }

  const QuantizeArgs& args_;
  const int64_t row_;
  const int cols_, chunk_count_;
  RowState& state_;
  Chunk<T>* const chunks_;
  uint16_t* const list_;
  uint32_t candidate_count_ = 0;  // of this warp
};

// `kFastPath` requires `is_copyable` and `has_default_codes`. Leaving the general paths out saves registers,
// so an SM holds three rows instead of two, which hide each other's barriers.
template <typename T, bool kFastPath>
struct QuantizeRow {
  static constexpr int kThreads = kMaxRowThreads, kResident = kFastPath ? 3 : 2;
  QuantizeArgs args;
  OperandTable base_table;
  WarpRanks warp_ranks;
  bool default_codes;

  FP4_DEVICE void operator()(Block block) const {
    Row<T> row(args, block.index);
    const Packed& out = args.out;
    row.template load<kFastPath>();
    const float unclamped_amax = row.scan(warp_ranks);
    float amax = unclamped_amax, low = 0.f, high = 0.f;
    uint32_t outliers = 0;
    if (row.clamps() && is_finite(unclamped_amax)) {
      const Bounds bounds = row.find_bounds();
      outliers = row.remove_outliers(bounds);
      low = value_of<T>(bounds.bits[kLow]);
      high = value_of<T>(bounds.bits[kHigh]);
      amax = larger(magnitude(low), magnitude(high));
    }
    const Format format = kFastPath ? Format::e2m1 : out.format;
    const Scale scale = group_scale(amax, minifloat(format).max, args.scaling);
    const float folded =
        out.outliers.folded_scales ? folded_scale(scale.stored, unclamped_amax) : scale.stored;
    const int64_t group = block.index;
    if (threadIdx.x == 0) {
      scale_of(out, group) = scale.stored;
      if (out.outliers.bounds) {
        bounds_of(out, group)[0] = low;
        bounds_of(out, group)[1] = high;
      }
      if (out.outliers.folded_scales) folded_scale_of(out, group) = folded;
      if (args.untransposed.scales) args.untransposed.scales[group] = folded;
    }
    if (outliers < out.outliers.capacity) row.slots().template clear_from<T>(outliers);
    const OperandTable table = base_table.for_row(format, scale.stored, folded);
    if (kFastPath || default_codes) {
      row.encode_default(scale, table);
    } else {
      row.encode(scale, table);
    }
    if (args.untransposed.out.data && out.outliers.folded_scales) {
      row.fold_outliers(format, {low, high, scale.stored, folded}, outliers);
    }
  }
};

}  // namespace

bool fits_shared_memory(const Source& source) {
  return source.cols * size_of(staged_dtype(source)) <= kMaxRowBytes;
}

void quantize_rows(const Context& context, const QuantizeArgs& args) {
  const int chunks = row_chunks(args.source.cols);
  // 64 values a thread, or fewer if k is large: the threshold is tight only with well over k maxima.
  const int64_t threads_for_rank = smaller<int64_t>(larger(args.below, args.above) * 3 / 2, chunks);
  const int64_t threads = larger(ceil_div(chunks, kMarkedChunks), threads_for_rank);
  const int warps = int(smaller<int64_t>(ceil_div(larger<int64_t>(threads, 1), kWarp), kMaxRowWarps));
  const WarpRanks warp_ranks{uint32_t(ceil_div(args.below + 1, warps)),
                             uint32_t(ceil_div(args.above + 1, warps))};
  const size_t list_bytes = ceil_div(args.source.cols, kWarpCols) * sizeof(CandidateList);
  const bool default_codes = has_default_codes(args);
  with_float_type(staged_dtype(args.source), [&](auto element) {
    using T = decltype(element);
    const Grid grid{args.source.rows, warps * kWarp,
                    sizeof(RowState) + chunks * sizeof(Chunk<T>) + list_bytes};
    const OperandTable table = OperandTable::base(args.out);
    if constexpr (sizeof(T) == 2) {
      if (default_codes && is_copyable(args.source))
        return launch(context, grid, QuantizeRow<T, true>{args, table, warp_ranks, default_codes});
    }
    launch(context, grid, QuantizeRow<T, false>{args, table, warp_ranks, default_codes});
  });
}

}  // namespace fp4::gpu
