// The experts' outputs and input gradients. One warpgroup's epilogue runs under the other's mainloop.
#include "grouped_gemm.cuh"

namespace fp4::gpu {

void multiply_groups(const Context& context, const std::vector<GemmArgs>& groups) {
  using namespace hopper;
  using PingPong = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong;
  using FastSums = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpongFP8FastAccum;
  const DType a = groups[0].a.values.dtype;
  if (a == DType::bf16) return start_groups<bfloat16_t, bfloat16_t, PingPong>(context, groups);
  if (a == DType::f16) return start_groups<half_t, half_t, PingPong>(context, groups);
  if (a == DType::e4m3) return start_groups<e4m3, e4m3, FastSums>(context, groups);
  start_groups<e5m2, e4m3, FastSums>(context, groups);
}

}  // namespace fp4::gpu
