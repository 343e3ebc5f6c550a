// matmul_reduce_scatter: multiplies each other subgroup's rows and sends them during the next GEMM, this
// rank's own subgroup last, then adds the parts in rank order. matmul_all_reduce goes on to gather those
// sums. `partial` is added to this rank's product before the sum, and `bias` and `addend` after it.
//
// With wire=8, every part is encoded, this rank's own too. So a row's sum does not depend on who adds it.
#include <algorithm>

#include "arguments.h"
#include "group.h"
#include "wire_format.h"

namespace fp4::peer {
namespace {

WireSumArgs of_encoded_parts(const SumArgs& sum) {
  WireSumArgs args{sum.rows, sum.cols};
  std::copy_n(sum.parts, sum.count, args.parts);
  args.count = sum.count;
  args.bias = sum.bias;
  args.addend = sum.addend;
  args.out = sum.out;
  return args;
}

class Reduction {
 public:
  Reduction(Call& call, bool is_all_reduce) : call_(call), operation_(call), is_all_reduce_(is_all_reduce) {
    gemm_ = read_product(call);
    const DType dtype = call.float_dtype("dtype", DType::f32);
    // In float16 a part can overflow where the sum does not.
    part_dtype_ = dtype == DType::f16 ? DType::f32 : dtype;
    const int64_t rows = gemm_.a.rows, cols = gemm_.b.rows, size = operation_.size;
    call.require(is_all_reduce || rows % size == 0, "the rows of a must divide among the ranks");
    const int64_t out_rows = is_all_reduce ? rows : rows / size;
    gemm_.addend = call.optional("partial", kFloats, {rows, cols});
    bias_ = call.optional("bias", kFloats, {cols});
    addend_ = call.optional("addend", kFloats, {out_rows, cols});
    if (operation_.finishes()) out_ = call.output("out", dtype, {out_rows, cols});

    row_bytes_ = operation_.is_8_bit ? wire_row_bytes(cols) : cols * size_of(part_dtype_);
    swaps_products_ = is_all_reduce && operation_.is_8_bit && size == 2;
    const int64_t part_rows = swaps_products_ ? rows : ceil_div(rows, size);
    product_ = layout_.add(rows * row_bytes_);
    for (int from = 0; from < size; ++from) parts_[from] = layout_.add(part_rows * row_bytes_);
    if (is_all_reduce && !swaps_products_) total_ = layout_.add(rows * row_bytes_);
  }

  void run() {
    operation_.run(layout_.bytes, [&] { start(); }, [&] { finish(); });
  }

 private:
  int64_t first_row(int rank) const { return gemm_.a.rows * rank / operation_.size; }
  int64_t row_count(int rank) const { return first_row(rank + 1) - first_row(rank); }

  void start() {
    Window& window = operation_.window();
    const int rank = operation_.rank();
    const int size = operation_.size;
    const int subgroup =
        has_separate_rows(gemm_.a) ? operation_.subgroup_size(gemm_.a.rows / size, row_bytes_, gemm_) : size;
    for (int step = subgroup; step < size + subgroup; ++step) {
      const int to = operation_.partner(step, subgroup), first_rank = to / subgroup * subgroup;
      if (step % subgroup == 0) {
        multiply(first_row(first_rank), first_row(first_rank + subgroup) - first_row(first_rank));
      }
      const int64_t offset = first_row(to) * row_bytes_, bytes = row_count(to) * row_bytes_;
      if (swaps_products_) {
        window.send(operation_.fork(), 1 - rank, parts_[rank] + offset, product_ + offset, bytes);
      } else if (to != rank) {
        void* copies = operation_.fork();
        window.send(copies, to, parts_[rank], product_ + offset, bytes);
        window.mark_sent(copies, to, 0);
      }
    }
    if (swaps_products_) {
      window.mark_sent(operation_.fork(), 1 - rank, 0);
    } else if (is_all_reduce_) {
      share_sum();
    }
  }

