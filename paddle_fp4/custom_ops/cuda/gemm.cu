// Picks a GEMM mainloop, and gives it operands in the dtype and alignment that it needs.
#include <strings.h>

#include <cstdlib>

#include "chunks.cuh"

namespace fp4::gpu {
namespace {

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

}  // namespace

bool uses_hopper_gemm() {
  return !fp8_is_turned_off() && gpu_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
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
  const bool in_fp8 = hopper && is_fp8(a) && is_fp8(b) && (a == DType::e4m3 || b == DType::e4m3);
  if (!in_fp8) a = b = common_float(a, b);
  args.a = conform(context, given.a, given.depth, a);
  args.b = conform(context, given.b, given.depth, b);
  args.depth = aligned_depth(given.depth, a);
  if (a == DType::f32) return multiply_in_fp32(context, args);
  hopper ? multiply_on_hopper(context, args) : multiply_on_ampere(context, args);
}

}  // namespace fp4::gpu
