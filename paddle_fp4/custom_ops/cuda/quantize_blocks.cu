// MXFP4 and NVFP4. A warp takes 16 rows of a tile, 4 at a time, and a thread 16 values of a row.
#include "encoder.cuh"
#include "tile.cuh"

namespace fp4::gpu {
namespace {

constexpr int kRun = 2 * kChunk;
constexpr int kLanesAcross = kTileCols / kRun, kLanesDown = kWarp / kLanesAcross;
constexpr int kWarpRows = 16;

struct Run {
  Values halves[2];

  template <typename T>
  static FP4_DEVICE Run of(Tile<T>& tile, int row, int run) {
    return {{unpack<T>(tile.at(row, 2 * run)), unpack<T>(tile.at(row, 2 * run + 1))}};
  }

  FP4_DEVICE uint32_t peak() const {
    uint32_t peak = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) peak = larger(peak, magnitude_bits(halves[i / kChunk][i % kChunk]));
    return peak;
  }
};

template <typename T>
__global__ void __launch_bounds__(Tile<T>::kThreads, 4)
    encode_blocks(const QuantizeArgs args, const float* tensor_amax, const Tiling tiling) {
  static_assert(Tile<T>::kThreads / kWarp * kWarpRows == Tile<T>::kRows);
  Tile<T>& tile = shared<Tile<T>>();
  const Packed& out = args.out;
  const Position origin = tiling.origin(blockIdx.x);
  tile.start_loading(args.source, origin);
  const bool is_mx = out.format == Format::mxfp4, is_square = out.granularity == Granularity::tile;
  const float tensor_scale = is_mx ? 1.f : nvfp4_tensor_scale(*tensor_amax);
  if (!is_mx && item_index() == 0) *out.tensor_scale = tensor_scale;
  const Encoder encoder(args);
  finish_staging();

  const int run = lane_index() % kLanesAcross,
            first_row = warp_index() * kWarpRows + lane_index() / kLanesAcross;
  const int64_t col = origin.col + run * kRun, code_width = code_bytes(Format::e2m1, out.cols);
  const int64_t scale_col = is_mx ? col / 32 : col / 16;
  const int64_t scale_width = is_mx ? ceil_div(out.cols, 32) : ceil_div(out.cols, 16);
  uint32_t square_peak = 0;
  if (is_square) {
    for (int i = 0; i < kWarpRows; i += kLanesDown) {
      square_peak = larger(square_peak, Run::of(tile, first_row + i, run).peak());
    }
    square_peak = max_across<kLanesAcross, kWarp>(square_peak);
  }

#pragma unroll 1
  for (int i = 0; i < kWarpRows; i += kLanesDown) {
    const Run values = Run::of(tile, first_row + i, run);
    uint32_t peak = larger(values.peak(), square_peak);
    if (is_mx) peak = max_across<1, 2>(peak);
    const int64_t row = origin.row + first_row + i;
    if (row >= out.rows || col >= out.cols) continue;

    const BlockScale scale =
        is_mx ? mxfp4_scale(from_bits(peak), args.scaling) : nvfp4_scale(from_bits(peak), tensor_scale);
    Words<2> codes{};
    if (scale.finite) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        codes.words[half] =
            encoder(times(values.halves[half], scale.multiplier), row, col + half * kChunk).words[0];
      }
    }
    store_words(out.codes + row * code_width + col / 2, codes, count_before(code_width, col / 2));
    if (is_square ? row % 16 == 0 : !is_mx || run % 2 == 0) {
      static_cast<uint8_t*>(out.scales)[(is_square ? row / 16 : row) * scale_width + scale_col] = scale.byte;
    }
  }
}

}  // namespace

void quantize_blocks(const Context& context, const QuantizeArgs& args) {
  const float* tensor_amax = args.range.amax;
  if (args.out.format == Format::nvfp4 && !tensor_amax) {
    float* const measured = context.scratch<float>(1);
    amax(context, args.source, true, measured);
    tensor_amax = measured;
  }
  with_float_type(staged_dtype(args.source), [&](auto element) {
    using T = decltype(element);
    // At least one tile: an empty tensor still has a scale.
    const Tiling tiling(larger<int64_t>(args.out.rows, 1), larger<int64_t>(args.out.cols, 1), Tile<T>::kRows);
    launch(context, {tiling.count(), Tile<T>::kThreads, sizeof(Tile<T>)}, encode_blocks<T>, args, tensor_amax,
           tiling);
  });
}

}  // namespace fp4::gpu
