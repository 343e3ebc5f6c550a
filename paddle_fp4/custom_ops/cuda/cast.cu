// Casts a tensor to FP8 with one scale, and writes an untransposed copy, a transposed one, or both.
//
// The scale depends on the amax, so a plain cast reads its source twice. An amax history, or a sample of the
// rows, gives a guess at the scale: a speculative pass casts with the guess while it measures the amax, and a
// corrective pass casts again only if the guess was wrong. Only the GPU knows that, so both are always
// launched.
#include "amax.cuh"
#include "encoder.cuh"

namespace fp4::gpu {
namespace {

enum class Pass { final, speculative, corrective };
constexpr int kCopies = 2;  // untransposed, transposed

struct CastPass {
  Pass kind;
  Factors amaxes;        // of each copy; not read by a speculative pass
  const float* sampled;  // each copy's amax over the sampled rows; null unless the scaling is sampled
  AmaxOutputs outputs;
};

template <typename T>
struct CastStorage {
  MeasuredTile<T> staged;
  Scale scales[kCopies];
  bool writes[kCopies];
};

// Called by one thread for each copy. Decides the copy's scale, and whether this pass writes the copy.
template <typename T>
FP4_DEVICE void choose_scale(const CastTransposeArgs& args, const CastPass& pass, Block block,
                             CastStorage<T>& storage) {
  const int copy = threadIdx.x;
  const Cast& cast = copy == 0 ? args.untransposed : args.transposed;
  const float max = minifloat(args.format).max;
  const Scale guess = pass.sampled ? sampled_guess(pass.sampled[copy], max)
                                   : group_scale(ranged_amax(args.range, 0.f), max, args.scaling);
  Scale scale = guess;
  bool writes = guess.multiplier > 0.f;
  if (pass.kind != Pass::speculative) {
    const float amax = pass.amaxes[copy];
    scale = pass.sampled ? sampled_scale(pass.sampled[copy], amax, max)
                         : group_scale(ranged_amax(args.range, amax), max, args.scaling);
    writes = pass.kind == Pass::final || !writes || scale.multiplier != guess.multiplier;
    if (block.index == 0 && cast.scale) *cast.scale = scale.stored;
    if (block.index == 0 && copy == 0) record_amax(args.range, args.source, amax);
  }
  storage.scales[copy] = scale;
  storage.writes[copy] = writes && cast.codes;
}

// Casts the thread's patch into one of the two copies, whose shape is [out_rows, out_cols].
template <bool kTransposed, typename T>
FP4_DEVICE void cast_patch(Tile<T>& tile, Origin origin, Format format, const Cast& cast, Scale scale,
                           int64_t out_rows, int64_t out_cols) {
  const PatchIndex index = kTransposed ? Tile<T>::along_columns() : PatchIndex::along_rows();
  const Position at = index.from(origin);
  const int64_t out_row = kTransposed ? at.col : at.row;
  const int64_t out_col = kTransposed ? at.row : at.col;
  Codes codes[kChunk] = {};
  if (is_finite(scale.stored)) {
    const Values factors = load_factors(cast.factors, out_col, out_cols);
    const Patch<T> patch = tile.patch(index);
    const auto convert = [&](Format constant_format) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        Values scaled;
#pragma unroll
        for (int j = 0; j < kChunk; ++j) {
          const float value = kTransposed ? patch.at(j, i) : patch.at(i, j);
          scaled[j] = value * factors[j] * scale.multiplier;
        }
        codes[i] = nearest_fp8(constant_format, scaled);
      }
    };
    // A constant format keeps the branch out of the unrolled loops.
    if (format == Format::e4m3) {
      convert(Format::e4m3);
    } else {
      convert(Format::e5m2);
    }
  }
  store_rows(cast.codes + out_row * cast.stride + out_col, cast.stride, codes,
             count_before(out_rows, out_row), count_before(cast.stride, out_col));
}

template <typename T>
struct CastTiles {
  static constexpr int kThreads = Tile<T>::kThreads, kResident = 4;
  CastTransposeArgs args;
  CastPass pass;
  Tiling tiling;

  FP4_DEVICE void operator()(Block block) const {
    CastStorage<T>& storage = shared<CastStorage<T>>();
    const Source& source = args.source;
    const bool corrects = pass.kind == Pass::corrective;
    if (corrects) {
      if (threadIdx.x < kCopies) choose_scale(args, pass, block, storage);
      __syncthreads();
      if (!storage.writes[0] && !storage.writes[1]) return;
    }
    // Only the corrective pass has fewer blocks than tiles.
    for (uint32_t tile = block.index; tile < tiling.count(); tile += block.count) {
      const Origin origin = tiling.origin(tile);
      if (origin.gap) {
        storage.staged.tile.load_paired_halves(source, origin);
      } else {
        storage.staged.tile.start_loading(source, origin);
      }
      if (!corrects && threadIdx.x < kCopies) choose_scale(args, pass, block, storage);
      finish_staging();
      measure_tile(pass.outputs, source, storage.staged, origin);
      if (storage.writes[0]) {
        cast_patch<false>(storage.staged.tile, origin, args.format, args.untransposed, storage.scales[0],
                          source.rows, source.cols);
      }
      if (storage.writes[1]) {
        cast_patch<true>(storage.staged.tile, origin, args.format, args.transposed, storage.scales[1],
                         source.cols, source.rows);
      }
      __syncthreads();
    }
  }
};

