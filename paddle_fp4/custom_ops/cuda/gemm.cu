// Picks a GEMM kernel, and gives it operands in the dtype and alignment that it needs.
#include <strings.h>

#include <cstdlib>

#include "tma_epilogue.cuh"

namespace fp4::gpu {
namespace {

#ifdef FP4_WITHOUT_HOPPER
constexpr bool kHasHopperKernels = false;
#else
constexpr bool kHasHopperKernels = true;
#endif

// Hopper truncates FP8 sums to about 14 bits, so their error grows with the depth. In training, fast sums
// have left outputs exact, and input gradients (e5m2) within 0.1% at depths up to 6144.
constexpr int64_t kFastDepth = 16384, kFastGradientDepth = 8192;

bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

// The narrowest float type that holds both sides exactly. bf16 and f16 each hold every FP8 value.
DType common_float(DType a, DType b) {
  if (is_fp8(a)) return is_fp8(b) ? DType::bf16 : b;
  return is_fp8(b) || a == b ? a : DType::f32;
}

int64_t aligned_depth(int64_t depth, DType dtype) { return round_up(depth, 16 / size_of(dtype)); }

// The operand as rows of `dtype` that start every 16 bytes: itself, or a copy in scratch.
Operand conform(const Context& context, const Operand& in, int64_t depth, DType dtype) {
  const DType given = in.values.dtype;
  if (given == dtype && !in.transposed && in.stride == aligned_depth(in.stride, dtype) &&
      is_aligned(in.values.data, 16)) {
    return in;
  }
  // The source's own padding is zero, so it is copied along.
  const int64_t rows = in.transposed ? depth : in.rows, cols = in.stride;
  const int64_t stride = aligned_depth(in.transposed ? rows : cols, dtype);
  const Output out{context.scratch<char>((in.transposed ? cols : rows) * stride * size_of(dtype)), dtype};
  if (is_fp8(given)) {
    Packed codes{};
    codes.format = given == DType::e4m3 ? Format::e4m3 : Format::e5m2;
    codes.rows = rows;
    codes.cols = cols;
    codes.codes = static_cast<uint8_t*>(const_cast<void*>(in.values.data));
    expand(context, {codes, is_fp8(dtype) ? Expansion::operand : Expansion::values, false, out, stride});
  } else {
    const Source source{in.values.data, nullptr, given, rows, cols, cols, Transform::none, 0};
    evaluate_padded(context, {source, in.transposed, out, nullptr}, stride);
  }
  return {{out.data, dtype}, in.rows, stride, false, in.scales};
}

bool fp8_is_turned_off() {
  const char* value = std::getenv("PADDLE_FP4_NO_FP8");
  if (!value) return false;
  for (const char* word : {"1", "true", "on", "yes"}) {
    if (strcasecmp(value, word) == 0) return true;
  }
  for (const char* word : {"", "0", "false", "off", "no"}) {
    if (strcasecmp(value, word) == 0) return false;
  }
  throw std::invalid_argument(std::string("PADDLE_FP4_NO_FP8=") + value + " is not a boolean. Use 1 or 0.");
}

bool is_hopper() { return gpu_attribute(cudaDevAttrComputeCapabilityMajor) == 9; }
bool uses_hopper_gemm() { return !fp8_is_turned_off() && kHasHopperKernels && is_hopper(); }

// A wide tile does twice the work in 5/3 of the time, but few tiles leave multiprocessors idle.
bool wide_tiles_are_faster(const GemmArgs& args) {
  const int processors = gpu_attribute(cudaDevAttrMultiProcessorCount);
  const auto waves = [&](int cols) {
    return ceil_div(round_up(ceil_div(args.a.rows, 128), 2) * ceil_div(args.b.rows, cols), processors);
  };
  return 5 * waves(256) <= 3 * waves(128);
}

using TmaKernel = void (*)(const Context&, const TmaGemm&);

// For operands of dtypes `a` and `b`. Null where only the general epilogue can do the work.
TmaKernel tma_kernel_for(const TmaGemm& gemm, DType a, DType b) {
  if constexpr (kHasHopperKernels) {
    const GemmArgs& args = gemm.args;
    if (!gemm.is_possible() || !(is_fp8(a) || a == DType::bf16)) return nullptr;
    if (args.out.dtype == DType::f32) return b == DType::e4m3 ? nullptr : multiply_into_fp32;
    if (a == DType::bf16) return args.dge.weight.data ? nullptr : multiply_wide;
    const bool is_weight_gradient =
        args.promote || args.dge.weight.data || (a == DType::e4m3 && b == DType::e5m2);
    const bool is_deep = args.depth > (a == DType::e5m2 ? kFastGradientDepth : kFastDepth);
    return is_weight_gradient || is_deep || !wide_tiles_are_faster(args) ? multiply_promoted : multiply_wide;
  }
  return nullptr;
}

}  // namespace

int gemm_processors(const GemmArgs& args, int cluster_size) {
  const int free = gpu_attribute(cudaDevAttrMultiProcessorCount) - larger(args.spare_processors, 0);
  return larger(free / cluster_size, 1) * cluster_size;
}

std::string describe_gemm() {
  if (uses_hopper_gemm()) return "CUTLASS FP8 GEMM";
  if (!is_hopper()) return "CUTLASS 16-bit GEMM";
  return kHasHopperKernels ? "CUTLASS 16-bit GEMM, as PADDLE_FP4_NO_FP8 asks"
                           : "CUTLASS 16-bit GEMM: the FP8 one needs an install with nvcc 12 or later";
}

void gemm(const Context& context, const GemmArgs& given) {
  GemmArgs args = given;
  if (args.a.rows == 0 || args.b.rows == 0) return;
  if (args.depth == 0) return multiply_in_fp32(context, args);
  // CUTLASS counts each dimension in an int, and rounds it up to whole bands of tiles.
  constexpr int64_t kLongestSide = (int64_t(1) << 31) - 4096;
  if (const int64_t side = larger(larger(args.a.rows, args.b.rows), args.depth); side > kLongestSide) {
    throw std::length_error("A GEMM dimension of " + std::to_string(side) + " is over the GPU's limit of " +
                            std::to_string(kLongestSide) + ". Split the product.");
  }

  const bool hopper = uses_hopper_gemm();
  DType a = args.a.values.dtype, b = args.b.values.dtype;
  if (!(hopper && is_fp8(a) && is_fp8(b))) a = b = common_float(a, b);
  const TmaKernel tma_kernel = hopper ? tma_kernel_for(TmaGemm(given), a, b) : nullptr;
  if (!tma_kernel && a == DType::e5m2 && b == DType::e5m2) a = b = DType::bf16;
  args.a = conform(context, given.a, given.depth, a);
  args.b = conform(context, given.b, given.depth, b);
  args.depth = aligned_depth(given.depth, a);
  if (tma_kernel) return tma_kernel(context, TmaGemm(args));
  if (a == DType::f32) return multiply_in_fp32(context, args);
  if constexpr (kHasHopperKernels) {
    if (hopper) return multiply_on_hopper(context, args);
  }
  multiply_on_ampere(context, args);
}

}  // namespace fp4::gpu
