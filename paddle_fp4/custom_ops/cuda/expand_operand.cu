// Expands packed codes to an FP8 GEMM operand without going through floats: 4-bit codes go through a lookup
// table, and FP8 codes are copied. Each tile folds its outliers in while it is in shared memory, so there are
// no scattered writes to global memory. A small kernel runs first, to find what a tile needs to know about
// the whole of each row.
#include "operand.cuh"
#include "outliers.cuh"

namespace fp4::gpu {
namespace {

// What that first kernel finds.
struct RowSummary {
  // [rows, tiles across + 1]: the slot at which each tile's outliers start, or kUnordered.
  int32_t* starts;
  // mxfp4's largest block scale: of each row, or if transposed of each column of blocks.
  uint8_t* largest;
};

// For a row whose outliers are not in column order, as in tensors that earlier releases stored.
constexpr int32_t kUnordered = -1;

class ByteTile {
 public:
  static constexpr int kRows = 128, kCols = 256, kChunks = kCols / kChunk, kThreads = 256;
  // A thread fills runs of 32 columns, which is a block of mxfp4.
  static constexpr int kRunChunks = 4, kAcross = kChunks / kRunChunks, kDown = kThreads / kAcross;

  // Swizzled, to avoid bank conflicts along runs, along a row and down a column of patches.
  FP4_DEVICE Codes& at(int row, int chunk) {
    return chunks_[row][chunk ^ row / 8 ^ chunk / 16 ^ row % 2 * 2];
  }
  FP4_DEVICE uint8_t& byte(int row, int col) {
    return reinterpret_cast<uint8_t*>(&at(row, col / kChunk))[col % kChunk];
  }

  FP4_DEVICE void store(const ExpandArgs& args, Origin origin) {
#pragma unroll
    for (int first = 0; first < kRows / kChunk * kChunks; first += kThreads) {
      constexpr int kPatchesDown = kRows / kChunk;
      const int patch = first + threadIdx.x;
      const PatchIndex index = args.transpose ? PatchIndex{patch % kPatchesDown, patch / kPatchesDown}
                                              : PatchIndex{patch / kChunks, patch % kChunks};
      const Position to = index.from(origin);
      Codes rows[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) rows[i] = at(index.down * kChunk + i, index.across);
      if (args.transpose) {
        store_transposed_bytes(rows, to, args.out.data, args.in.cols, args.stride);
      } else {
        store_rows(static_cast<uint8_t*>(args.out.data) + to.row * args.stride + to.col, args.stride, rows,
                   count_before(args.in.rows, to.row), count_before(args.stride, to.col));
      }
    }
  }

 private:
  Codes chunks_[kRows][kChunks];
};

FP4_INLINE int64_t starts_per_row(const Packed& in) { return ceil_div(in.cols, ByteTile::kCols) + 1; }

// The outliers of one of a tile's rows, which two threads share.
class TileOutliers {
 public:
  // Starts the loads, so that they are in flight together with those of the codes.
  FP4_DEVICE TileOutliers(const Packed& in, const int32_t* starts, Origin origin)
      : in_(in),
        row_(origin.row + threadIdx.x / kThreadsPerRow),
        first_col_(uint32_t(origin.col)),
        slots_(in, row_) {
    if (!starts || row_ >= in.rows) return;
    starts += row_ * starts_per_row(in) + origin.col / ByteTile::kCols;
    const int32_t start = starts[0], end = starts[1];
    fold_ = RowFold::of(in, row_);
    first_ = larger(start, 0) + threadIdx.x % kThreadsPerRow;
    end_ = start == kUnordered ? int32_t(in.outliers.capacity) : end;
#pragma unroll
    for (int i = 0; i < kPrefetched; ++i) {
      const int slot = first_ + i * kThreadsPerRow;
      if (slot < end_) {
        columns_[i] = slots_.column(slot);
        values_[i] = slots_.value_bits(slot);
      }
    }
  }

  FP4_DEVICE void place(ByteTile& tile) {
#pragma unroll 1
    for (int slot = first_; slot < end_; slot += kThreadsPerRow) {
      const uint32_t column = columns_[0], bits = values_[0];
#pragma unroll
      for (int i = 1; i < kPrefetched; ++i) {
        columns_[i - 1] = columns_[i];
        values_[i - 1] = values_[i];
      }
      if (const int ahead = slot + kPrefetched * kThreadsPerRow; ahead < end_) {
        columns_[kPrefetched - 1] = slots_.column(ahead);
        values_[kPrefetched - 1] = slots_.value_bits(ahead);
      }
      // A buffer that came from a file may hold any index.
      if (column - first_col_ >= ByteTile::kCols || column >= in_.cols) continue;
      uint8_t& byte = tile.byte(threadIdx.x / kThreadsPerRow, int(column - first_col_));
      // The tile holds the code exactly, unless the row's scale was widened.
      const float code_value = fold_.folded > fold_.scale
                                   ? decode_at(in_.format, codes_of(in_, row_), column)
                                   : decode(minifloat(Format::e4m3), byte) * kFoldFactor;
      byte = fold_(code_value, slots_.value_from(bits));
    }
  }

