// Outputs and input gradients. Fast sums leave the registers for a tile of 128 by 256.
#include "tma_gemm.cuh"

namespace fp4::gpu {

void multiply_wide(const Context& context, const TmaGemm& gemm) {
  using namespace hopper;
  using Wide = TmaKernels<bfloat16_t, 256, false, 4>;
  const DType a = gemm.args.a.values.dtype, b = gemm.args.b.values.dtype;
  if (a == DType::bf16) return Wide::multiply<bfloat16_t, bfloat16_t, Cooperative>(context, gemm);
  if (a == DType::e4m3) return Wide::multiply<e4m3, e4m3, CooperativeFastSums>(context, gemm);
  if (b == DType::e4m3) return Wide::multiply<e5m2, e4m3, CooperativeFastSums>(context, gemm);
  Wide::multiply<e5m2, e5m2, CooperativeFastSums>(context, gemm);
}

}  // namespace fp4::gpu
