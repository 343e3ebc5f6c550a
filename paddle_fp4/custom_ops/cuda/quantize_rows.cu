// Quantization by token from one read: bounds, outliers, codes and the folded operand. A block holds a
// row in shared memory.
//
// The k-th largest value is found exactly, without visiting the whole row once a digit:
//  1. Each thread keeps two maxima. Each of W warps finds a value that ceil(k / W) of its maxima reach,
//     and the least of those is a cut that k values reach.
//  2. The values strictly past the cut are the candidates, about 1.5 k of them. Ties add none. Each warp
//     lists those of 2048 neighbouring columns in order, and so the outliers are stored in column order.
//  3. A histogram of the 256 keys that follow the cut nearly always holds the k-th candidate. If not, a
//     radix selection goes on from there. With fewer than k candidates, the cut itself is the answer.
// The low side is the same.
#include "operand.cuh"
#include "outliers.cuh"
#include "pairs.cuh"
#include "radix.cuh"

namespace fp4::gpu {
namespace {

constexpr int kMaxRowBytes = 64 << 10;
constexpr int kMaxRowThreads = 512, kMaxRowWarps = kMaxRowThreads / kWarp;

// A thread marks the candidates among 64 columns. A warp whose list overflows visits all its columns.
constexpr int kMarkedChunks = 8, kMarkedCols = kMarkedChunks * kChunk, kWarpCols = kWarp * kMarkedCols;
using CandidateList = uint16_t[kWarpCols / 8];
static_assert(kMaxRowWarps * kWarpCols * sizeof(bf16) >= kMaxRowBytes);

// In shared memory the row follows this, and then the warps' lists.
struct RowState {
  Histogram<uint32_t> histograms[kSides];
  uint32_t digits[kSides];
  uint32_t warp_amaxes[kMaxRowWarps], warp_cuts[kSides][kMaxRowWarps], warp_outliers[kMaxRowWarps];
};

FP4_INLINE int row_chunks(uint32_t cols) { return int(round_up(cols, kOperandAlignment) / kChunk); }

// Whether the codes are the default recipe's, in whole aligned chunks.
bool has_usual_codes(const QuantizeArgs& args) {
  return args.out.format == Format::e2m1 && args.rounding == Rounding::nearest_even &&
         args.out.cols % kOperandAlignment == 0 && args.out.codes && is_aligned(args.out.codes, 4) &&
         is_aligned(args.straight.out.data, 8);
}

// How many of its maxima each warp brings to a cut.
struct Shares {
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
    kCopies ? start_copying_row<T>(args_.source, row_, chunks_, chunk_count_)
            : start_loading_row<T>(args_.source, row_, chunks_, chunk_count_);
    for (int side = warp_index(); side < kSides; side += warp_count()) {
      state_.histograms[side].bins[lane_index()] = {};
    }
    finish_staging();
  }

  FP4_DEVICE bool clamps() const { return args_.below + args_.above > 0; }