 private:
  // With 1% clamped at each end, most threads have no more outliers than they prefetch.
  static constexpr int kThreadsPerRow = ByteTile::kThreads / ByteTile::kRows, kPrefetched = 4;

  const Packed& in_;
  const int64_t row_;
  const uint32_t first_col_;
  const Slots slots_;
  RowFold fold_{};
  int first_ = 0, end_ = 0;
  uint32_t columns_[kPrefetched] = {}, values_[kPrefetched] = {};
};

// The two scales that decide the lookup table of a run of 4-bit codes. For mxfp4: the block's scale and the
// largest in its row of the operand. Otherwise: the bits of the row's scale and of its folded scale.
struct RunScales {
  uint32_t code_scale, operand_scale;

  static FP4_DEVICE RunScales load(const ExpandArgs& args, const RowSummary& summary, int64_t row,
                                   int64_t col) {
    const Packed& in = args.in;
    if (row >= in.rows || col >= in.cols) return {};
    if (summary.largest) {
      return {block_scales_of(in, row)[col >> 5], summary.largest[args.transpose ? col >> 5 : row]};
    }
    if (!in.outliers.folded_scales) return {};
    return {to_bits(scale_of(in, row)), to_bits(folded_scale_of(in, row))};
  }

  FP4_DEVICE OperandTable table(const ExpandArgs& args, OperandTable base) const {
    const Format format = args.in.format;
    return format == Format::mxfp4 ? OperandTable::for_mxfp4(code_scale, operand_scale, args.out.dtype)
                                   : base.for_row(format, from_bits(code_scale), from_bits(operand_scale));
  }
};

template <bool kFourBit>
struct ExpandBytes {
  static constexpr int kThreads = ByteTile::kThreads, kResident = 4;
  ExpandArgs args;
  RowSummary summary;
  OperandTable base_table;
  Tiling tiling;

  FP4_DEVICE void operator()(Block block) const {
    constexpr int kSteps = ByteTile::kRows / ByteTile::kDown, kRun = ByteTile::kRunChunks;
    ByteTile& tile = shared<ByteTile>();
    const Origin origin = tiling.origin(block.index);
    const int first_row = threadIdx.x / ByteTile::kAcross, chunk = threadIdx.x % ByteTile::kAcross * kRun;
    const int64_t col = origin.col + chunk * kChunk;

    Words<kFourBit ? kRun : 2 * kRun> codes[kSteps];
    RunScales scales[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int64_t row = origin.row + first_row + step * ByteTile::kDown;
      codes[step] = load_codes<kRun, kFourBit>(args.in, row, col);
      scales[step] = kFourBit ? RunScales::load(args, summary, row, col) : RunScales{};
    }
    TileOutliers outliers(args.in, kFourBit ? summary.starts : nullptr, origin);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t* words = codes[step].words;
      const OperandTable table = kFourBit ? scales[step].table(args, base_table) : base_table;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        Codes& to = tile.at(first_row + step * ByteTile::kDown, chunk + i);
        if constexpr (kFourBit) {
          to = table(words[i]);
        } else {
          to = {{words[2 * i], words[2 * i + 1]}};
        }
      }
    }
    __syncthreads();
    if (kFourBit && summary.starts) {
      outliers.place(tile);
      __syncthreads();
    }
    tile.store(args, origin);
  }
};

// Called by a whole warp. Finds the first outlier slot of each tile in a row, by binary search.
FP4_DEVICE void find_starts(const Packed& in, int64_t row, int32_t* starts) {
  const Slots slots(in, row);
  const int capacity = int(in.outliers.capacity);
  bool descends = false;
  for (int slot = lane_index() + 1; slot < capacity; slot += kWarp) {
    descends |= slots.column(slot) < slots.column(slot - 1);
  }
  const bool is_ordered = !__ballot_sync(kAllLanes, descends);
  for (int tile = lane_index(); tile < starts_per_row(in); tile += kWarp) {
    int low = 0, high = capacity;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      const int64_t first_col = int64_t(tile) * ByteTile::kCols;
      if (slots.column(middle) < first_col) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    starts[tile] = is_ordered ? low : kUnordered;
  }
}