  // On the copy stream, so that the whole all-reduce runs beside the caller's next GEMM.
  void share_sum() {
    Window& window = operation_.window();
    const int rank = operation_.rank();
    const auto no_scratch = [](void*, int64_t) -> void* {
      throw std::logic_error("a sum has no scratch here");
    };
    const Context copies{operation_.fork(), no_scratch, nullptr};
    const int64_t own = total_ + first_row(rank) * row_bytes_;
    SumArgs args = await_parts(copies.stream);
    if (operation_.is_8_bit) {
      WireSumArgs encoded = of_encoded_parts(args);
      encoded.encoded = reinterpret_cast<uint8_t*>(window.at(own));
      call_.kernels().wire_sum(copies, encoded);
    } else {
      args.out = {window.at(own), part_dtype_};
      call_.kernels().sum(copies, args);
    }
    window.mark_own();
    for (int step = 1; step < operation_.size; ++step) {
      const int to = operation_.partner(step, 1);
      window.send(copies.stream, to, own, own, row_count(rank) * row_bytes_);
      window.mark_sent(copies.stream, to, 1);
    }
  }

  void finish() {
    if (!is_all_reduce_ || swaps_products_) return write(await_parts(operation_.stream()), 0);
    Window& window = operation_.window();
    for (int step = 0; step < operation_.size; ++step) {
      const int from = operation_.partner(-step, 1);
      const int64_t offset = total_ + first_row(from) * row_bytes_;
      if (from == operation_.rank()) {
        window.await_own(operation_.stream());
      } else {
        window.await(operation_.stream(), from, 1);
      }
      write({row_count(from), gemm_.b.rows, {window.received(from, offset, offset)}, 1, part_dtype_},
            first_row(from));
    }
  }

  // Adds the bias and the addend, into the output's rows from `first` on.
  void write(SumArgs args, int64_t first) const {
    args.bias = bias_;
    args.addend = from_row(addend_, first, args.cols);
    args.out = from_row(out_, first, args.cols);
    if (operation_.is_8_bit) return call_.kernels().wire_sum(call_.context(), of_encoded_parts(args));
    call_.kernels().sum(call_.context(), args);
  }

  SumArgs await_parts(void* stream) const {
    Window& window = operation_.window();
    const int rank = operation_.rank();
    const int64_t first = swaps_products_ ? 0 : first_row(rank);
    const int64_t rows = swaps_products_ ? gemm_.a.rows : row_count(rank);
    SumArgs args{rows, gemm_.b.rows, {}, operation_.size, part_dtype_};
    for (int from = 0; from < operation_.size; ++from) {
      if (from != rank) window.await(stream, from, 0);
      args.parts[from] = window.received(from, parts_[from], product_ + first * row_bytes_);
    }
    return args;
  }

  void multiply(int64_t first, int64_t rows) const {
    GemmArgs args = rows_of(gemm_, first, rows);
    const Context& context = call_.context();
    char* const in_window = operation_.window().at(product_ + first * row_bytes_);
    const int64_t cols = gemm_.b.rows;
    if (rows * cols == 0) return;
    void* product =
        operation_.is_8_bit ? context.scratch<char>(rows * cols * size_of(part_dtype_)) : in_window;
    args.out = {product, part_dtype_};
    call_.kernels().gemm(context, args);
    if (!operation_.is_8_bit) return;
    call_.kernels().wire_encode(context,
                                {rows, cols, {product, part_dtype_}, reinterpret_cast<uint8_t*>(in_window)});
  }

  Call& call_;
  Operation operation_;
  const bool is_all_reduce_;
  // Two ranks that swap their whole products send as many bytes as in two halves, and round only once.
  bool swaps_products_;
  GemmArgs gemm_{};
  DType part_dtype_;
  Input bias_, addend_;
  Output out_{};
  Layout layout_;
  // Offsets in the window: this rank's product, each rank's part of this rank's rows, and all the sums.
  int64_t row_bytes_, product_, parts_[kMaxRanks], total_ = 0;
};

constexpr const char* kInputs = FP4_GEMM_INPUTS "partial bias addend";
constexpr const char* kOptions = FP4_PEER_OPTIONS " " FP4_GEMM_OPTIONS;
const Op kOps[] = {
    {"matmul_reduce_scatter", kInputs, "out", kOptions, [](Call& call) { Reduction(call, false).run(); }},
    {"matmul_all_reduce", kInputs, "out", kOptions, [](Call& call) { Reduction(call, true).run(); }},
};

}  // namespace
}  // namespace fp4::peer
