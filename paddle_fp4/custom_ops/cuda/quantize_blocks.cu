// Quantizes to the block-scaled formats, MXFP4 and NVFP4, and writes their GEMM operands. A thread takes a
// run of 16 adjacent values in a row.
//
// That is also the width of the Hadamard transform, so the source is staged as it is stored, and each
// run is rotated in registers.
#include "amax.cuh"
#include "operand.cuh"
#include "operands.h"

namespace fp4::gpu {
namespace {

constexpr int kRun = 2 * kChunk;
// In a tile, a warp takes 16 rows, 4 at a time.
constexpr int kLanesAcross = kTileCols / kRun, kLanesDown = kWarp / kLanesAcross, kWarpRows = 16;

FP4_DEVICE int first_thread_row() { return warp_index() * kWarpRows + lane_index() / kLanesAcross; }
FP4_DEVICE int thread_run() { return lane_index() % kLanesAcross; }

Source unrotated(Source source) {
  if (source.transform == Transform::hadamard) {
    source.transform = Transform::none;
    source.cols = source.stored_cols;
  }
  return source;
}

struct Run {
  float values[kRun];

  template <typename T>
  static FP4_DEVICE Run of(Chunk<T> left, Chunk<T> right) {
    const Values halves[2] = {unpack<T>(left), unpack<T>(right)};
    return bit_cast<Run>(halves);
  }

  template <typename T>
  static FP4_DEVICE Run of(Tile<T>& tile, int row, const Source& source, int64_t col) {
    Run run = of<T>(tile.at(row, 2 * thread_run()), tile.at(row, 2 * thread_run() + 1));
    if (source.transform == Transform::hadamard) rotate(source, col, run.values);
    return run;
  }

  FP4_DEVICE uint32_t amax_bits(bool finite_only = false) const {
    uint32_t bits = 0;
#pragma unroll
    for (const float value : values) {
      bits = larger(bits, finite_only && !is_finite(value) ? 0 : magnitude_bits(value));
    }
    return bits;
  }

  // Stores the run's codes, and the scale if it is its block's first. It must start inside the matrix.
  FP4_DEVICE Words<2> encode(const Packed& out, const Encoder& encoder, BlockScale scale, int64_t row,
                             int64_t col) const {
    Words<2> codes{};
    if (scale.finite) {
      const uint32_t key = encoder.noise_key(row);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Values scaled;
#pragma unroll
        for (int i = 0; i < kChunk; ++i) scaled[i] = values[half * kChunk + i] * scale.multiplier;
        codes.words[half] = encoder.e2m1(scaled, key, col + half * kChunk);
      }
    }
    if (out.codes) {
      store_words(codes_of(out, row) + (col >> 1), codes, count_before((out.cols + 1) >> 1, col >> 1));
    }
    const bool is_mx = out.format == Format::mxfp4;
    const bool is_square = out.granularity == Granularity::tile;
    const bool starts_block = is_square ? (row & 15) == 0 : !is_mx || (col & 31) == 0;
    if (starts_block) {
      uint8_t* const scales = block_scales_of(out, is_square ? row >> 4 : row);
      scales[is_mx ? col >> 5 : col >> 4] = scale.byte;
    }
    return codes;
  }
};

// A code times its block's scale, which bf16 holds exactly. The padding after `count` values is zero.
FP4_DEVICE Chunk<bf16> nvfp4_operand(uint32_t nibbles, BlockScale scale, int count) {
  const __nv_bfloat162 factor = __float2bfloat162_rn(block_scale_value(Format::nvfp4, scale.byte));
  Chunk<bf16> out = widen_e2m1(nibbles);
#pragma unroll
  for (uint32_t& pair : out.words) pair = bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(pair), factor));
  if (!scale.finite) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) out.words[i / 2] &= i < count ? ~0u : 0xFFFF0000u >> i % 2 * 16;
  }
  return out;
}

// Writes operands only for nvfp4, because mxfp4's depend on the scales of a whole row.
template <typename T>
struct EncodeBlocks {
  static constexpr int kThreads = Tile<T>::kThreads, kResident = 4;
  QuantizeArgs args;
  Source stored;
  const float* tensor_amax;
  Tiling tiling;

