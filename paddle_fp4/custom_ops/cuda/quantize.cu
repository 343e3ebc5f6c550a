// The entry point of `quantize`, which picks a kernel by format and granularity. This file also has the
// general kernel: one pass finds each scaling group's amax, and a second writes the codes and both GEMM
// operands.
#include <utility>

#include "amax.cuh"
#include "operand.cuh"

namespace fp4::gpu {
namespace {

struct Groups {
  const uint32_t* amax_bits;
  const float* bounds;  // [groups, 2]; null if nothing is clamped
  bool use_fast_path;   // see `is_default_weight`
};

// Whether the fast path applies: a weight under the default recipe, stored in full, aligned chunks.
bool is_default_weight(const QuantizeArgs& args) {
  const Packed& out = args.out;
  return out.format == Format::e2m1 && out.granularity == Granularity::channel &&
         args.rounding == Rounding::nearest_even && args.below + args.above == 0 && out.cols % kChunk == 0 &&
         is_aligned(out.codes, 4) && is_aligned(args.untransposed.out.data, kChunk);
}

template <typename T>
struct EncodedTile {
  Tile<T> tile;
  // One for each row of the tile with per-token scales, otherwise one for each column. A non-finite group's
  // multiplier is NaN.
  float multipliers[kTileCols], bounds[kTileCols][2];
};

// Called by the first 128 threads. Each tile computes the scales that it needs, and the first tile of each
// group stores them.
template <typename T>
FP4_DEVICE void compute_scales(const QuantizeArgs& args, const Groups& groups, Origin origin,
                               EncodedTile<T>& staged) {
  const Packed& out = args.out;
  const int thread = threadIdx.x;
  int64_t group = 0;
  bool stores = origin.row == 0 && origin.col == 0 && thread == 0;
  if (out.granularity == Granularity::channel) {
    group = origin.col + thread;
    stores = origin.row == 0;
  }
  if (out.granularity == Granularity::token) {
    group = origin.row + thread;
    stores = origin.col == 0 && thread < Tile<T>::kRows;
  }
  staged.multipliers[thread] = 0.f;
  if (group >= group_count(out)) return;

  const float unclamped_amax = args.range.amax ? *args.range.amax : from_bits(groups.amax_bits[group]);
  const float low = groups.bounds ? groups.bounds[2 * group] : 0.f;
  const float high = groups.bounds ? groups.bounds[2 * group + 1] : 0.f;
  const float amax = groups.bounds && is_finite(unclamped_amax) ? larger(magnitude(low), magnitude(high))
                                                                : ranged_amax(args.range, unclamped_amax);
  const Scale scale = group_scale(amax, minifloat(out.format).max, args.scaling);
  staged.multipliers[thread] = is_finite(scale.stored) ? scale.multiplier : quiet_nan();
  staged.bounds[thread][0] = low;
  staged.bounds[thread][1] = high;
  if (!stores) return;
  scale_of(out, group) = scale.stored;
  if (out.outliers.bounds) {
    bounds_of(out, group)[0] = low;
    bounds_of(out, group)[1] = high;
  }
  if (out.outliers.folded_scales) folded_scale_of(out, group) = folded_scale(scale.stored, unclamped_amax);
  record_amax(args.range, args.source, unclamped_amax);
}

// A chunk's FP8 bytes overwrite it in the tile, where the transpose reads them. Padding stays zero.
template <typename T>
FP4_DEVICE Codes& bytes_at(Tile<T>& tile, int row, int chunk) {
  return reinterpret_cast<Codes&>(tile.at(row, chunk));
}

// The fast path where `is_default_weight`, for a full patch of finite columns: no branches on the format, and
// no bounds checks.
template <typename T>
FP4_DEVICE void encode_default_patch(const QuantizeArgs& args, Tile<T>& tile, PatchIndex index, Position at,
                                     const Values& multipliers, OperandTable table) {
  const int64_t codes_stride = args.out.cols / kChunk, bytes_stride = args.untransposed.stride / kChunk;
  uint32_t* const codes = reinterpret_cast<uint32_t*>(args.out.codes);
  Codes* const untransposed = static_cast<Codes*>(args.untransposed.out.data);
#pragma unroll 4
  for (int i = 0; i < kChunk; ++i) {
    const DefaultCodes<T> encoded(tile.at(index.down * kChunk + i, index.across), multipliers);
    const Codes bytes = encoded.operand(table);
    bytes_at(tile, index.down * kChunk + i, index.across) = bytes;
    if (codes) codes[(at.row + i) * codes_stride + (at.col >> 3)] = encoded.nibbles();
    if (untransposed) untransposed[(at.row + i) * bytes_stride + (at.col >> 3)] = bytes;
  }
}

template <typename T>
struct EncodeTiles {
  static constexpr int kThreads = Tile<T>::kThreads, kResident = 4;
  QuantizeArgs args;
  Groups groups;
  OperandTable table;
  Tiling tiling;

