// The GEMM path through cuBLASLt. The library's epilogue can apply one scale for each operand, a bias and an
// addend. For anything more, the library writes unscaled accumulators ("sums"), and a second pass finishes
// them with the general epilogue.
#include "cublaslt.h"
#include "epilogue.cuh"
#include "gemm_paths.h"
#include "operands.h"

namespace fp4::gpu {
namespace {

using cublaslt::Product;

// If the output can't hold the sums, they get this much scratch, and the GEMM runs in bands of rows that fit.
#ifndef FP4_MOST_SUMS_BYTES
#define FP4_MOST_SUMS_BYTES (256 << 20)
#endif

constexpr int kFinishThreads = 256;

// `sums` may be the output itself.
__global__ void __launch_bounds__(kFinishThreads)
    finish_tile(const __grid_constant__ GemmArgs args, const Input sums) {
  constexpr int kLanesPerRow = StripWriter::kLanesPerRow;
  const TileOrigin origin = gemm_tile_origin(args);
  const StripWriter writer(args, origin.col);
  const int64_t end = smaller<int64_t>(origin.row + kGemmTile, args.a.rows);
#pragma unroll 1
  for (int64_t row = origin.row + threadIdx.x / kLanesPerRow; row < end;
       row += kFinishThreads / kLanesPerRow) {
    writer.write_row(sums, row);
  }
}

__global__ void write_alpha_and_beta(float alpha, Factors a, Factors b, float beta, float* out) {
  if (threadIdx.x < 2) out[threadIdx.x] = threadIdx.x == 0 ? alpha * (a[0] * b[0]) : beta;
}

// The library reads an FP8 operand's scale from a 16-byte boundary.
struct alignas(16) PaddedScale {
  float value;
};

__global__ void pad_scales(const float* const* scales, int64_t count, PaddedScale* padded) {
  if (item_index() < count) padded[item_index()].value = *scales[item_index()];
}

bool needs_padding(const Operand& side) { return !is_packed(side) && !is_aligned(side.scales.data, 16); }

// Whether the library's own epilogue is enough, assuming that the scales are aligned.
bool suits_library_epilogue(const GemmArgs& args) {
  const bool four_bit = is_packed(args.a);
  const auto has_one_scale = [](const Operand& side) { return !side.scales.data || side.scales.stride == 0; };
  const auto fits = [](Input term, DType dtype) {
    return !term.data || (term.dtype == dtype && is_aligned(term.data, 16));
  };
  const DType out = args.out.dtype;
  return has_one_scale(args.a) && has_one_scale(args.b) && !args.dge.weight.data &&
         !(four_bit && out == DType::f16) && is_aligned(args.out.data, 16) && fits(args.addend, out) &&
         fits(args.bias, out == DType::f16 ? DType::f16 : DType::bf16);
}

bool needs_no_finish(const GemmArgs& args) {
  return suits_library_epilogue(args) && !needs_padding(args.a) && !needs_padding(args.b);
}

// Unscaled sums can overflow f16. In bf16 they are rounded, and cancellation with a bias or an addend could
// magnify that error.
bool output_can_hold_sums(const GemmArgs& args) {
  if (!is_aligned(args.out.data, 16) || args.addend.data == args.out.data) return false;
  return args.out.dtype == DType::f32 ||
         (args.out.dtype == DType::bf16 && !args.bias.data && !args.addend.data);
}

// Codes are copied only if their rows must be padded to 32, or are not 16-byte aligned.
Product::Side side_of(const Context& context, const Operand& in, int64_t depth) {
  if (!is_packed(in)) return {in.values, in.rows, in.stride, in.scales.data};
  if (depth % 32 == 0 && is_aligned(in.values.data, 16))
    return {in.values, in.rows, 2 * in.stride, in.blocks.swizzled};
  const int64_t stride = round_up(depth, 32) / 2;
  uint8_t* const padded = zeroed_scratch<uint8_t>(context, in.rows * stride);
  check(cudaMemcpy2DAsync(padded, stride, in.values.data, in.stride, ceil_div(depth, 2), in.rows,
                          cudaMemcpyDeviceToDevice, stream_of(context)),
        "pad an operand");
  return {{padded, DType::e2m1}, in.rows, 2 * stride, in.blocks.swizzled};
}

// `args` must ask for no more than the library's epilogue can do.
bool multiply_directly(const Context& context, const GemmArgs& args) {
  const bool four_bit = is_packed(args.a);
  const float on_host[2] = {args.alpha, args.addend.data ? 1.f : 0.f};
  const float* alpha_and_beta = on_host;
  if (four_bit) {
    // The block scales occupy the library's scale pointers, so the per-tensor scales go into alpha.
    float* const on_device = context.scratch<float>(2);
    launch(context, {1, kWarp}, write_alpha_and_beta, on_host[0], args.a.scales, args.b.scales, on_host[1],
           on_device);
    alpha_and_beta = on_device;
  }
  // Blackwell always accumulates in fp32.
  const bool fast_sums = compute_capability() < 100 && may_sum_fast(args);
  Product product{};
  product.a = side_of(context, args.a, args.depth);
  product.b = side_of(context, args.b, args.depth);
  product.depth = round_up(args.depth, four_bit ? 32 : 16);
  product.alpha_and_beta = alpha_and_beta;
  product.bias = args.bias;
  product.addend = args.addend.data;
  product.out = args.out;
  product.fast_sums = fast_sums;
  product.processors = args.spare_processors > 0 ? gemm_processors(args, 2) : 0;
  product.sums_over_tokens = args.promote;
  return cublaslt::multiply(context, product);
}

bool multiply_and_finish(const Context& context, const GemmArgs& args, Output sums, const RowRanges& ranges) {
  GemmArgs unscaled = args;
  unscaled.alpha = 1.f;
  unscaled.a.scales = unscaled.b.scales = {};
  unscaled.bias = unscaled.addend = {};
  unscaled.out = sums;
  if (!multiply_directly(context, unscaled)) return false;
  add_omitted_blocks(context, unscaled, ranges);
  launch(context, {gemm_tiles(args), kFinishThreads}, finish_tile, args, Input{sums.data, sums.dtype});
  return true;
}

}  // namespace

// Stacked experts' scales are only 4-byte aligned. One padded copy saves each expert a second pass.
std::vector<GemmArgs> with_padded_scales(const Context& context, std::vector<GemmArgs> products) {
  std::vector<Factors*> to_repoint;
  std::vector<const float*> scales;
  for (GemmArgs& args : products) {
    if (!suits_library_epilogue(args)) continue;
    for (Operand* side : {&args.a, &args.b}) {
      if (!needs_padding(*side)) continue;
      to_repoint.push_back(&side->scales);
      scales.push_back(side->scales.data);
    }
  }
  if (scales.empty()) return products;
  const int64_t count = scales.size();
  PaddedScale* const padded = context.scratch<PaddedScale>(count);
  launch(context, grid_over(count), pad_scales, upload(context, scales), count, padded);
  for (int64_t i = 0; i < count; ++i) to_repoint[i]->data = &padded[i].value;
  return products;
}

int64_t multiply_with_cublaslt(const Context& context, const GemmArgs& given) {
  GemmArgs args = given;
  const int64_t rows = args.a.rows, cols = args.b.rows;
  RowRanges ranges{};
  if (is_packed(args.a)) {
    ranges = {swizzle_scales(context, args.a, args.depth), swizzle_scales(context, args.b, args.depth)};
  }
  if (needs_no_finish(args) && multiply_directly(context, args)) return rows;
  if (output_can_hold_sums(args)) return multiply_and_finish(context, args, args.out, ranges) ? rows : 0;

  const int64_t bands = ceil_div(rows * cols * int64_t(sizeof(float)), FP4_MOST_SUMS_BYTES);
  const int64_t band_rows = smaller(round_up(ceil_div(rows, bands), kSwizzledRows), rows);
  const Output sums{context.scratch<float>(band_rows * cols), DType::f32};
  for (int64_t first = 0; first < rows; first += band_rows) {
    const RowRanges band_ranges{ranges.a ? ranges.a + first : nullptr, ranges.b};
    const GemmArgs band = rows_of(args, first, smaller(band_rows, rows - first));
    if (!multiply_and_finish(context, band, sums, band_ranges)) return first;
  }
  return rows;
}

}  // namespace fp4::gpu