  FP4_DEVICE void operator()(Block block) const {
    static_assert(Tile<T>::kThreads / kWarp * kWarpRows == Tile<T>::kRows);
    Tile<T>& tile = shared<Tile<T>>();
    const Packed& out = args.out;
    const Origin origin = tiling.origin(block.index);
    tile.start_loading(stored, origin);
    const bool is_mx = out.format == Format::mxfp4;
    const float tensor_scale = is_mx ? 1.f : nvfp4_tensor_scale(*tensor_amax, args.scaling);
    if (!is_mx && block.item() == 0) {
      *out.tensor_scale = tensor_scale;
      if (args.range.history) *args.range.next_history = running_amax(*args.range.history, *tensor_amax);
    }
    const Encoder encoder(args);
    finish_staging();

    const int64_t col = origin.col + thread_run() * kRun;
    uint32_t square_amax_bits = 0;
    if (out.granularity == Granularity::tile) {
#pragma unroll 1
      for (int i = 0; i < kWarpRows; i += kLanesDown) {
        square_amax_bits =
            larger(square_amax_bits, Run::of(tile, first_thread_row() + i, args.source, col).amax_bits());
      }
      square_amax_bits = max_across<kLanesAcross, kWarp>(square_amax_bits);
    }

#pragma unroll 1
    for (int i = 0; i < kWarpRows; i += kLanesDown) {
      const int tile_row = first_thread_row() + i;
      const Run run = Run::of(tile, tile_row, args.source, col);
      uint32_t amax_bits = larger(run.amax_bits(), square_amax_bits);
      if (is_mx) amax_bits = max_across<1, 2>(amax_bits);
      const int64_t row = origin.row + tile_row;
      if (row >= out.rows || col >= out.cols) continue;

      BlockScale scale = is_mx ? mxfp4_scale(from_bits(amax_bits), args.scaling)
                               : nvfp4_scale(from_bits(amax_bits), tensor_scale, args.scaling);
      if (args.scaling == Scaling::mse) scale = nvfp4_best_scale(run.values, scale, tensor_scale);
      const Words<2> codes = run.encode(out, encoder, scale, row, col);
      if (args.swizzled) args.swizzled[swizzled_index(row, col >> 4, out.cols)] = scale.byte;
      if (!args.untransposed.out.data && !args.transposed.out.data) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int count = count_before(out.cols, col + half * kChunk);
        tile.at(tile_row, 2 * thread_run() + half) =
            convert<T, bf16>(nvfp4_operand(codes.words[half], scale, count));
      }
    }
    // The operand has taken the source's place in the tile, and any of its dtypes holds it exactly.
    if (!args.untransposed.out.data && !args.transposed.out.data) return;
    __syncthreads();
    if (args.untransposed.out.data)
      tile.store(origin, args.untransposed.out, out.rows, args.untransposed.stride);
    if (args.transposed.out.data)
      tile.store_transposed(origin, args.transposed.out, out.cols, args.transposed.stride);
  }
};

template <typename T>
struct FindRotatedAmax {
  static constexpr int kThreads = Tile<T>::kThreads, kResident = 4;
  Source source, stored;
  AmaxOutputs outputs;
  Tiling tiling;

  FP4_DEVICE void operator()(Block block) const {
    MeasuredTile<T>& staged = shared<MeasuredTile<T>>();
    const Origin origin = tiling.origin(block.count - 1 - block.index);
    staged.tile.load(stored, origin);
    uint32_t amax_bits = 0;
#pragma unroll 1
    for (int i = 0; i < kWarpRows; i += kLanesDown) {
      const Run run = Run::of(staged.tile, first_thread_row() + i, source, origin.col + thread_run() * kRun);
      const uint32_t run_bits = run.amax_bits();
      const bool drops_non_finite = outputs.finite_only && run_bits >= kInfinityBits;
      amax_bits = larger(amax_bits, drops_non_finite ? run.amax_bits(true) : run_bits);
    }
    raise_tensor_amaxes(outputs, amax_bits, 0, staged.warp_amaxes);
  }
};

constexpr int kMaxRowThreads = 512;
using WarpAmaxes = uint32_t[kMaxRowThreads / kWarp];  // 64 bytes, so the row after it is aligned

// Whole blocks of 32, so that both lanes of a block have a run.
FP4_INLINE int mxfp4_row_runs(int64_t cols) { return 2 * int(ceil_div(cols, 32)); }

