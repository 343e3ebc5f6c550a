// Hopper's grouped GEMM: one persistent grid goes through the tiles of many products.
//
// CUTLASS 4.2's grouped TMA epilogue can't load a second matrix, as DGE needs, so this has the general one.
#pragma once

#include <cutlass/gemm/group_array_problem_shape.hpp>

#include "general_epilogue.cuh"

namespace fp4::gpu::hopper {

using Sizes = cute::Shape<int, int, int>;

template <typename A, typename B, typename Schedule>
using GroupedKernel = cutlass::gemm::kernel::GemmUniversal<
    cutlass::gemm::GroupProblemShape<Sizes>,
    typename cutlass::gemm::collective::CollectiveBuilder<
        cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, A, cutlass::layout::RowMajor*, 16 / sizeof(A), B,
        cutlass::layout::ColumnMajor*, 16 / sizeof(B), float, TileShape<A, kGemmTile>, Cluster,
        cutlass::gemm::collective::StageCount<5>, Schedule>::CollectiveOp,
    GeneralEpilogue<const GemmArgs*>>;

// Several arrays with an entry for each group, which reach the device in one copy.
class Tables {
 public:
  // Returns the array's offset.
  template <typename T>
  size_t add(const std::vector<T>& array) {
    const size_t offset = words_.size();
    words_.resize(offset + ceil_div(array.size() * sizeof(T), sizeof(uint4)));
    memcpy(&words_[offset], array.data(), array.size() * sizeof(T));
    return offset;
  }
  uint4* upload(const Context& context) const { return gpu::upload(context, words_); }

 private:
  std::vector<uint4> words_;
};

template <typename A, typename B, typename Schedule, bool kPromotes = false>
void start_groups(const Context& context, const std::vector<GemmArgs>& groups) {
  using Kernel = GroupedKernel<A, B, Schedule>;
  using Stride = typename Kernel::InternalStrideA;
  static_assert(std::is_same_v<Stride, typename Kernel::InternalStrideB>);
  static_assert(Kernel::MaxThreadsPerBlock == (4 + kMathWarps) * kWarp);

  std::vector<Sizes> sizes;
  std::vector<const void*> addresses[2];
  std::vector<Stride> strides[2];
  for (const GemmArgs& args : groups) {
    sizes.push_back({int(args.a.rows), int(args.b.rows), int(args.depth)});
    for (const int side : {0, 1}) {
      const Operand& operand = side ? args.b : args.a;
      addresses[side].push_back(operand.values.data);
      strides[side].push_back(cute::make_stride(operand.stride, Int<1>{}, Int<0>{}));
    }
  }
  Tables tables;
  const size_t at_groups = tables.add(groups), at_sizes = tables.add(sizes);
  const size_t at_a = tables.add(addresses[0]), at_a_strides = tables.add(strides[0]);
  const size_t at_b = tables.add(addresses[1]), at_b_strides = tables.add(strides[1]);
  uint4* const table = tables.upload(context);

  typename Kernel::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  arguments.problem_shape = {int(groups.size()), reinterpret_cast<Sizes*>(table + at_sizes), sizes.data()};
  arguments.mainloop.ptr_A = reinterpret_cast<const A**>(table + at_a);
  arguments.mainloop.dA = reinterpret_cast<Stride*>(table + at_a_strides);
  arguments.mainloop.ptr_B = reinterpret_cast<const B**>(table + at_b);
  arguments.mainloop.dB = reinterpret_cast<Stride*>(table + at_b_strides);
  if constexpr (kPromotes) arguments.mainloop.mma_promotion_interval = kPromoteEvery / kWgmmaDepth;
  arguments.epilogue = reinterpret_cast<const GemmArgs*>(table + at_groups);
  run<Kernel>(context, groups[0], arguments);
}

}  // namespace fp4::gpu::hopper
