// The ops that read a source without quantizing it: its amax, its column sums, and `evaluate`, which writes
// out its values with the transform applied.
#include "amax.cuh"

namespace fp4::gpu {
namespace {

struct Copy {
  Output out;
  bool transpose;
  int64_t stride;
};

template <typename T>
struct MeasureTiles {
  static constexpr int kThreads = Tile<T>::kThreads, kResident = 4;
  Source source;
  AmaxOutputs outputs;
  Tiling tiling;
  Copy copy;

  FP4_DEVICE void operator()(Block block) const {
    MeasuredTile<T>& staged = shared<MeasuredTile<T>>();
    // Last tile first: L2 still holds the end of what the previous kernel wrote, and will then hold the
    // front, where the next pass starts.
    const Origin origin = tiling.origin(block.count - 1 - block.index);
    staged.tile.load(source, origin);
    measure_tile(outputs, source, staged, origin);
    if (!copy.out.data) return;
    if (copy.transpose) {
      staged.tile.store_transposed(origin, copy.out, source.cols, copy.stride);
    } else {
      staged.tile.store(origin, copy.out, source.rows, copy.stride);
    }
  }
};

void measure_and_copy(const Context& context, const Source& source, const AmaxOutputs& outputs,
                      const Tiling& tiling, const Copy& copy) {
  with_float_type(staged_dtype(source), [&](auto element) {
    using T = decltype(element);
    launch(context, {tiling.count(), Tile<T>::kThreads, sizeof(MeasuredTile<T>)},
           MeasureTiles<T>{source, outputs, tiling, copy});
  });
}

constexpr int kSumWarps = 8;
using WarpSums = float[kSumWarps][kWarp];

// Adds up the tiles' partial column sums. No atomics, so that the order of the additions is fixed.
__global__ void add_columns(const float* tile_sums, int64_t rows, int64_t cols, float* out) {
  WarpSums& warp_sums = shared<WarpSums>();
  const int64_t col = int64_t(blockIdx.x) * kWarp + lane_index();
  float sum = 0.f;
  if (col < cols) {
    for (int64_t row = warp_index(); row < rows; row += kSumWarps) sum += tile_sums[row * cols + col];
  }
  warp_sums[warp_index()][lane_index()] = sum;
  __syncthreads();
  if (warp_index() != 0 || col >= cols) return;
  for (int warp = 1; warp < kSumWarps; ++warp) sum += warp_sums[warp][lane_index()];
  out[col] = sum;
}

}  // namespace

Tiling tiling_for(const Source& source, int64_t rows, int64_t cols) {
  return Tiling(rows, cols, staged_dtype(source) == DType::f32 ? Tile<float>::kRows : Tile<bf16>::kRows);
}

void measure_source(const Context& context, const Source& source, const AmaxOutputs& outputs,
                    const Tiling& tiling) {
  measure_and_copy(context, source, outputs, tiling, {});
}

float* tile_sums_for(const Context& context, const Tiling& tiling, int64_t cols, const float* column_sums) {
  return column_sums && tiling.down * cols > 0 ? context.scratch<float>(tiling.down * cols) : nullptr;
}

void add_tile_sums(const Context& context, const Tiling& tiling, int64_t cols, const float* tile_sums,
                   float* column_sums) {
  if (!column_sums) return;
  launch(context, {ceil_div(cols, kWarp), kSumWarps * kWarp, sizeof(WarpSums)}, add_columns, tile_sums,
         tiling.down, cols, column_sums);
}

void amax(const Context& context, const Source& source, bool finite_only, float* out) {
  AmaxOutputs outputs{};
  outputs.amax_bits = zeroed_amaxes(context, out, 1);
  outputs.finite_only = finite_only;
  if (source.transform == Transform::hadamard) return measure_rotated(context, source, outputs);
  measure_source(context, source, outputs, tiling_for(source, source.rows, source.cols));
}

void evaluate_padded(const Context& context, const EvaluateArgs& args, int64_t stride) {
  const Source& source = args.source;
  const Tiling tiling =
      args.transpose ? tiling_for(source, stride, source.cols) : tiling_for(source, source.rows, stride);
  AmaxOutputs outputs{};
  outputs.tile_sums = tile_sums_for(context, tiling, source.cols, args.column_sums);
  outputs.row_amax_bits = zeroed_amaxes(context, args.row_amaxes, source.rows);
  measure_and_copy(context, source, outputs, tiling, {args.out, args.transpose, stride});
  add_tile_sums(context, tiling, source.cols, outputs.tile_sums, args.column_sums);
}

void evaluate(const Context& context, const EvaluateArgs& args) {
  evaluate_padded(context, args, args.transpose ? args.source.rows : args.source.cols);
}

}  // namespace fp4::gpu