// mxfp4's codes and operand in one pass. A CUDA block holds a row, whose amax gives the operand's scale.
template <typename T>
struct EncodeMxfp4Row {
  static constexpr int kThreads = kMaxRowThreads, kResident = 2;
  QuantizeArgs args;

  FP4_DEVICE void operator()(Block block) const {
    const Packed& out = args.out;
    const int64_t row = block.index;
    const int runs = mxfp4_row_runs(out.cols);
    WarpAmaxes& warp_amaxes = shared<WarpAmaxes>();
    Chunk<T>* const chunks = reinterpret_cast<Chunk<T>*>(&warp_amaxes + 1);
    start_loading_row<T>(args.source, row, chunks, 2 * runs);
    const Encoder encoder(args);
    finish_staging();

    Pair<T> magnitudes = Pair<T>::twice(0);
    for (int i = threadIdx.x; i < 2 * runs; i += blockDim.x)
      magnitudes = chunk_max_abs(magnitudes, chunks[i]);
    const uint32_t largest =
        mxfp4_scale(from_bits(block_max(amax_bits_of(magnitudes), warp_amaxes)), args.scaling).byte;
    const DType dtype = args.untransposed.out.dtype;
    if (threadIdx.x == 0)
      args.untransposed.scales[row] = mxfp4_operand_scale(largest) * mxfp4_narrowing(dtype);

    uint8_t* const operand =
        static_cast<uint8_t*>(args.untransposed.out.data) + row * args.untransposed.stride;
    for (int first = 0; first < runs; first += blockDim.x) {
      const int index = first + threadIdx.x, col = index * kRun;
      const Run run = index < runs ? Run::of<T>(chunks[2 * index], chunks[2 * index + 1]) : Run{};
      const BlockScale scale = mxfp4_scale(from_bits(max_across<1, 2>(run.amax_bits())), args.scaling);
      if (col >= out.cols) continue;
      const Words<2> codes = run.encode(out, encoder, scale, row, col);
      const OperandTable table = OperandTable::for_mxfp4(scale.byte, largest, dtype);
      const Codes halves[2] = {table(codes.words[0]), table(codes.words[1])};
      store_words(operand + col, bit_cast<Words<4>>(halves), kRun);
    }
  }
};

}  // namespace

void measure_rotated(const Context& context, const Source& source, const AmaxOutputs& outputs) {
  with_float_type(source.dtype, [&](auto element) {
    using T = decltype(element);
    const Tiling tiling(source.rows, source.cols, Tile<T>::kRows);
    launch(context, {tiling.count(), Tile<T>::kThreads, sizeof(MeasuredTile<T>)},
           FindRotatedAmax<T>{source, unrotated(source), outputs, tiling});
  });
}

void quantize_blocks(const Context& context, const QuantizeArgs& args) {
  zero_swizzled_padding(context, args.swizzled, args.out.rows, args.out.cols);
  const float* tensor_amax = args.range.amax;
  if (args.out.format == Format::nvfp4 && !tensor_amax) {
    float* const measured = context.scratch<float>(1);
    amax(context, args.source, true, measured);
    tensor_amax = measured;
  }
  with_float_type(args.source.dtype, [&](auto element) {
    using T = decltype(element);
    // At least one tile: an empty tensor still has a scale.
    const Tiling tiling(larger<int64_t>(args.out.rows, 1), larger<int64_t>(args.out.cols, 1), Tile<T>::kRows);
    launch(context, {tiling.count(), Tile<T>::kThreads, sizeof(Tile<T>)},
           EncodeBlocks<T>{args, unrotated(args.source), tensor_amax, tiling});
  });
}

void quantize_mxfp4_rows(const Context& context, const QuantizeArgs& args) {
  const int runs = mxfp4_row_runs(args.out.cols);
  // Four runs a thread.
  const int threads = int(smaller<int64_t>(round_up(larger(runs / 4, 1), kWarp), kMaxRowThreads));
  with_float_type(args.source.dtype, [&](auto element) {
    using T = decltype(element);
    launch(context, {args.out.rows, threads, sizeof(WarpAmaxes) + 2 * runs * sizeof(Chunk<T>)},
           EncodeMxfp4Row<T>{args});
  });
}

}  // namespace fp4::gpu
