// Hopper's mainloop with the general epilogue, for the dtypes and alignments that TMA can't store.
#include "epilogue.cuh"
#include "hopper.cuh"

namespace fp4::gpu {
namespace hopper {

constexpr int kMathWarps = 8;

// CUTLASS's interface for an epilogue that stores by itself.
class GeneralEpilogue : public PassedAsItIs<GemmArgs> {
 public:
  // The kernel and its adapter ask for these types; nothing is loaded or stored through them.
  using ElementC = float;
  using ElementD = float;
  using StrideC = cutlass::gemm::TagToStrideC_t<cutlass::layout::RowMajor>;
  using StrideD = StrideC;
  using ThreadEpilogueOp = cutlass::epilogue::thread::LinearCombination<float, 1>;
  using DispatchPolicy = cutlass::gemm::EpilogueDefault;

  struct SharedStorage {
    Strip strips[kMathWarps];
  };

  CUTLASS_HOST_DEVICE explicit GeneralEpilogue(const Params& args) : args_(args) {}

  template <typename Problem, typename Tile, typename Coord, typename Sums, typename Mma, typename Residue>
  CUTLASS_DEVICE void operator()(Problem, Tile, Coord tile, const Sums& sums, Mma mma, Residue, int thread,
                                 char* storage) const {
    // sums((column in pair, upper or lower 8 rows, group of 8 columns), slab of 64 rows): the same index
    // into `places` gives the row and column in the tile.
    static_assert(std::is_same_v<typename Mma::AtomLayoutC_TV, cute::GMMA::CLayout_64xN<kGemmTile>>);
    const auto places = mma.get_thread_slice(thread).partition_C(
        cute::make_identity_tensor(cute::Shape<Int<kGemmTile>, Int<kGemmTile>>{}));
    constexpr int kStrips = 2 * decltype(cute::size<1>(sums))::value;

    // The math warps are 8 neighbours, so each has a strip to itself.
    Strip& strip = reinterpret_cast<SharedStorage*>(storage)->strips[warp_index() % kMathWarps];
    const StripWriter writer(args_, int64_t(cute::get<1>(tile)) * kGemmTile);
    // Rolled, to keep one copy of the writer's code; registers are still indexed by constants.
#pragma unroll 1
    for (int turn = 0; turn < kStrips; ++turn) {
      int row = 0;
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        if (s != turn) continue;
#pragma unroll
        for (int group = 0; group < kGemmTile / 8; ++group) {
          const auto left = cute::make_coord(0, s % 2, group), right = cute::make_coord(1, s % 2, group);
          const auto place = places(left, s / 2, 0);
          row = cute::get<0>(place);
          *reinterpret_cast<float2*>(&strip.sums[row % kStripRows][cute::get<1>(place)]) =
              make_float2(sums(left, s / 2, 0), sums(right, s / 2, 0));
        }
      }
      __syncwarp();
      writer.write(strip, int64_t(cute::get<0>(tile)) * kGemmTile + row / kStripRows * kStripRows);
      __syncwarp();
    }
  }

 private:
  const Params& args_;
};

template <typename A, typename B, typename Schedule>
void multiply(const Context& context, const GemmArgs& args) {
  using General =
      Kernel<A, B, kGemmTile, 5, Schedule,
             cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<GeneralEpilogue>>;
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
