// Picks the quantizer, and holds the general one: a pass for the groups' amaxes, then one that writes the
// codes and both operands.
#include <utility>

#include "amax.cuh"
#include "operand.cuh"

namespace fp4::gpu {
namespace {

struct Groups {
  const uint32_t* amax_bits;
  const float* bounds;  // [groups, 2]; null if nothing is clamped
  bool is_usual;        // see `is_usual_weight`
};

// The default recipe's weight, in whole chunks that are aligned wherever they are stored.
bool is_usual_weight(const QuantizeArgs& args) {
  const Packed& out = args.out;
  return out.format == Format::e2m1 && out.granularity == Granularity::channel &&
         args.rounding == Rounding::nearest_even && args.below + args.above == 0 && out.cols % kChunk == 0 &&
         is_aligned(out.codes, 4) && is_aligned(args.straight.out.data, kChunk);
}

template <typename T>
struct EncodedTile {
  Tile<T> tile;
  // Of the tile's rows if by token, and otherwise of its columns. A non-finite group's multiplier is NaN.
  float multipliers[kTileCols], bounds[kTileCols][2];
};

// For the first 128 threads. Each tile works out the scales that it needs; a group's first tile stores them.
template <typename T>
FP4_DEVICE void settle_scales(const QuantizeArgs& args, const Groups& groups, Origin origin,
                              EncodedTile<T>& staged) {
  const Packed& out = args.out;
  const int own = threadIdx.x;
  int64_t group = 0;
  bool stores = origin.row == 0 && origin.col == 0 && own == 0;
  if (out.granularity == Granularity::channel) group = origin.col + own, stores = origin.row == 0;
  if (out.granularity == Granularity::token) {
    group = origin.row + own, stores = origin.col == 0 && own < Tile<T>::kRows;
  }
  staged.multipliers[own] = 0.f;
  if (group >= group_count(out)) return;

  const float unclamped_amax = args.range.amax ? *args.range.amax : from_bits(groups.amax_bits[group]);
  const float low = groups.bounds ? groups.bounds[2 * group] : 0.f;
  const float high = groups.bounds ? groups.bounds[2 * group + 1] : 0.f;
  const float amax = groups.bounds && is_finite(unclamped_amax) ? larger(magnitude(low), magnitude(high))
                                                                : ranged_amax(args.range, unclamped_amax);
  const Scale scale = group_scale(amax, minifloat(out.format).max, args.scaling);
  staged.multipliers[own] = is_finite(scale.stored) ? scale.multiplier : quiet_nan();
  staged.bounds[own][0] = low, staged.bounds[own][1] = high;
  if (!stores) return;
  scale_of(out, group) = scale.stored;
  if (out.outliers.bounds) bounds_of(out, group)[0] = low, bounds_of(out, group)[1] = high;
  if (out.outliers.folded_scales) folded_scale_of(out, group) = folded_scale(scale.stored, unclamped_amax);
  record_amax(args.range, args.source, unclamped_amax);
}

// A chunk's FP8 bytes take its place in the tile, for the transposed operand. Padding stays zero.
template <typename T>
FP4_DEVICE Codes& bytes_at(Tile<T>& tile, int row, int chunk) {
  return reinterpret_cast<Codes&>(tile.at(row, chunk));
}

// A whole patch of finite columns of a usual weight, with every decision and bounds check taken out.
template <typename T>
FP4_DEVICE void encode_usual_patch(const QuantizeArgs& args, Tile<T>& tile, PatchIndex index, Position at,
                                   const Values& multipliers, OperandTable table) {
  const int64_t codes_stride = args.out.cols / kChunk, bytes_stride = args.straight.stride / kChunk;
  uint32_t* const codes = reinterpret_cast<uint32_t*>(args.out.codes);
  Codes* const straight = static_cast<Codes*>(args.straight.out.data);
#pragma unroll 4
  for (int i = 0; i < kChunk; ++i) {
    const UsualCodes<T> own(tile.at(index.down * kChunk + i, index.across), multipliers);
    const Codes bytes = bytes_at(tile, index.down * kChunk + i, index.across) = own.operand(table);
    if (codes) codes[(at.row + i) * codes_stride + (at.col >> 3)] = own.nibbles();
    if (straight) straight[(at.row + i) * bytes_stride + (at.col >> 3)] = bytes;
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
    if (threadIdx.x < kTileCols) settle_scales(args, groups, origin, staged);
    const Encoder encoder(args);
    finish_staging();

    const PatchIndex index = PatchIndex::along_rows();
    const Position at = index.from(origin);
    const bool by_token = out.granularity == Granularity::token;
    const int rows = count_before(out.rows, at.row), count = count_before(out.cols, at.col);
    Values multipliers;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) multipliers[j] = staged.multipliers[index.across * kChunk + j];
    bool is_usual = groups.is_usual && rows == kChunk && count == kChunk;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) is_usual &= multipliers[j] >= 0.f;
    if (is_usual) encode_usual_patch(args, staged.tile, index, at, multipliers, table);
#pragma unroll 1
    for (int i = is_usual ? rows : 0; i < rows; ++i) {
      const int line = index.down * kChunk + i;
      const int64_t row = at.row + i;
      Values values = unpack<T>(staged.tile.at(line, index.across));
      if (by_token) {
#pragma unroll
        for (int j = 0; j < kChunk; ++j) multipliers[j] = staged.multipliers[line];
      }
      if (groups.bounds) {
#pragma unroll
        for (int j = 0; j < kChunk; ++j) {
          const float* bounds = staged.bounds[by_token ? line : index.across * kChunk + j];
          if (j < count) values[j] = clamp(values[j], bounds[0], bounds[1]);
        }
      }
#pragma unroll
      for (int j = 0; j < kChunk; ++j) values[j] = multipliers[j] >= 0.f ? values[j] * multipliers[j] : 0.f;
      const Codes codes = encoder(values, encoder.noise_key(row), at.col);
      store_codes(out, row, at.col, codes);
      const Codes bytes = is_four_bit(out.format) ? table(codes.words[0]) : codes;
      bytes_at(staged.tile, line, index.across) = bytes;
      if (const OperandOutput& to = args.straight; to.out.data) {
        store_words(static_cast<uint8_t*>(to.out.data) + row * to.stride + at.col, bytes,
                    count_before(to.stride, at.col));
      }
    }
    if (!args.transposed.out.data) return;
    __syncthreads();
    const PatchIndex turned = Tile<T>::along_columns();
    Codes lines[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      lines[i] = bytes_at(staged.tile, turned.down * kChunk + i, turned.across);
    store_transposed_bytes(lines, turned.from(origin), args.transposed.out.data, out.cols,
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
  Groups groups{nullptr, nullptr, is_usual_weight(args)};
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
           EncodeTiles<T>{args, groups, OperandTable::usual(out), tiling});
  });
}

