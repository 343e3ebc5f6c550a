// The FP8 cast, straight and transposed.
//
// A scale needs the amax, so a cast reads its source twice. With a full history it reads it once: the
// first pass casts with the history's scale as it measures, and the second finds nothing left to do. Only
// the GPU knows whether the history is full and the source finite, so both are always launched.
#include "encoder.cuh"
#include "survey.cuh"

namespace fp4::gpu {
namespace {

enum class Pass { final, speculative, corrective };

struct CastPass {
  Pass kind;
  const float *straight_amax, *transposed_amax;  // not read by a speculative pass
  Survey survey;
};

template <typename T>
struct CastStorage {
  SurveyedTile<T> staged;
  Scale scales[2];  // straight, transposed
};

FP4_DEVICE bool has_past(const TensorRange& range) {
  return history_amax(range.history, range.history_length) > 0.f;
}

// For threads 0 and 1, one for each copy.
FP4_DEVICE Scale settle_scale(const CastTransposeArgs& args, const CastPass& pass) {
  const bool speculative = pass.kind == Pass::speculative;
  const float current = speculative ? 0.f : *(threadIdx.x == 0 ? pass.straight_amax : pass.transposed_amax);
  const Scale scale = group_scale(ranged_amax(args.range, current), minifloat(args.format).max, args.scaling);
  if (blockIdx.x == 0 && !speculative) {
    float* const stored = threadIdx.x == 0 ? args.straight.scale : args.transposed.scale;
    if (stored) *stored = scale.stored;
    if (threadIdx.x == 0) record_amax(args.range, current);
  }
  return scale;
}

// One of the two copies. It has `lines` rows, which hold `length` values.
template <bool kTransposed, typename T>
FP4_DEVICE void cast_patch(Tile<T>& tile, Position origin, Format format, const Cast& cast, Scale scale,
                           int64_t lines, int64_t length) {
  const PatchIndex index = kTransposed ? Tile<T>::along_columns() : PatchIndex::along_rows();
  const Position at = index.from(origin);
  const int64_t line = kTransposed ? at.col : at.row, offset = kTransposed ? at.row : at.col;
  const int count = count_before(cast.stride, offset), height = count_before(lines, line);
  const Values factors = load_factors(cast.factors, offset, length);
  const Patch<T> patch = tile.patch(index);
  uint8_t* const out = cast.codes + line * cast.stride + offset;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    Values scaled;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      scaled[j] = (kTransposed ? patch.at(j, i) : patch.at(i, j)) * factors[j] * scale.multiplier;
    }
    const Codes codes = is_finite(scale.stored) ? nearest_fp8(format, scaled) : Codes{};
    if (i < height) store_words(out + i * cast.stride, codes, count);
  }
}

template <typename T>
__global__ void __launch_bounds__(Tile<T>::kThreads, 4)
    cast_tiles(const CastTransposeArgs args, const CastPass pass, const Tiling tiling) {
  CastStorage<T>& storage = shared<CastStorage<T>>();
  const Source& source = args.source;
  if (pass.kind == Pass::corrective && has_past(args.range) && is_finite(*pass.straight_amax)) {
    if (blockIdx.x == 0 && threadIdx.x < 2) settle_scale(args, pass);
    return;
  }
  for (uint32_t tile = blockIdx.x; tile < tiling.count(); tile += gridDim.x) {
    const Position origin = tiling.origin(tile);
    storage.staged.tile.start_loading(source, origin);
    if (tile == blockIdx.x && threadIdx.x < 2) storage.scales[threadIdx.x] = settle_scale(args, pass);
    finish_staging();
    survey_tile(pass.survey, source, storage.staged, origin);
    // With no history yet, speculation has no scale.
    if (pass.kind == Pass::speculative && storage.scales[0].multiplier == 0.f) return;
    if (args.straight.codes) {
      cast_patch<false>(storage.staged.tile, origin, args.format, args.straight, storage.scales[0],
                        source.rows, source.cols);
    }
    if (args.transposed.codes) {
      cast_patch<true>(storage.staged.tile, origin, args.format, args.transposed, storage.scales[1],
                       source.cols, source.rows);
    }
    __syncthreads();
  }
}

void run_pass(const Context& context, const CastTransposeArgs& args, const CastPass& pass,
              const Tiling& tiling) {
  int64_t blocks = tiling.count();
  // Few blocks, because they nearly always return at once.
  if (pass.kind == Pass::corrective)
    blocks = smaller<int64_t>(blocks, 4 * gpu_attribute(cudaDevAttrMultiProcessorCount));
  with_float_type(staged_dtype(args.source), [&](auto element) {
    using T = decltype(element);
    launch(context, {blocks, Tile<T>::kThreads, sizeof(CastStorage<T>)}, cast_tiles<T>, args, pass, tiling);
  });
}

}  // namespace

void cast_transpose(const Context& context, const CastTransposeArgs& args) {
  const Source& source = args.source;
  // At least one tile: an empty source still has scales and a history.
  const Tiling tiling = tiling_for(source, larger<int64_t>(larger(source.rows, args.transposed.stride), 1),
                                   larger<int64_t>(larger(source.cols, args.straight.stride), 1));
  Survey survey{};
  survey.tile_sums = tile_sums_for(context, tiling, source.cols, args.column_sums);
  if (args.range.amax) {
    run_pass(context, args, {Pass::final, args.range.amax, args.range.amax, survey}, tiling);
  } else {
    survey.peak = zeroed_scratch<uint32_t>(context, 2);
    survey.column_factors = args.straight.factors;
    survey.row_factored_peak = survey.peak + 1;
    survey.row_factors = args.transposed.factors;
    const float* amaxes = reinterpret_cast<const float*>(survey.peak);
    if (args.range.history) {
      run_pass(context, args, {Pass::speculative, nullptr, nullptr, survey}, tiling);
    } else {
      survey_source(context, source, survey, tiling);
    }
    run_pass(context, args, {args.range.history ? Pass::corrective : Pass::final, amaxes, amaxes + 1, {}},
             tiling);
  }
  add_tile_sums(context, tiling, source.cols, survey.tile_sums, args.column_sums);
}

}  // namespace fp4::gpu
