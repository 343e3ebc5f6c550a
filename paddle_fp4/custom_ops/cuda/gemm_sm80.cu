// The 16-bit GEMM for every GPU but Hopper: CUTLASS's cp.async and mma.sync mainloop, ending in the
// general epilogue.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/threadblock/default_mma.h>
#include <cutlass/numeric_types.h>

#include "epilogue.cuh"

namespace fp4::gpu {
namespace {

constexpr int kTileDepth = 32, kStages = 4, kThreads = 4 * kWarp;

template <typename T>
using Mainloop = typename cutlass::gemm::threadblock::DefaultMma<
    T, cutlass::layout::RowMajor, 8, T, cutlass::layout::ColumnMajor, 8, float, cutlass::layout::RowMajor,
    cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
    cutlass::gemm::GemmShape<kGemmTile, kGemmTile, kTileDepth>, cutlass::gemm::GemmShape<64, 64, kTileDepth>,
    cutlass::gemm::GemmShape<16, 8, 16>, kStages, cutlass::arch::OpMultiplyAdd>::ThreadblockMma;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    multiply_tile(const __grid_constant__ GemmArgs args,
                  const typename Mainloop<T>::IteratorA::Params a_layout,
                  const typename Mainloop<T>::IteratorB::Params b_layout) {
  using Mma = Mainloop<T>;
  static_assert(Mma::WarpCount::kCount * kWarp == kThreads && Mma::WarpCount::kK == 1);
  const TileOrigin origin = gemm_tile_origin(args);
  const int depth = int(args.depth), thread = threadIdx.x;
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);  // tells the compiler that it is uniform
  typename Mma::IteratorA a(a_layout, static_cast<T*>(const_cast<void*>(args.a.values.data)),
                            {int(args.a.rows), depth}, thread, {int(origin.row), 0});
  typename Mma::IteratorB b(b_layout, static_cast<T*>(const_cast<void*>(args.b.values.data)),
                            {depth, int(args.b.rows)}, thread, {0, int(origin.col)});
  typename Mma::FragmentC sums;
  sums.clear();
  Mma mainloop(shared<typename Mma::SharedStorage>(), thread, warp, lane_index());
  // Ends by waiting for its copies and for the block, which frees its shared memory for the sums.
  mainloop(int(ceil_div(depth, kTileDepth)), sums, a, b, sums);

  StagedSums& staged = shared<StagedSums>();
  typename Mma::Operator::IteratorC out({reinterpret_cast<float*>(&staged), kStripStride}, lane_index());
  out.add_tile_offset({warp % Mma::WarpCount::kM, warp / Mma::WarpCount::kM});
  out.store(sums);
  write_tile(args, staged, origin);
}

template <typename T>
void multiply(const Context& context, const GemmArgs& args) {
  using Mma = Mainloop<T>;
  constexpr size_t kBytes = std::max(sizeof(typename Mma::SharedStorage), sizeof(StagedSums));
  static_assert(kBytes <= kMaxSharedBytes);
  launch(context, {gemm_tiles(args), kThreads, kBytes}, multiply_tile<T>, args,
         typename Mma::IteratorA::Params(cutlass::layout::RowMajor(args.a.stride)),
         typename Mma::IteratorB::Params(cutlass::layout::ColumnMajor(args.b.stride)));
}

}  // namespace

void multiply_on_ampere(const Context& context, const GemmArgs& args) {
  if (args.a.values.dtype == DType::bf16) return multiply<cutlass::bfloat16_t>(context, args);
  multiply<cutlass::half_t>(context, args);
}

}  // namespace fp4::gpu
