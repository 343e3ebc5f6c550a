// Hopper's mainloop with the general epilogue, for the dtypes and alignments that TMA can't store.
#include "general_epilogue.cuh"

namespace fp4::gpu {
namespace hopper {

template <typename A, typename B, typename Schedule>
void multiply(const Context& context, const GemmArgs& args) {
  using General = Kernel<A, B, kGemmTile, 5, Schedule, GeneralEpilogue<GemmArgs>>;
  static_assert(General::MaxThreadsPerBlock == (4 + kMathWarps) * kWarp);
  start<General>(context, args, args);
}

}  // namespace hopper

void multiply_on_hopper(const Context& context, const GemmArgs& args) {
  using namespace hopper;
  // One warpgroup's epilogue runs under the other's mainloop. Promoted sums leave no registers for that.
  using PingPong = cutlass::gemm::KernelTmaWarpSpecializedPingpong;
  const DType a = args.a.values.dtype, b = args.b.values.dtype;
  if (a == DType::bf16) return multiply<bfloat16_t, bfloat16_t, PingPong>(context, args);
  if (a == DType::f16) return multiply<half_t, half_t, PingPong>(context, args);
  if (a == DType::e5m2) return multiply<e5m2, e4m3, Cooperative>(context, args);
  if (b == DType::e5m2) return multiply<e4m3, e5m2, Cooperative>(context, args);
  multiply<e4m3, e4m3, Cooperative>(context, args);
}

}  // namespace fp4::gpu