void run_pass(const Context& context, const CastTransposeArgs& args, const CastPass& pass,
              const Tiling& tiling) {
  int64_t blocks = tiling.count();
  // Few blocks, because they nearly always return at once.
  if (pass.kind == Pass::corrective)
    blocks = smaller<int64_t>(blocks, 4 * gpu_attribute(cudaDevAttrMultiProcessorCount));
  with_float_type(staged_dtype(args.source), [&](auto element) {
    using T = decltype(element);
    launch(context, {blocks, Tile<T>::kThreads, sizeof(CastStorage<T>)},
           CastTiles<T>{args, pass, tiling.with_halves_paired(args.source)});
  });
}

constexpr int kSampleThreads = 256;

template <typename T>
struct Sample {
  Chunk<T> chunks[kSampleThreads];
  TensorAmaxes warp_amaxes;
};

// Finds the amaxes of the sampled rows. Each block takes one segment of one row.
template <typename T>
struct MeasureSample {
  static constexpr int kThreads = kSampleThreads, kResident = 0;
  Source source;
  AmaxOutputs outputs;
  uint32_t segments;

  FP4_DEVICE void operator()(Block block) const {
    Sample<T>& sample = shared<Sample<T>>();
    const int64_t row = sampled_row(block.index / segments);
    if (row >= source.rows) return;
    const auto col_of = [&](int chunk) {
      return (int64_t(block.index % segments) * kSampleThreads + chunk) * kChunk;
    };
    const Values factors = load_factors(outputs.column_factors, col_of(threadIdx.x), source.cols);
    const float row_factor = outputs.row_factors[row];
    stage_through_registers<T>(source, kSampleThreads, kSampleThreads,
                               [&](int i) { return Destination<T>{row, col_of(i), sample.chunks + i}; });
    __syncthreads();
    const Values values = unpack<T>(sample.chunks[threadIdx.x]);
    uint32_t by_column = 0, by_row = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      by_column = larger(by_column, magnitude_bits(values[i] * factors[i]));
      by_row = larger(by_row, magnitude_bits(values[i] * row_factor));
    }
    raise_tensor_amaxes(outputs, by_column, by_row, sample.warp_amaxes);
  }
};

void measure_sampled_rows(const Context& context, const Source& source, const AmaxOutputs& outputs) {
  const int64_t segments = ceil_div(source.cols, kSampleThreads * kChunk);
  with_float_type(staged_dtype(source), [&](auto element) {
    using T = decltype(element);
    launch(context, {ceil_div(source.rows, kSampleEvery) * segments, kSampleThreads, sizeof(Sample<T>)},
           MeasureSample<T>{source, outputs, uint32_t(segments)});
  });
}

}  // namespace

void cast_transpose(const Context& context, const CastTransposeArgs& args) {
  const Source& source = args.source;
  // At least one tile: an empty source still has scales and a history.
  const Tiling tiling = tiling_for(source, larger<int64_t>(larger(source.rows, args.transposed.stride), 1),
                                   larger<int64_t>(larger(source.cols, args.untransposed.stride), 1));
  float* const tile_sums = tile_sums_for(context, tiling, source.cols, args.column_sums);
  AmaxOutputs outputs{};
  outputs.tile_sums = tile_sums;
  if (args.range.amax) {
    run_pass(context, args, {Pass::final, {args.range.amax, 0}, nullptr, outputs}, tiling);
  } else {
    // The source's amaxes, then the sample's.
    uint32_t* const amax_bits = zeroed_scratch<uint32_t>(context, 2 * kCopies);
    const auto outputs_into = [&](uint32_t* out) {
      outputs.amax_bits = out;
      outputs.column_factors = args.untransposed.factors;
      outputs.row_factored_amax_bits = out + 1;
      outputs.row_factors = args.transposed.factors;
      return outputs;
    };
    const float* amaxes = reinterpret_cast<const float*>(amax_bits);
    const float* sampled = args.scaling == Scaling::sampled ? amaxes + kCopies : nullptr;
    if (sampled) measure_sampled_rows(context, source, outputs_into(amax_bits + kCopies));
    const bool speculates = sampled || args.range.history;
    if (speculates) {
      run_pass(context, args, {Pass::speculative, {}, sampled, outputs_into(amax_bits)}, tiling);
    } else {
      measure_source(context, source, outputs_into(amax_bits), tiling);
    }
    const Pass last_pass = speculates ? Pass::corrective : Pass::final;
    run_pass(context, args, {last_pass, {amaxes, 1}, sampled, {}}, tiling);
  }
  add_tile_sums(context, tiling, source.cols, tile_sums, args.column_sums);
}

}  // namespace fp4::gpu
