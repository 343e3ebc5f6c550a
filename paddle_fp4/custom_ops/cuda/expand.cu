// Packed codes to values or to a GEMM operand. The dense part comes first; then the outliers overwrite
// their places.
#include "outliers.cuh"
#include "tile.cuh"

namespace fp4::gpu {
namespace {

// The codes of `kChunks` chunks from (row, col), with zeros outside the matrix. 4-bit codes fill half.
template <int kChunks>
FP4_DEVICE Words<2 * kChunks> load_codes(const Packed& in, int64_t row, int64_t col) {
  if (row >= in.rows) return {};
  const int64_t width = code_bytes(in.format, in.cols);
  const uint8_t* line = in.codes + row * width;
  if (!is_four_bit(in.format))
    return load_words<2 * kChunks>(line + col, count_before(width, col, 8 * kChunks));
  const auto nibbles = load_words<kChunks>(line + (col >> 1), count_before(width, col >> 1, 4 * kChunks));
  Words<2 * kChunks> out{};
#pragma unroll
  for (int i = 0; i < kChunks; ++i) out.words[i] = nibbles.words[i];
  return out;
}

class ByteTile {
 public:
  static constexpr int kRows = 128, kThreads = kRows / kChunk * kTileChunks;

  FP4_DEVICE Codes& at(int row, int chunk) { return chunks_[row][chunk ^ (row / kChunk)]; }

  FP4_DEVICE void store_transposed(Position origin, uint8_t* out, int64_t cols, int64_t stride) {
    const PatchIndex index = PatchIndex::along_columns<kRows>();
    Codes rows[kChunk], columns[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) rows[i] = at(index.down * kChunk + i, index.across);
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
    const Position at = index.from(origin);
    const int count = count_before(stride, at.row), height = count_before(cols, at.col);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i < height) store_words(out + (at.col + i) * stride + at.row, columns[i], count);
    }
  }

 private:
  Codes chunks_[kRows][kTileChunks];
};

// An FP8 operand never becomes floats on the way: 4-bit codes go through a table, and FP8 is copied.
__global__ void __launch_bounds__(ByteTile::kThreads, 5)
    expand_bytes(const ExpandArgs args, const OperandTable usual_table, const Tiling tiling) {
  constexpr int kAcross = kTileChunks / 2, kDown = ByteTile::kThreads / kAcross,
                kTurns = ByteTile::kRows / kDown;
  const Packed& in = args.in;
  uint8_t* const out = static_cast<uint8_t*>(args.out.data);
  const Position origin = tiling.origin(blockIdx.x);
  const int first_row = threadIdx.x / kAcross, chunk = threadIdx.x % kAcross * 2;
  const int64_t col = origin.col + chunk * kChunk;

  Words<4> codes[kTurns];
  float scales[kTurns], folded[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int64_t row = origin.row + first_row + turn * kDown;
    const bool folds = in.outliers.folded_scales && row < in.rows;
    codes[turn] = load_codes<2>(in, row, col);
    scales[turn] = folds ? static_cast<const float*>(in.scales)[row] : 0.f;
    folded[turn] = folds ? in.outliers.folded_scales[row] : 0.f;
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const uint32_t* words = codes[turn].words;
    Codes left{{words[0], words[1]}}, right{{words[2], words[3]}};
    if (is_four_bit(in.format)) {
      const OperandTable table = usual_table.for_row(in.format, scales[turn], folded[turn]);
      left = table(words[0]);
      right = table(words[1]);
    }
    const int row = first_row + turn * kDown;
    if (args.transpose) {
      shared<ByteTile>().at(row, chunk) = left;
      shared<ByteTile>().at(row, chunk + 1) = right;
    } else if (origin.row + row < in.rows) {
      store_words(out + (origin.row + row) * args.stride + col,
                  Words<4>{{left.words[0], left.words[1], right.words[0], right.words[1]}},
                  count_before(args.stride, col, 2 * kChunk));
    }
  }
  if (!args.transpose) return;
  __syncthreads();
  shared<ByteTile>().store_transposed(origin, out, in.cols, args.stride);
}

// Scales may be null here, for `gemm`, which widens its FP8 operands through this kernel.
FP4_DEVICE Factors group_scales(const Packed& in) {
  return {static_cast<const float*>(in.scales), in.granularity != Granularity::tensor};
}

// The scale that a chunk's values share: all but a channel's.
FP4_DEVICE float chunk_scale(const Packed& in, int64_t row, int64_t col) {
  if (!is_block(in.format)) return in.granularity == Granularity::channel ? 1.f : group_scales(in)[row];
  const int shift = in.format == Format::mxfp4 ? 5 : 4;
  const int64_t line = in.granularity == Granularity::tile ? row >> 4 : row,
                width = ((in.cols - 1) >> shift) + 1;
  return block_scale_value(in.format, static_cast<const uint8_t*>(in.scales)[line * width + (col >> shift)]);
}

