// Hopper's fast GEMM: the mainloop, then CUTLASS's TMA epilogue with `FragmentWriter` as its arithmetic.
#pragma once

#include "hopper.cuh"
#include "tma_epilogue.cuh"

namespace fp4::gpu::hopper {

namespace fusion = cutlass::epilogue::fusion;
namespace epilogue = cutlass::epilogue::collective;

// A node of CUTLASS's epilogue visitor tree. `Out` is float, or bfloat16_t for either 16-bit type.
template <typename Out, int kCols, bool kDge>
struct Finish : PassedAsItIs<TmaGemm> {
  using Stored = std::conditional_t<sizeof(Out) == 4, float, uint16_t>;
  using Writer = FragmentWriter<Stored, kCols, kDge>;
  using SharedStorage = typename Writer::Columns;

  CUTLASS_HOST_DEVICE Finish() {}
  CUTLASS_HOST_DEVICE Finish(const TmaGemm& gemm, const SharedStorage& columns)
      : gemm_(&gemm), columns_(const_cast<SharedStorage*>(&columns)) {}

  CUTLASS_DEVICE bool is_C_load_needed() const { return gemm_->source().data; }
  CUTLASS_DEVICE bool is_producer_load_needed() const { return is_C_load_needed(); }

  template <typename Unused>
  CUTLASS_DEVICE auto get_producer_load_callbacks(const Unused&) {
    return fusion::EmptyProducerLoadCallbacks{};
  }

  template <typename Source>
  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    const GemmArgs& args;
    SharedStorage& columns;
    Writer writer;
    const Source& source;
    int thread, first_row, tile_col, own_col;

    // The last tile's readers have passed the barrier that its last store waits at.
    CUTLASS_DEVICE void begin() {
      if (thread < kCols) columns.load(args, tile_col, thread);
      writer.load_rows(first_row);
    }
    CUTLASS_DEVICE bool begin_sync_needed() const { return true; }

    template <typename... NarrowWeight>
    CUTLASS_DEVICE auto visit(const cutlass::Array<float, Fragment::kSize>& sums, int, int, int step,
                              const cutlass::Array<float, Fragment::kSize>&,
                              const NarrowWeight&... narrow_weight) const {
      using Result = cutlass::Array<Out, Fragment::kSize>;
      static_assert(std::is_same_v<typename Source::value_type, Out>);
      return bit_cast<Result>(writer.finish(bit_cast<Fragment>(sums), own_col + step * Fragment::kCols,
                                            bit_cast<StoredFragment<Stored>>(cute::recast<Result>(source)(0)),
                                            bit_cast<StoredFragment<uint16_t>>(narrow_weight)...));
    }
  };

  template <bool, typename Tile>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(const Tile& tile) {
    check_places(tile.tCcD.layout());
    // A residue is the distance to the output's far corner: from the tile's first value, or the thread's.
    const int rows = cute::get<0>(tile.problem_shape_mnkl), cols = cute::get<1>(tile.problem_shape_mnkl);
    const int tile_col = cols - cute::get<1>(tile.residue_cD);
    return Callbacks<cute::remove_cvref_t<decltype(tile.tCrC)>>{
        {},
        gemm_->args,
        *columns_,
        Writer(*gemm_, *columns_),
        tile.tCrC,
        tile.thread_idx,
        rows - cute::get<0>(tile.residue_tCcD),
        tile_col,
        cols - cute::get<1>(tile.residue_tCcD) - tile_col};
  }

 private:
  // Proves, as it compiles, that each visit brings one `Fragment` and moves on by its width.
  template <typename Places>
  static CUTLASS_DEVICE void check_places(Places) {
    static_assert(decltype(cute::size<3>(Places{}))::value == 1 &&
                  decltype(cute::size<4>(Places{}))::value == kCols / Fragment::kCols &&
                  decltype(cute::size(Places{}))::value == kCols / Fragment::kCols * Fragment::kSize);
    cute::for_each(cute::make_int_sequence<2 * Fragment::kSize>{}, []([[maybe_unused]] auto index) {
      constexpr int kStep = decltype(index)::value / Fragment::kSize;
      constexpr int kAt = decltype(index)::value % Fragment::kSize;
      using Place = decltype(cute::ArithmeticTuple<Int<0>, Int<0>>{} + Places{}(decltype(index){}));
      static_assert(decltype(cute::get<0>(Place{}))::value == Fragment::row_of(kAt));
      static_assert(decltype(cute::get<1>(Place{}))::value ==
                    kStep * Fragment::kCols + Fragment::col_of(kAt));
    });
  }

  const TmaGemm* gemm_;
  SharedStorage* columns_;
};

// `kStages` is as many as fit beside the epilogue.
template <typename Out, int kCols, bool kDge, int kStages>
struct TmaKernels {
  using Shape = TileShape<e4m3, kCols>;  // the epilogue reads no depth from it
  using Schedule = cutlass::epilogue::TmaWarpSpecializedCooperative;
  using RowMajor = cutlass::layout::RowMajor;
  static constexpr bool kLoadsNarrowWeight = sizeof(Out) == 4;

  using Described = epilogue::detail::AuxLoadDescriptor<
      epilogue::detail::EpilogueDescriptor<Shape, epilogue::EpilogueTileAuto, Out, Out, Schedule>, RowMajor,
      bfloat16_t>;
  using NarrowWeight = fusion::Sm90AuxLoad<Described::Stages, typename Described::EpilogueTile, bfloat16_t,
                                           typename Described::Stride, typename Described::SmemLayoutAtom,
                                           typename Described::CopyOpS2R>;
  using Root = Finish<Out, kCols, kDge>;
  using Tree =
      std::conditional_t<kLoadsNarrowWeight, fusion::Sm90EVT<Root, fusion::Sm90AccFetch, NarrowWeight>,
                         fusion::Sm90EVT<Root, fusion::Sm90AccFetch>>;

  template <typename A, typename B, typename MainloopSchedule>
  static void multiply(const Context& context, const TmaGemm& gemm) {
    using Epilogue =
        typename epilogue::CollectiveBuilder<cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp,
                                             TileShape<A, kCols>, Cluster, epilogue::EpilogueTileAuto, float,
                                             float, Out, RowMajor, 16 / sizeof(Out), Out, RowMajor,
                                             16 / sizeof(Out), Schedule, Tree>::CollectiveOp;
    const auto stride = rows_apart(gemm.args.b.rows);
    const auto* out = static_cast<const Out*>(gemm.args.out.data);
    // An absent source is never loaded, but it is still described to the driver.
    const auto* source = gemm.source().data ? static_cast<const Out*>(gemm.source().data) : out;
    typename Epilogue::Arguments arguments{{}, source, stride, out, stride};
    if constexpr (kLoadsNarrowWeight) {
      const auto* weight = static_cast<const bfloat16_t*>(gemm.narrow_weight().data);
      // Rows of 4 floats are not rows of whole 16-byte words in 16 bits, which the driver would refuse.
      arguments.thread = {{}, {weight, bfloat16_t(0), rows_apart(round_up(gemm.args.b.rows, 8))}, gemm};
    } else {
      arguments.thread = {{}, gemm};
    }
    start<Kernel<A, B, kCols, kStages, MainloopSchedule, Epilogue>>(context, gemm.args, arguments);
  }
};

}  // namespace fp4::gpu::hopper