// The scale of one row of the operand. `largest` is the row's largest block scale, for mxfp4.
FP4_DEVICE float operand_row_scale(const ExpandArgs& args, const RowSummary& summary, int64_t row,
                                   uint32_t largest) {
  const Packed& in = args.in;
  if (summary.largest) return mxfp4_operand_scale(largest) * mxfp4_narrowing(args.out.dtype);
  if (in.tensor_scale) return in.tensor_scale[row * in.tensor_scale_stride];
  return in.outliers.folded_scales ? folded_scale_of(in, row) : scale_of(in, row);
}

// Fills the summary and the operand's scales, with a warp for each row.
struct MeasureRows {
  static constexpr int kThreads = 256, kResident = 0;
  ExpandArgs args;
  RowSummary summary;

  FP4_DEVICE void operator()(Block block) const {
    const Packed& in = args.in;
    const int64_t row = block.item() / kWarp;
    if (row >= in.rows) return;
    if (summary.starts) find_starts(in, row, summary.starts + row * starts_per_row(in));
    uint32_t largest = 0;
    if (summary.largest) {
      for (int64_t i = lane_index(); i < ceil_div(in.cols, 32); i += kWarp) {
        largest = larger<uint32_t>(largest, block_scales_of(in, row)[i]);
      }
      largest = __reduce_max_sync(kAllLanes, largest);
    }
    if (lane_index() != 0) return;
    if (summary.largest) summary.largest[row] = uint8_t(largest);
    if (args.scales) args.scales[row] = operand_row_scale(args, summary, row, largest);
  }
};

constexpr int kColumnThreads = 512, kBlocksAcross = 4;
using WarpLargest = uint32_t[kBlocksAcross][kColumnThreads / kWarp];

// The same for a transposed mxfp4 operand. A CUDA block takes a few columns of block scales, from top to
// bottom.
struct MeasureBlockColumns {
  static constexpr int kThreads = kColumnThreads, kResident = 0;
  ExpandArgs args;
  RowSummary summary;

  FP4_DEVICE void operator()(Block block) const {
    const Packed& in = args.in;
    WarpLargest& warp_largest = shared<WarpLargest>();
    const int64_t first = int64_t(block.index) * kBlocksAcross;
    const int64_t block_col = first + threadIdx.x % kBlocksAcross;
    uint32_t largest = 0;
    if (block_col * 32 < in.cols) {
#pragma unroll 8
      for (int64_t row = threadIdx.x / kBlocksAcross; row < in.rows; row += kColumnThreads / kBlocksAcross) {
        largest = larger<uint32_t>(largest, block_scales_of(in, row)[block_col]);
      }
    }
    largest = max_across<kBlocksAcross, kWarp>(largest);
    if (lane_index() < kBlocksAcross) warp_largest[lane_index()][warp_index()] = largest;
    __syncthreads();
    const int64_t col = first * 32 + threadIdx.x;
    if (warp_index() >= kBlocksAcross || col >= in.cols) return;
    largest = 0;
    for (const uint32_t part : warp_largest[warp_index()]) largest = larger(largest, part);
    if (lane_index() == 0) summary.largest[col / 32] = uint8_t(largest);
    if (args.scales) args.scales[col] = mxfp4_operand_scale(largest) * mxfp4_narrowing(args.out.dtype);
  }
};

}  // namespace

void expand_operand(const Context& context, const ExpandArgs& args) {
  const Packed& in = args.in;
  const bool is_mx = in.format == Format::mxfp4;
  const bool has_values = args.out.data && in.rows > 0 && in.cols > 0;
  if (!has_values && !args.scales) return;
  RowSummary summary{};
  if (has_values && in.outliers.capacity)
    summary.starts = context.scratch<int32_t>(in.rows * starts_per_row(in));
  if (is_mx) summary.largest = context.scratch<uint8_t>(1 + (args.transpose ? in.cols / 32 : in.rows));
  if (is_mx && args.transpose) {
    launch(context, {ceil_div(in.cols, 32 * kBlocksAcross), kColumnThreads, sizeof(WarpLargest)},
           MeasureBlockColumns{args, summary});
  } else if (is_mx || summary.starts || args.scales) {
    launch(context, grid_over(in.rows * kWarp), MeasureRows{args, summary});
  }
  if (!has_values) return;
  if (size_of(args.out.dtype) > 1) return expand_to_floats(context, args);
  const Tiling tiling(args.transpose ? args.stride : in.rows, args.transpose ? in.cols : args.stride,
                      ByteTile::kRows, ByteTile::kCols);
  const Grid grid{tiling.count(), ByteTile::kThreads, sizeof(ByteTile)};
  const OperandTable table = OperandTable::base(in);
  if (is_four_bit(in.format)) {
    launch(context, grid, ExpandBytes<true>{args, summary, table, tiling});
  } else {
    launch(context, grid, ExpandBytes<false>{args, summary, table, tiling});
  }
}

}  // namespace fp4::gpu
