// The entry point of `expand`, and its float outputs: dequantized values, or nvfp4's GEMM operand. One kernel
// decodes every code, and a second overwrites the positions of the outliers.
#include "amax.cuh"
#include "operand.cuh"
#include "outliers.cuh"

namespace fp4::gpu {
namespace {

// Scales may be null here, for `gemm`, which widens its FP8 operands through this kernel.
FP4_DEVICE Factors group_scales(const Packed& in) {
  int64_t stride = in.granularity == Granularity::tensor ? 0 : 1;
  if (in.record_bytes) stride = in.record_bytes / 4;
  return {static_cast<const float*>(in.scales), stride};
}

// The scale that a chunk's values share. It is 1 with per-channel scales, which differ within a chunk.
FP4_DEVICE float chunk_scale(const Packed& in, int64_t row, int64_t col) {
  if (!is_block(in.format)) return in.granularity == Granularity::channel ? 1.f : group_scales(in)[row];
  const int shift = in.format == Format::mxfp4 ? 5 : 4;
  const int64_t scale_row = in.granularity == Granularity::tile ? row >> 4 : row;
  return block_scale_value(in.format, block_scales_of(in, scale_row)[col >> shift]);
}

template <Format kFormat>
FP4_DEVICE Values decode_as(const Codes& codes) {
  constexpr int kBits = is_four_bit(kFormat) ? 4 : 8, kPerWord = 32 / kBits;
  Values out;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const uint32_t code = (codes.words[i / kPerWord] >> (i % kPerWord * kBits)) & ((1 << kBits) - 1);
    out[i] = decode(minifloat(kFormat), code);
  }
  return out;
}

FP4_DEVICE Values decode_chunk(Format format, const Codes& codes) {
  if (format == Format::e4m3) return decode_as<Format::e4m3>(codes);
  if (format == Format::e5m2) return decode_as<Format::e5m2>(codes);
  return format == Format::e1m2 ? decode_as<Format::e1m2>(codes) : unpack<bf16>(widen_e2m1(codes.words[0]));
}

struct ExpandFloats {
  static constexpr int kThreads = Tile<float>::kThreads, kResident = 0;
  ExpandArgs args;
  Tiling tiling;
  uint32_t* row_amax_bits;

  FP4_DEVICE void operator()(Block block) const {
    const Packed& in = args.in;
    const Origin origin = tiling.origin(block.index);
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
        const Codes codes = is_four_bit(in.format) ? Codes{{load_codes<1, true>(in, row, at.col).words[0]}}
                                                   : load_codes<1, false>(in, row, at.col);
        const float scale = chunk_scale(in, row, at.col), tensor_scale = tensor_scales[row];
        values = decode_chunk(in.format, codes);
#pragma unroll
        for (int j = 0; j < kChunk; ++j) {
          values[j] =
              j < cols ? clamp(values[j] * (scale * column_scales[j]) * tensor_scale, -limit, limit) : 0.f;
        }
      }
      if (row_amax_bits) {
        uint32_t amax_bits = 0;
#pragma unroll
        for (int j = 0; j < kChunk; ++j) amax_bits = larger(amax_bits, magnitude_bits(values[j]));
        amax_bits = max_across<1, kTileChunks>(amax_bits);
        if (i < rows && index.across == 0) raise_amax(row_amax_bits + row, amax_bits);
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
};

struct RestoreOutliers {
  static constexpr int kThreads = 256, kResident = 0;
  ExpandArgs args;
  int64_t count;

  FP4_DEVICE void operator()(Block block) const {
    const Packed& in = args.in;
    // Backwards, to begin with the rows that are still in L2.
    const int64_t item = count - 1 - block.item();
    if (item < 0) return;
    const int64_t group = item / in.outliers.capacity, slot = item % in.outliers.capacity;
    const Slots slots(in, group);
    const int64_t index = slots.index(slot);
    if (index < 0) return;
    Position at{group, index};
    if (in.granularity == Granularity::channel) at = {index, group};
    if (in.granularity == Granularity::tensor) at = {index / in.cols, index % in.cols};
    // A buffer that came from a file may hold any index.
    if (at.row >= in.rows || at.col >= in.cols) return;
    const int64_t offset = args.transpose ? at.col * args.stride + at.row : at.row * args.stride + at.col;
    const float* bounds = bounds_of(in, group);
    const float value = decode_at(in.format, codes_of(in, at.row), at.col) * group_scales(in)[group] +
                        residual_of(slots.value_from(slots.value_bits(slot)), bounds[0], bounds[1]);
    const float limit = largest_value(args.out.dtype);
    store_values(args.out, offset, Values{{clamp(value, -limit, limit)}}, 1);
  }
};

}  // namespace

void expand_to_floats(const Context& context, const ExpandArgs& args) {
  const Packed& in = args.in;
  uint32_t* const row_amax_bits = zeroed_amaxes(context, args.row_amaxes, in.rows);
  if (!args.out.data || in.rows == 0 || in.cols == 0) return;
  const Tiling tiling(args.transpose ? args.stride : in.rows, args.transpose ? in.cols : args.stride,
                      Tile<float>::kRows);
  launch(context, {tiling.count(), Tile<float>::kThreads, args.transpose ? sizeof(Tile<float>) : 0},
         ExpandFloats{args, tiling, row_amax_bits});
  const int64_t slots = group_count(in) * in.outliers.capacity;
  launch(context, grid_over(slots), RestoreOutliers{args, slots});
}

void expand(const Context& context, const ExpandArgs& args) {
  if (args.expansion == Expansion::packed) return transpose_packed(context, args);
  if (args.expansion == Expansion::operand) return expand_operand(context, args);
  expand_to_floats(context, args);
}

}  // namespace fp4::gpu
