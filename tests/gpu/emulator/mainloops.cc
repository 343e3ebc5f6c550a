// In place of gemm_sm80.cu and gemm_sm90.cu: a plain loop that insists on what CUTLASS needs, and then
// the real epilogue.
#include "epilogue.cuh"
#include "rounding.h"

namespace fp4::gpu {
namespace {

float value_at(const Operand& operand, int64_t row, int64_t k) {
  const int64_t index = row * operand.stride + k;
  const auto* bytes = static_cast<const uint8_t*>(operand.values.data);
  const auto* halves = static_cast<const uint16_t*>(operand.values.data);
  if (operand.values.dtype == DType::bf16) return bf16_to_float(halves[index]);
  if (operand.values.dtype == DType::f16) return f16_to_float(halves[index]);
  return decode(minifloat(operand.values.dtype == DType::e4m3 ? Format::e4m3 : Format::e5m2), bytes[index]);
}

// A thread for each column. The sums outside the output stay garbage.
void multiply_tile(const GemmArgs args) {
  const TileOrigin origin = gemm_tile_origin(args);
  const int64_t col = origin.col + threadIdx.x;
  StagedSums& staged = shared<StagedSums>();
  for (int row = 0; row < kGemmTile && origin.row + row < args.a.rows && col < args.b.rows; ++row) {
    double sum = 0;
    for (int64_t k = 0; k < args.depth; ++k) {
      sum += double(value_at(args.a, origin.row + row, k)) * value_at(args.b, col, k);
    }
    staged.strips[row / kStripRows].sums[row % kStripRows][threadIdx.x] = float(sum);
  }
  write_tile(args, staged, origin);
}

void require(bool condition, const char* rule) {
  if (!condition) throw std::logic_error(std::string("CUTLASS needs ") + rule);
}

void multiply(const Context& context, const GemmArgs& args) {
  for (const Operand& operand : {args.a, args.b}) {
    const int64_t size = size_of(operand.values.dtype);
    require(!operand.transposed, "operands with the depth innermost");
    require(operand.rows > 0 && args.depth > 0, "operands that are not empty");
    require(is_aligned(operand.values.data, 16), "addresses that are multiples of 16 bytes");
    require(operand.stride * size % 16 == 0 && args.depth * size % 16 == 0, "rows of whole 16-byte words");
    require(args.depth <= operand.stride, "a depth within the stride");
  }
  launch(context, {gemm_tiles(args), kGemmTile, sizeof(StagedSums)}, multiply_tile, args);
}

bool are_16_bit(DType a, DType b) { return a == b && (a == DType::bf16 || a == DType::f16); }

}  // namespace

void multiply_on_hopper(const Context& context, const GemmArgs& args) {
  const DType a = args.a.values.dtype, b = args.b.values.dtype;
  const bool fp8 =
      (a == DType::e4m3 && (b == DType::e4m3 || b == DType::e5m2)) || (a == DType::e5m2 && b == DType::e4m3);
  require(gpu_attribute(cudaDevAttrComputeCapabilityMajor) == 9, "Hopper for sm_90a code");
  require(fp8 || are_16_bit(a, b), "a pair of dtypes that was compiled");
  multiply(context, args);
}

void multiply_on_ampere(const Context& context, const GemmArgs& args) {
  require(are_16_bit(args.a.values.dtype, args.b.values.dtype), "a pair of dtypes that was compiled");
  multiply(context, args);
}

}  // namespace fp4::gpu
