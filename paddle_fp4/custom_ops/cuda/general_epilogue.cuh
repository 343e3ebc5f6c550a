// The general epilogue in CUTLASS's interface for one that stores by itself.
#pragma once

#include "epilogue.cuh"
#include "hopper.cuh"

namespace fp4::gpu::hopper {

constexpr int kMathWarps = 8;

// `Given` is the GemmArgs, or for groups a table of them on the device.
template <typename Given>
class StripStores : public PassedAsItIs<Given> {
 public:
  // The kernel and its adapter ask for these types; nothing is loaded or stored through them.
  using ElementC = float;
  using ElementD = float;
  using StrideC = cutlass::gemm::TagToStrideC_t<cutlass::layout::RowMajor>;
  using StrideD = StrideC;
  using InternalStrideC = StrideC;
  using InternalStrideD = StrideC;
  using ThreadEpilogueOp = cutlass::epilogue::thread::LinearCombination<float, 1>;
  using DispatchPolicy = cutlass::gemm::EpilogueDefault;

  struct SharedStorage {};

  CUTLASS_HOST_DEVICE explicit StripStores(const Given& given) : given_(given) {}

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
    Strip& strip = reinterpret_cast<Strip*>(storage)[warp_index() % kMathWarps];
    const StripWriter writer(of_group(given_, cute::get<3>(tile)), int64_t(cute::get<1>(tile)) * kGemmTile);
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
  static CUTLASS_DEVICE const GemmArgs& of_group(const GemmArgs& args, int) { return args; }
  static CUTLASS_DEVICE const GemmArgs& of_group(const GemmArgs* table, int group) { return table[group]; }

  const Given& given_;
};

// CUTLASS reserves `SharedStorage` a second time for tensor maps, where the strips would not fit.
template <typename Given>
struct GeneralEpilogue
    : cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<StripStores<Given>> {
  using Adapter = cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<StripStores<Given>>;
  struct TensorStorage : Adapter::TensorStorage {
    Strip strips[kMathWarps];
  };
  static_assert(sizeof(TensorStorage) == kMathWarps * sizeof(Strip));

  CUTLASS_HOST_DEVICE GeneralEpilogue(const Given& given, TensorStorage& storage) : Adapter(given, storage) {}
};

}  // namespace fp4::gpu::hopper