  FP4_DEVICE void operator()(Block block) const {
    EncodedTile<T>& staged = shared<EncodedTile<T>>();
    const Packed& out = args.out;
    const Origin origin = tiling.origin(block.index);
    staged.tile.start_loading(args.source, origin);
    if (threadIdx.x < kTileCols) compute_scales(args, groups, origin, staged);
    const Encoder encoder(args);
    finish_staging();

    const PatchIndex index = PatchIndex::along_rows();
    const Position at = index.from(origin);
    const bool by_token = out.granularity == Granularity::token;
    const int rows = count_before(out.rows, at.row), count = count_before(out.cols, at.col);
    Values multipliers;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) multipliers[j] = staged.multipliers[index.across * kChunk + j];
    bool use_fast_path = groups.use_fast_path && rows == kChunk && count == kChunk;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) use_fast_path &= multipliers[j] >= 0.f;
    if (use_fast_path) encode_default_patch(args, staged.tile, index, at, multipliers, table);
    const int rows_done = use_fast_path ? rows : 0;
#pragma unroll 1
    for (int i = rows_done; i < rows; ++i) {
      const int tile_row = index.down * kChunk + i;
      const int64_t row = at.row + i;
      Values values = unpack<T>(staged.tile.at(tile_row, index.across));
      if (by_token) {
#pragma unroll
        for (int j = 0; j < kChunk; ++j) multipliers[j] = staged.multipliers[tile_row];
      }
      if (groups.bounds) {
#pragma unroll
        for (int j = 0; j < kChunk; ++j) {
          const float* bounds = staged.bounds[by_token ? tile_row : index.across * kChunk + j];
          if (j < count) values[j] = clamp(values[j], bounds[0], bounds[1]);
        }
      }
#pragma unroll
      for (int j = 0; j < kChunk; ++j) values[j] = multipliers[j] >= 0.f ? values[j] * multipliers[j] : 0.f;
      const Codes codes = encoder(values, encoder.noise_key(row), at.col);
      store_codes(out, row, at.col, codes);
      const Codes bytes = is_four_bit(out.format) ? table(codes.words[0]) : codes;
      bytes_at(staged.tile, tile_row, index.across) = bytes;
      if (const OperandOutput& to = args.untransposed; to.out.data) {
        store_words(static_cast<uint8_t*>(to.out.data) + row * to.stride + at.col, bytes,
                    count_before(to.stride, at.col));
      }
    }
    if (!args.transposed.out.data) return;
    __syncthreads();
    const PatchIndex by_column = Tile<T>::along_columns();
    Codes patch_rows[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      patch_rows[i] = bytes_at(staged.tile, by_column.down * kChunk + i, by_column.across);
    store_transposed_bytes(patch_rows, by_column.from(origin), args.transposed.out.data, out.cols,
                           args.transposed.stride);
  }
};

void quantize_groups(const Context& context, const QuantizeArgs& args) {
  const Source& source = args.source;
  const Packed& out = args.out;
  const int64_t count = group_count(out);
  if (count == 0) return;
  // At least one tile: an empty source may still have scales.
  const Tiling tiling = tiling_for(source, larger<int64_t>(source.rows, 1), larger<int64_t>(source.cols, 1));
  Groups groups{nullptr, nullptr, is_default_weight(args)};
  if (!args.range.amax) {
    uint32_t* const amax_bits = zeroed_scratch<uint32_t>(context, count);
    AmaxOutputs outputs{};
    if (out.granularity == Granularity::tensor) outputs.amax_bits = amax_bits;
    if (out.granularity == Granularity::token) outputs.row_amax_bits = amax_bits;
    if (out.granularity == Granularity::channel) outputs.column_amax_bits = amax_bits;
    measure_source(context, source, outputs, tiling);
    groups.amax_bits = amax_bits;
  }
  if (args.below + args.above > 0) {
    float* const bounds = context.scratch<float>(2 * count);
    select_bounds(context, args, groups.amax_bits, bounds);
    groups.bounds = bounds;
  }
  with_float_type(staged_dtype(source), [&](auto element) {
    using T = decltype(element);
    launch(context, {tiling.count(), Tile<T>::kThreads, sizeof(EncodedTile<T>)},
           EncodeTiles<T>{args, groups, OperandTable::base(out), tiling});
  });
}

// Per-tensor FP8 is a cast, which reads its source only once if it has an amax history.
void quantize_by_cast(const Context& context, const QuantizeArgs& args) {
  const Packed& out = args.out;
  float* const scale = static_cast<float*>(out.scales);
  const auto copy = [&](const OperandOutput& to) {
    return Cast{{}, static_cast<uint8_t*>(to.out.data), to.stride, scale};
  };
  const Cast untransposed = out.codes ? Cast{{}, out.codes, out.cols, scale} : copy(args.untransposed);
  const Cast transposed = args.transposed.out.data ? copy(args.transposed) : Cast{};
  cast_transpose(context,
                 {args.source, out.format, args.scaling, args.range, untransposed, transposed, nullptr});
}

// A quantizer, and which operands it can write in its own pass.
struct Quantizer {
  void (*run)(const Context&, const QuantizeArgs&);
  bool untransposed, transposed;
};

Quantizer quantizer_for(const QuantizeArgs& args) {
  const Packed& out = args.out;
  const bool fits = fits_shared_memory(args.source);
  if (out.format == Format::mxfp4) {
    const bool by_row = args.untransposed.out.data && fits && args.source.transform != Transform::hadamard;
    return {by_row ? quantize_mxfp4_rows : quantize_blocks, by_row, false};
  }
  const bool has_short_indices = !out.outliers.capacity || out.outliers.index.dtype == DType::i16;
  if (out.granularity == Granularity::token && fits && has_short_indices) return {quantize_rows, true, false};
  // The other kernels can't write an operand that needs its own scales or has outliers folded in.
  const bool untransposed = !args.untransposed.scales && !out.outliers.capacity;
  const bool transposed = !args.transposed.scales && !out.outliers.capacity;
  if (out.format == Format::nvfp4) return {quantize_blocks, untransposed, transposed};
  if (!is_four_bit(out.format) && out.granularity == Granularity::tensor &&
      args.rounding == Rounding::nearest_even && args.below + args.above == 0) {
    return {quantize_by_cast, untransposed && !out.codes, transposed};
  }
  return {quantize_groups, untransposed, transposed};
}

}  // namespace

void quantize(const Context& context, const QuantizeArgs& given) {
  const Quantizer quantizer = quantizer_for(given);
  QuantizeArgs args = given;
  // An operand that the kernel can't write is expanded from the codes afterwards.
  const OperandOutput deferred[] = {
      quantizer.untransposed ? OperandOutput{} : std::exchange(args.untransposed, {}),
      quantizer.transposed ? OperandOutput{} : std::exchange(args.transposed, {})};
  Packed& out = args.out;
  if (!out.codes && (deferred[0].out.data || deferred[1].out.data)) {
    out.codes = context.scratch<uint8_t>(larger<int64_t>(out.rows * code_bytes(out.format, out.cols), 1));
  }
  quantizer.run(context, args);
  for (const bool transpose : {false, true}) {
    const OperandOutput& to = deferred[transpose];
    expand_operand(context, {out, Expansion::operand, transpose, to.out, to.stride, to.scales});
  }
}

}  // namespace fp4::gpu
