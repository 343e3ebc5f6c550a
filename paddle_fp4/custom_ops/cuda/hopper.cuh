// What Hopper's GEMMs share: CUTLASS's persistent TMA and wgmma mainloop, and its launch.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "chunks.cuh"

namespace fp4::gpu::hopper {

using cute::Int;
using e4m3 = cutlass::float_e4m3_t;
using e5m2 = cutlass::float_e5m2_t;
using cutlass::bfloat16_t;
using cutlass::half_t;

// Two warpgroups share a tile. With FP8 operands this schedule promotes its sums, and the next does not.
using Cooperative = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
using CooperativeFastSums = cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8FastAccum;

constexpr int kTileRows = 128, kClusterRows = 2;
using Cluster = cute::Shape<Int<kClusterRows>, Int<1>, Int<1>>;

template <typename A, int kCols>
using TileShape = cute::Shape<Int<kTileRows>, Int<kCols>, Int<128 / sizeof(A)>>;

template <typename A, typename B, int kCols, int kStages, typename Schedule, typename Epilogue>
using Kernel = cutlass::gemm::kernel::GemmUniversal<
    cute::Shape<int, int, int, int>,
    typename cutlass::gemm::collective::CollectiveBuilder<
        cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, A, cutlass::layout::RowMajor, 16 / sizeof(A), B,
        cutlass::layout::ColumnMajor, 16 / sizeof(B), float, TileShape<A, kCols>, Cluster,
        cutlass::gemm::collective::StageCount<kStages>, Schedule>::CollectiveOp,
    Epilogue>;

// The host side of a CUTLASS epilogue, or of a part of one, whose arguments need no preparation.
template <typename Given>
struct PassedAsItIs {
  using Arguments = Given;
  using Params = Given;

  template <typename Problem>
  static Params to_underlying_arguments(const Problem&, const Arguments& given, void*) {
    return given;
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
};

inline auto rows_apart(int64_t stride) { return cute::make_stride(stride, Int<1>{}, int64_t(0)); }

inline void require(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return;
  throw std::runtime_error(std::string("CUTLASS failed to start the Hopper GEMM: ") +
                           cutlassGetStatusString(status));
}

// Bands of tiles share operands in L2. The scheduler pads the grid to whole bands, so the width divides it.
inline int band_width(const GemmArgs& args, int tile_cols) {
  const int64_t down = ceil_div(args.a.rows, kTileRows * kClusterRows),
                across = ceil_div(args.b.rows, tile_cols);
  int width = 8;
  while (down % width != 0 || across % width != 0) width /= 2;
  return width;
}

// For `arguments` that lack only the hardware's description.
template <typename Kernel>
void run(const Context& context, const GemmArgs& args, typename Kernel::Arguments arguments) {
  static_assert(Kernel::SharedStorageSize <= cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  arguments.hw_info.device_id = current_gpu();
  arguments.hw_info.sm_count = gemm_processors(args, kClusterRows);
  require(Adapter::can_implement(arguments));
  const size_t workspace = Adapter::get_workspace_size(arguments);
  require(
      Adapter().run(arguments, workspace ? context.scratch<char>(workspace) : nullptr, stream_of(context)));
}

template <typename Kernel>
void start(const Context& context, const GemmArgs& args, const typename Kernel::EpilogueArguments& epilogue) {
  typename Kernel::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {int(args.a.rows), int(args.b.rows), int(args.depth), 1};
  arguments.mainloop = {static_cast<const typename Kernel::ElementA*>(args.a.values.data),
                        rows_apart(args.a.stride),
                        static_cast<const typename Kernel::ElementB*>(args.b.values.data),
                        rows_apart(args.b.stride), kPromoteEvery / kWgmmaDepth};
  arguments.epilogue = epilogue;
  arguments.scheduler.max_swizzle_size = band_width(args, cute::size<1>(typename Kernel::TileShape{}));
  run<Kernel>(context, args, arguments);
}

}  // namespace fp4::gpu::hopper
