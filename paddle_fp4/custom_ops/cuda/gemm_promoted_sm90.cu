// Weight gradients and deep products. Promoted sums are held twice, so the tile is 128 by 128.
#include "tma_gemm.cuh"

// `scripts/gpu_check.sh tiles` times 192, which leaves room for fewer stages.
#ifndef FP4_PROMOTED_COLS
#define FP4_PROMOTED_COLS 128
#endif

namespace fp4::gpu {

void multiply_promoted(const Context& context, const TmaGemm& gemm) {
  using namespace hopper;
  using Promoted = TmaKernels<bfloat16_t, FP4_PROMOTED_COLS, true, 768 / FP4_PROMOTED_COLS>;
  const DType a = gemm.args.a.values.dtype, b = gemm.args.b.values.dtype;
  if (a == DType::e4m3 && b == DType::e4m3) return Promoted::multiply<e4m3, e4m3, Cooperative>(context, gemm);
  if (a == DType::e4m3) return Promoted::multiply<e4m3, e5m2, Cooperative>(context, gemm);
  if (b == DType::e4m3) return Promoted::multiply<e5m2, e4m3, Cooperative>(context, gemm);
  Promoted::multiply<e5m2, e5m2, Cooperative>(context, gemm);
}

}  // namespace fp4::gpu
