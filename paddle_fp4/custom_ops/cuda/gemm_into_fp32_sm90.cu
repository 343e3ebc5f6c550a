// Weight gradients in fp32: for an fp32 weight, or added into a `main_grad`.
#include "tma_gemm.cuh"

namespace fp4::gpu {

void multiply_into_fp32(const Context& context, const TmaGemm& gemm) {
  using namespace hopper;
  using IntoFp32 = TmaKernels<float, 128, true, 4>;
  const DType a = gemm.args.a.values.dtype;
  if (a == DType::bf16) return IntoFp32::multiply<bfloat16_t, bfloat16_t, Cooperative>(context, gemm);
  if (a == DType::e4m3) return IntoFp32::multiply<e4m3, e5m2, Cooperative>(context, gemm);
  IntoFp32::multiply<e5m2, e5m2, Cooperative>(context, gemm);
}

}  // namespace fp4::gpu