  // Returns the largest magnitude, and leaves each warp's cuts for `find_bounds`.
  FP4_DEVICE float scan(Shares shares) const {
    // The zeros that pad the row must not count as its values, so a partial chunk gives no maximum.
    const int whole = cols_ / kChunk;
    uint32_t keys[kSides][2] = {}, amax_bits = 0;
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
      }
      amax_bits = larger(amax_bits_of(least), amax_bits_of(most));
    }
    if (whole * kChunk + int(threadIdx.x) < cols_) {
      amax_bits = larger(amax_bits, magnitude_bits(value_of<T>(elements()[whole * kChunk + threadIdx.x])));
    }
#pragma unroll
    for (int side = 0; side < kSides && clamps(); ++side) {
      const uint32_t cut = warp_cut(keys[side], side == kLow ? shares.low : shares.high);
      if (lane_index() == 0) state_.warp_cuts[side][warp_index()] = cut;
    }
    return from_bits(block_max(amax_bits, state_.warp_amaxes));
  }

  // For a finite row.
  FP4_DEVICE Bounds find_bounds() {
    // The least that each side's key can be.
    uint32_t floors[kSides];
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      // A warp with too few values gives key 0, which as a value would be a NaN.
      const uint32_t infinity = pack<T>(Values{{from_bits(kInfinityBits)}}).words[0];
      const uint32_t cut = state_.warp_cuts[side][smaller(lane_index(), warp_count() - 1)];
      floors[side] = larger(__reduce_min_sync(kAllLanes, cut), Keys<T>::of(infinity, kLow));
    }
    list_candidates(mark_outside(Pair<T>::twice(Keys<T>::bits_of(floors[kLow], kLow)),
                                 Pair<T>::twice(Keys<T>::bits_of(floors[kHigh], kHigh))));

    // 256 keys of fp32 span too little to be worth a try.
    constexpr int kTopShift = Keys<T>::kBits - kDigitBits;
    bool is_a_try = sizeof(T) == 2;
    for (int shift = is_a_try ? 0 : kTopShift; shift >= 0; is_a_try = false) {
      const bool reached_top = raise_floors(floors, shift);
      shift = is_a_try && reached_top ? kTopShift : shift - kDigitBits;
    }
    return {{Keys<T>::bound_bits(floors[kLow], kLow), Keys<T>::bound_bits(floors[kHigh], kHigh)}};
  }

  // Stores the outliers and returns their count. Clamps the row in place, so that `encode` compares nothing.
  FP4_DEVICE uint32_t remove_outliers(Bounds bounds) const {
    const float low = value_of<T>(bounds.bits[kLow]), high = value_of<T>(bounds.bits[kHigh]);
    const auto is_outside = [&](uint32_t bits) {
      return value_of<T>(bits) < low || value_of<T>(bits) > high;
    };
    uint32_t count = 0;
    for_each_candidate([&](bool exists, uint32_t, uint32_t bits) { count += exists && is_outside(bits); });
    const BlockSums found = sum_over_warps(__reduce_add_sync(kAllLanes, count), state_.warp_outliers);
    const Slots stored = slots();
    uint32_t next = found.before;
    for_each_candidate([&](bool exists, uint32_t col, uint32_t bits) {
      const uint32_t lanes = __ballot_sync(kAllLanes, exists && is_outside(bits));
      if (exists && is_outside(bits)) {
        elements()[col] = Bits<sizeof(T)>(value_of<T>(bits) < low ? bounds.bits[kLow] : bounds.bits[kHigh]);
        const uint32_t slot = next + __popc(lanes & ((1u << lane_index()) - 1));
        if (args_.out.outliers.capacity) stored.store<T>(slot, col, bits);
      }
      next += __popc(lanes);
    });
    __syncthreads();
    return found.total;
  }

  // Only the size of the values' dtype matters here.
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
      if (!args_.straight.out.data) continue;
      store_words(operand() + col, is_four_bit(args_.out.format) ? table(codes.words[0]) : codes, kChunk);
    }
  }

  // The same for `has_usual_codes`, with every decision and bounds check taken out.
  FP4_DEVICE void encode_usual(Scale scale, OperandTable table) const {
    uint32_t* const codes = reinterpret_cast<uint32_t*>(codes_of(args_.out, row_));
    Codes* const bytes = reinterpret_cast<Codes*>(operand());
    const bool has_operand = args_.straight.out.data;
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
      const UsualCodes<T> own(chunks_[i], scale.multiplier);
      codes[i] = own.nibbles();
      if (has_operand) bytes[i] = own.operand(table);
    }
  }

  // Reads back what the block has just written.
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
    return static_cast<uint8_t*>(args_.straight.out.data) + row_ * args_.straight.stride;
  }

  // A key that at least `share` of the warp's 64 reach, and only a few more unless they tie.
  static FP4_DEVICE uint32_t warp_cut(const uint32_t (&keys)[2], uint32_t share) {
    constexpr uint32_t kSlack = 3;
    if (share > 2 * kWarp) return 0;
    uint32_t low = __reduce_min_sync(kAllLanes, smaller(keys[0], keys[1]));
    uint32_t high = __reduce_max_sync(kAllLanes, larger(keys[0], keys[1]));
    while (low < high) {
      const uint32_t middle = high - (high - low) / 2;
      const uint32_t reached =
          __reduce_add_sync(kAllLanes, uint32_t(keys[0] >= middle) + (keys[1] >= middle));
      if (reached - share <= kSlack) return middle;
      reached > share ? low = middle : high = middle - 1;
    }
    return low;
  }

  // A bit for each of the thread's columns. Lanes take their chunks in different orders, to meet different
  // banks.
  FP4_DEVICE uint64_t mark_outside(Pair<T> low, Pair<T> high) const {
    const uint32_t order = threadIdx.x % kMarkedChunks, first = threadIdx.x * kMarkedChunks;
    // Two chunks a word: their even columns' bits in its low half, and their odd ones' in the high half.
    uint32_t words[kMarkedChunks / 2] = {};
#pragma unroll
    for (int i = 0; i < kMarkedChunks; ++i) {
      const Chunk<T> chunk = chunks_[smaller<uint32_t>((first | order) ^ i, chunk_count_ - 1)];
#pragma unroll
      for (int pair = 0; pair < kChunk / 2; ++pair) {
        words[i / 2] |= Pair<T>::of(chunk, pair).outside(low, high) & 0x20001u << (i % 2 * kChunk + 2 * pair);
      }
    }
    const auto join = [](uint32_t a, uint32_t b) {
      return __byte_perm(a, b, 0x5410) | __byte_perm(a, b, 0x7632);
    };
    const uint32_t left = join(words[0], words[1]), right = join(words[2], words[3]), flip = order * 0x1111;
    const uint64_t marks =
        __byte_perm(left, right, 0x3210 ^ flip) | uint64_t(__byte_perm(left, right, 0x7654 ^ flip)) << 32;
    const int count = cols_ - int(first) * kChunk;
    return count >= kMarkedCols ? marks : marks & ((uint64_t(1) << larger(count, 0)) - 1);
  }

  FP4_DEVICE bool is_listed() const { return candidates_ <= sizeof(CandidateList) / sizeof(uint16_t); }

  FP4_DEVICE void list_candidates(uint64_t marks) {
    const uint32_t through = sum_through_lane<uint32_t>(__popcll(marks));
    candidates_ = __shfl_sync(kAllLanes, through, kWarp - 1);
    if (!is_listed()) return;
    // From the last, since the hardware finds a word's highest bit.
    uint16_t* entry = list_ + through;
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

  // The warp's candidates in column order, one for each lane at a time. The last lanes may have none.
  template <typename Visit>
  FP4_DEVICE void for_each_candidate(Visit visit) const {
    const int first = warp_index() * kWarpCols;
    const int count = is_listed() ? candidates_ : smaller(cols_ - first, kWarpCols);
#pragma unroll 1
    for (int start = 0; start < count; start += kWarp) {
      const int i = start + lane_index();
      const bool exists = i < count;
      const uint32_t col = exists && is_listed() ? list_[i] : first + i;
      visit(exists, col, exists ? elements()[col] : 0);
    }
  }

  // Counts the candidates in bins of 2^shift keys above each floor, and raises the floor to the wanted
  // key's bin. The top bin also takes all keys past it. Returns whether either side's key lay there.
  FP4_DEVICE bool raise_floors(uint32_t (&floors)[kSides], int shift) const {
    for_each_candidate([&](bool exists, uint32_t, uint32_t bits) {
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        const uint32_t key = Keys<T>::of(bits, side);
        if (!exists || key < floors[side]) continue;
        atomicAdd(state_.histograms[side].bin(smaller<uint32_t>((key - floors[side]) >> shift, kBins - 1)),
                  1u);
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
    floors[kLow] += low << shift, floors[kHigh] += high << shift;
    return larger(low, high) == kBins - 1;
  }

  const QuantizeArgs& args_;
  const int64_t row_;
  const int cols_, chunk_count_;
  RowState& state_;
  Chunk<T>* const chunks_;
  uint16_t* const list_;
  uint32_t candidates_ = 0;  // of this warp
};

// `kPlain` promises a copyable source and the usual codes. The other paths need more registers, and without
// them half as many rows again are in flight to hide each other's barriers.
template <typename T, bool kPlain>
struct QuantizeRow {
  static constexpr int kThreads = kMaxRowThreads, kResident = kPlain ? 3 : 2;
  QuantizeArgs args;
  OperandTable usual_table;
  Shares shares;
  bool usual_codes;

  FP4_DEVICE void operator()(Block block) const {
    Row<T> row(args, block.index);
    const Packed& out = args.out;
    row.template load<kPlain>();
    const float unclamped_amax = row.scan(shares);
    float amax = unclamped_amax, low = 0.f, high = 0.f;
    uint32_t outliers = 0;
    if (row.clamps() && is_finite(unclamped_amax)) {
      const Bounds bounds = row.find_bounds();
      outliers = row.remove_outliers(bounds);
      low = value_of<T>(bounds.bits[kLow]);
      high = value_of<T>(bounds.bits[kHigh]);
      amax = larger(magnitude(low), magnitude(high));
    }
    const Format format = kPlain ? Format::e2m1 : out.format;
    const Scale scale = group_scale(amax, minifloat(format).max, args.scaling);
    const float folded =
        out.outliers.folded_scales ? folded_scale(scale.stored, unclamped_amax) : scale.stored;
    const int64_t group = block.index;
    if (threadIdx.x == 0) {
      scale_of(out, group) = scale.stored;
      if (out.outliers.bounds) bounds_of(out, group)[0] = low, bounds_of(out, group)[1] = high;
      if (out.outliers.folded_scales) folded_scale_of(out, group) = folded;
      if (args.straight.scales) args.straight.scales[group] = folded;
    }
    if (outliers < out.outliers.capacity) row.slots().template clear_from<T>(outliers);
    const OperandTable table = usual_table.for_row(format, scale.stored, folded);
    kPlain || usual_codes ? row.encode_usual(scale, table) : row.encode(scale, table);
    if (args.straight.out.data && out.outliers.folded_scales) {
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
  // 64 values a thread, or fewer where the cut would otherwise lie too deep among the maxima.
  const int64_t wanted = larger(ceil_div(chunks, kMarkedChunks),
                                smaller<int64_t>(larger(args.below, args.above) * 3 / 2, chunks));
  const int warps = int(smaller<int64_t>(ceil_div(larger<int64_t>(wanted, 1), kWarp), kMaxRowWarps));
  const Shares shares{uint32_t(ceil_div(args.below + 1, warps)), uint32_t(ceil_div(args.above + 1, warps))};
  const size_t lists = ceil_div(args.source.cols, kWarpCols) * sizeof(CandidateList);
  const bool usual_codes = has_usual_codes(args);
  with_float_type(staged_dtype(args.source), [&](auto element) {
    using T = decltype(element);
    const Grid grid{args.source.rows, warps * kWarp, sizeof(RowState) + chunks * sizeof(Chunk<T>) + lists};
    const OperandTable table = OperandTable::usual(args.out);
    if constexpr (sizeof(T) == 2) {
      if (usual_codes && is_copyable(args.source))
        return launch(context, grid, QuantizeRow<T, true>{args, table, shares, usual_codes});
    }
    launch(context, grid, QuantizeRow<T, false>{args, table, shares, usual_codes});
  });
}

}  // namespace fp4::gpu