template <Format kFormat>
FP4_DEVICE Values decode_as(const Codes& codes) {
  constexpr int kBits = is_four_bit(kFormat) ? 4 : 8, kPerWord = 32 / kBits;
  Values out;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    out[i] =
        decode(minifloat(kFormat), codes.words[i / kPerWord] >> i % kPerWord * kBits & ((1 << kBits) - 1));
  }
  return out;
}

FP4_DEVICE Values decode_chunk(Format format, const Codes& codes) {
  if (format == Format::e4m3) return decode_as<Format::e4m3>(codes);
  if (format == Format::e5m2) return decode_as<Format::e5m2>(codes);
  return format == Format::e1m2 ? decode_as<Format::e1m2>(codes) : decode_as<Format::e2m1>(codes);
}

__global__ void __launch_bounds__(Tile<float>::kThreads)
    expand_floats(const ExpandArgs args, const Tiling tiling) {
  const Packed& in = args.in;
  const Position origin = tiling.origin(blockIdx.x);
  const PatchIndex index = PatchIndex::along_rows();
  const Position at = index.from(origin);
  const bool as_values = args.expansion == Expansion::values;
  const Factors tensor_scales{as_values ? in.tensor_scale : nullptr, in.tensor_scale_stride};
  const float limit = as_values ? largest_value(args.out.dtype) : from_bits(kInfinityBits);
  const Values column_scales =
      load_factors(in.granularity == Granularity::channel ? group_scales(in) : Factors{}, at.col, in.cols);
  const int rows = count_before(in.rows, at.row), cols = count_before(in.cols, at.col);

#pragma unroll 2
  for (int i = 0; i < kChunk; ++i) {
    const int64_t row = at.row + i;
    Values values{};
    if (i < rows && cols > 0) {
      const Codes codes = load_codes<1>(in, row, at.col);
      const float scale = chunk_scale(in, row, at.col), tensor_scale = tensor_scales[row];
      values = decode_chunk(in.format, codes);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        values[j] =
            j < cols ? clamp(values[j] * (scale * column_scales[j]) * tensor_scale, -limit, limit) : 0.f;
      }
    }
    if (args.transpose) {
      shared<Tile<float>>().at(index.down * kChunk + i, index.across) = pack<float>(values);
    } else if (i < rows) {
      store_values(args.out, row * args.stride + at.col, values, count_before(args.stride, at.col));
    }
  }
  if (!args.transpose) return;
  __syncthreads();
  shared<Tile<float>>().store_transposed(origin, args.out, in.cols, args.stride);
}

__global__ void restore_outliers(const ExpandArgs args, int64_t slots) {
  const Packed& in = args.in;
  // Backwards, to begin with the rows that are still in L2.
  const int64_t slot = slots - 1 - item_index();
  const int64_t index = slot < 0 ? -1 : load_index(in.outliers, slot);
  if (index < 0) return;
  const int64_t group = slot / in.outliers.capacity;
  Position at{group, index};
  if (in.granularity == Granularity::channel) at = {index, group};
  if (in.granularity == Granularity::tensor) at = {index / in.cols, index % in.cols};
  // A buffer that came from a file may hold any index.
  if (at.row >= in.rows || at.col >= in.cols) return;
  const int64_t place = args.transpose ? at.col * args.stride + at.row : at.row * args.stride + at.col;
  if (args.expansion == Expansion::operand) {
    static_cast<uint8_t*>(args.out.data)[place] = folded_byte(in, at.row, at.col, slot);
    return;
  }
  const float value =
      decode_at(in, at.row, at.col) * group_scales(in)[group] + load_residual(in.outliers, group, slot);
  const float limit = largest_value(args.out.dtype);
  store_values(args.out, place, Values{{clamp(value, -limit, limit)}}, 1);
}

}  // namespace

void expand(const Context& context, const ExpandArgs& args) {
  const Packed& in = args.in;
  if (in.rows == 0 || in.cols == 0) return;
  const int64_t rows = args.transpose ? args.stride : in.rows, cols = args.transpose ? in.cols : args.stride;
  if (size_of(args.out.dtype) == 1) {
    const Tiling tiling(rows, cols, ByteTile::kRows);
    launch(context, {tiling.count(), ByteTile::kThreads, args.transpose ? sizeof(ByteTile) : 0}, expand_bytes,
           args, OperandTable::usual(in), tiling);
  } else {
    const Tiling tiling(rows, cols, Tile<float>::kRows);
    launch(context, {tiling.count(), Tile<float>::kThreads, args.transpose ? sizeof(Tile<float>) : 0},
           expand_floats, args, tiling);
  }
  const int64_t slots = group_count(in) * in.outliers.capacity;
  launch(context, grid_over(slots), restore_outliers, args, slots);
}

}  // namespace fp4::gpu
