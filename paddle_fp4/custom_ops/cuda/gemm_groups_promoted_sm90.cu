// The experts' weight gradients, and their deep products.
#include "grouped_gemm.cuh"

namespace fp4::gpu {

void multiply_groups_promoted(const Context& context, const std::vector<GemmArgs>& groups) {
  using namespace hopper;
  using Promoted = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  const DType a = groups[0].a.values.dtype, b = groups[0].b.values.dtype;
  if (a == DType::e4m3 && b == DType::e4m3) return start_groups<e4m3, e4m3, Promoted, true>(context, groups);
  if (a == DType::e4m3) return start_groups<e4m3, e5m2, Promoted, true>(context, groups);
  if (b == DType::e4m3) return start_groups<e5m2, e4m3, Promoted, true>(context, groups);
  start_groups<e5m2, e5m2, Promoted, true>(context, groups);
}

}  // namespace fp4::gpu
