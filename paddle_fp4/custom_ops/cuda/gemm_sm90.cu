// Hopper's GEMM: CUTLASS's persistent TMA and wgmma mainloops, ending in the common epilogue.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "epilogue.cuh"

namespace fp4::gpu {
namespace hopper {

using cute::_;
using cute::Int;

// Hopper adds FP8 products with about 14 bits, so the error grows with the depth. Past these depths the
// sums move to fp32 registers after every 128 products. Gradients (e5m2) get the tighter limit.
constexpr int64_t kFastDepth = 16384, kFastGradientDepth = 8192;

constexpr int kMathWarps = 8;

// CUTLASS's interface for an epilogue that stores by itself.
class Epilogue {
 public:
  // The kernel and its adapter ask for these types; nothing is loaded or stored through them.
  using ElementC = float;
  using ElementD = float;
  using StrideC = cutlass::gemm::TagToStrideC_t<cutlass::layout::RowMajor>;
  using StrideD = StrideC;
  using ThreadEpilogueOp = cutlass::epilogue::thread::LinearCombination<float, 1>;
  using DispatchPolicy = cutlass::gemm::EpilogueDefault;

  using Arguments = GemmArgs;
  using Params = GemmArgs;
  struct SharedStorage {
    Strip strips[kMathWarps];
  };

  template <typename Problem>
  static Params to_underlying_arguments(const Problem&, const Arguments& args, void*) {
    return args;
  }
  template <typename... Unused>
  static size_t get_workspace_size(const Unused&...) {
    return 0;
  }
  template <typename... Unused>
  static cutlass::Status initialize_workspace(const Unused&...) {
    return cutlass::Status::kSuccess;
  }
  template <typename... Unused>
  static bool can_implement(const Unused&...) {
    return true;
  }

  CUTLASS_HOST_DEVICE explicit Epilogue(const Params& args) : args_(args) {}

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

constexpr int kClusterRows = 2;

template <typename A, typename B, typename Schedule>
struct Gemm {
  static constexpr int kAlignment = 16 / sizeof(A);
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, A, cutlass::layout::RowMajor, kAlignment, B,
      cutlass::layout::ColumnMajor, kAlignment, float,
      cute::Shape<Int<kGemmTile>, Int<kGemmTile>, Int<128 / sizeof(A)>>,
      cute::Shape<Int<kClusterRows>, Int<1>, Int<1>>,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage) + 1024>,
      Schedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cute::Shape<int, int, int, int>, Mainloop,
      cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<Epilogue>>;
  static_assert(Kernel::SharedStorageSize <= cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);
  static_assert(Kernel::MaxThreadsPerBlock == (4 + kMathWarps) * kWarp);
};

void require(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return;
  throw std::runtime_error(std::string("CUTLASS failed to start the Hopper GEMM: ") +
                           cutlassGetStatusString(status));
}

// Bands of tiles share operands in L2. The scheduler pads the grid to whole bands, so pick one that divides
// it.
int band_width(const GemmArgs& args) {
  const int64_t down = ceil_div(args.a.rows, kGemmTile * kClusterRows),
                across = ceil_div(args.b.rows, kGemmTile);
  int width = 8;
  while (down % width != 0 || across % width != 0) width /= 2;
  return width;
}

template <typename A, typename B, typename Schedule>
void multiply(const Context& context, const GemmArgs& args) {
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<typename Gemm<A, B, Schedule>::Kernel>;
  typename Adapter::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {int(args.a.rows), int(args.b.rows), int(args.depth), 1};
  arguments.mainloop.ptr_A = static_cast<const A*>(args.a.values.data);
  arguments.mainloop.dA = cute::make_stride(args.a.stride, Int<1>{}, int64_t(0));
  arguments.mainloop.ptr_B = static_cast<const B*>(args.b.values.data);
  arguments.mainloop.dB = cute::make_stride(args.b.stride, Int<1>{}, int64_t(0));
  arguments.epilogue = args;
  arguments.hw_info.device_id = current_gpu();
  arguments.hw_info.sm_count = gpu_attribute(cudaDevAttrMultiProcessorCount);
  arguments.scheduler.max_swizzle_size = band_width(args);

  require(Adapter::can_implement(arguments));
  const size_t workspace = Adapter::get_workspace_size(arguments);
  require(
      Adapter().run(arguments, workspace ? context.scratch<char>(workspace) : nullptr, stream_of(context)));
}

// In the ping-pong schedules one warpgroup's epilogue runs under the other's mainloop. Promoted sums
// need twice the registers, so there the two warpgroups share a tile.
template <typename A, typename B>
void multiply_fp8(const Context& context, const GemmArgs& args, int64_t fast_depth) {
  if (args.depth <= fast_depth) {
    return multiply<A, B, cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum>(context, args);
  }
  multiply<A, B, cutlass::gemm::KernelTmaWarpSpecializedCooperative>(context, args);
}

}  // namespace hopper

void multiply_on_hopper(const Context& context, const GemmArgs& args) {
  using namespace hopper;
  using e4m3 = cutlass::float_e4m3_t;
  using e5m2 = cutlass::float_e5m2_t;
  using PingPong = cutlass::gemm::KernelTmaWarpSpecializedPingpong;
  const DType a = args.a.values.dtype, b = args.b.values.dtype;
  if (a == DType::bf16) return multiply<cutlass::bfloat16_t, cutlass::bfloat16_t, PingPong>(context, args);
  if (a == DType::f16) return multiply<cutlass::half_t, cutlass::half_t, PingPong>(context, args);
  if (a == DType::e5m2) return multiply_fp8<e5m2, e4m3>(context, args, kFastGradientDepth);
  if (b == DType::e5m2) return multiply_fp8<e4m3, e5m2>(context, args, kFastGradientDepth);
  multiply_fp8<e4m3, e4m3>(context, args, kFastDepth);
}

}  // namespace fp4::gpu