// FP8 with one scale is a cast, which a history lets read its source once.
void quantize_by_cast(const Context& context, const QuantizeArgs& args) {
  const Packed& out = args.out;
  float* const scale = static_cast<float*>(out.scales);
  const auto copy = [&](const OperandOutput& to) {
    return Cast{{}, static_cast<uint8_t*>(to.out.data), to.stride, scale};
  };
  const Cast straight = out.codes ? Cast{{}, out.codes, out.cols, scale} : copy(args.straight);
  const Cast transposed = args.transposed.out.data ? copy(args.transposed) : Cast{};
  cast_transpose(context, {args.source, out.format, args.scaling, args.range, straight, transposed, nullptr});
}

// A quantizer, and which operands it can write in its own pass.
struct Quantizer {
  void (*run)(const Context&, const QuantizeArgs&);
  bool straight, transposed;
};

Quantizer quantizer_for(const QuantizeArgs& args) {
  const Packed& out = args.out;
  const bool fits = fits_shared_memory(args.source);
  if (out.format == Format::mxfp4) {
    const bool by_row = args.straight.out.data && fits && args.source.transform != Transform::hadamard;
    return {by_row ? quantize_mxfp4_rows : quantize_blocks, by_row, false};
  }
  const bool has_short_indices = !out.outliers.capacity || out.outliers.index.dtype == DType::i16;
  if (out.granularity == Granularity::token && fits && has_short_indices) return {quantize_rows, true, false};
  // The rest write no copy of their scales, and fold no outliers.
  const bool straight = !args.straight.scales && !out.outliers.capacity;
  const bool transposed = !args.transposed.scales && !out.outliers.capacity;
  if (out.format == Format::nvfp4) return {quantize_blocks, straight, transposed};
  if (!is_four_bit(out.format) && out.granularity == Granularity::tensor &&
      args.rounding == Rounding::nearest_even && args.below + args.above == 0) {
    return {quantize_by_cast, straight && !out.codes, transposed};
  }
  return {quantize_groups, straight, transposed};
}

}  // namespace

void quantize(const Context& context, const QuantizeArgs& given) {
  const Quantizer quantizer = quantizer_for(given);
  QuantizeArgs args = given;
  // What the quantizer can't write is expanded from its codes.
  const OperandOutput later[] = {quantizer.straight ? OperandOutput{} : std::exchange(args.straight, {}),
                                 quantizer.transposed ? OperandOutput{} : std::exchange(args.transposed, {})};
  Packed& out = args.out;
  if (!out.codes && (later[0].out.data || later[1].out.data)) {
    out.codes = context.scratch<uint8_t>(larger<int64_t>(out.rows * code_bytes(out.format, out.cols), 1));
  }
  quantizer.run(context, args);
  for (const bool transpose : {false, true}) {
    const OperandOutput& to = later[transpose];
    expand_operand(context, {out, Expansion::operand, transpose, to.out, to.stride, to.scales});
  }
}

}  // namespace fp4::gpu
