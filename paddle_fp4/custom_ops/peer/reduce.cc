// matmul_reduce_scatter: multiplies each other rank's rows and sends them during the next GEMM, this rank's
// own last, then adds the parts in rank order. matmul_all_reduce goes on to gather those sums.
#include "arguments.h"
#include "group.h"

namespace fp4::peer {
namespace {

class Reduction {
 public:
  Reduction(Call& call, bool gathers) : call_(call), operation_(call), gathers_(gathers) {
    gemm_.a = read_operand(call, "a");
    gemm_.b = read_operand(call, "b");
    gemm_.depth = call.integer("depth");
    gemm_.alpha = call.real("alpha", 1.f);
    const DType dtype = call.float_dtype("dtype", DType::f32);
    // In float16 a part can overflow where the sum does not.
    part_dtype_ = dtype == DType::f16 ? DType::f32 : dtype;
    const int64_t rows = gemm_.a.rows, cols = gemm_.b.rows, size = operation_.size;
    call.require(gathers || rows % size == 0, "the rows of a must divide among the ranks");
    const int64_t out_rows = gathers ? rows : rows / size;
    bias_ = call.optional("bias", kFloats, {cols});
    addend_ = call.optional("addend", kFloats, {out_rows, cols});
    if (operation_.finishes()) out_ = call.output("out", dtype, {out_rows, cols});

    row_bytes_ = cols * size_of(part_dtype_);
    product_ = layout_.add(rows * row_bytes_);
    for (int from = 0; from < size; ++from) parts_[from] = layout_.add(ceil_div(rows, size) * row_bytes_);
    if (gathers) total_ = layout_.add(rows * row_bytes_);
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
    const bool splits = operation_.splits && !gemm_.a.transposed;
    if (!splits) multiply(0, gemm_.a.rows);
    for (int step = 1; step < operation_.size; ++step) {
      const int to = operation_.after(step);
      if (splits) multiply(first_row(to), row_count(to));
      void* copies = operation_.fork();
      window.offer(copies, to, parts_[rank], product_ + first_row(to) * row_bytes_,
                   row_count(to) * row_bytes_);
      window.mark_sent(copies, to, 0);
    }
    if (splits) multiply(first_row(rank), row_count(rank));
    if (gathers_) share_sum();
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
    args.out = {window.at(own), part_dtype_};
    call_.kernels().sum(copies, args);
    for (int step = 0; step < operation_.size; ++step) {
      const int to = operation_.after(step);
      if (to != rank) window.offer(copies.stream, to, own, own, row_count(rank) * row_bytes_);
      window.mark_sent(copies.stream, to, 1);
    }
  }

  void finish() {
    if (!gathers_) return write(await_parts(operation_.stream()), 0);
    Window& window = operation_.window();
    for (int step = 0; step < operation_.size; ++step) {
      const int from = operation_.after(-step);
      const int64_t offset = total_ + first_row(from) * row_bytes_;
      window.await(operation_.stream(), from, 1);
      write({row_count(from), gemm_.b.rows, {window.offered(from, offset, offset)}, 1, part_dtype_},
            first_row(from));
    }
  }

  // Adds the bias and the addend, into the output's rows from `first` on.
  void write(SumArgs args, int64_t first) const {
    const int64_t skipped = first * args.cols;
    args.bias = bias_;
    if (addend_.data)
      args.addend = {static_cast<const char*>(addend_.data) + skipped * size_of(addend_.dtype),
                     addend_.dtype};
    args.out = {static_cast<char*>(out_.data) + skipped * size_of(out_.dtype), out_.dtype};
    call_.kernels().sum(call_.context(), args);
  }

  SumArgs await_parts(void* stream) const {
    Window& window = operation_.window();
    const int rank = operation_.rank();
    SumArgs args{row_count(rank), gemm_.b.rows, {}, operation_.size, part_dtype_};
    for (int from = 0; from < operation_.size; ++from) {
      if (from != rank) window.await(stream, from, 0);
      args.parts[from] = window.offered(from, parts_[from], product_ + first_row(rank) * row_bytes_);
    }
    return args;
  }

  void multiply(int64_t first, int64_t rows) const {
    GemmArgs args = gemm_;
    Operand& a = args.a;
    a.rows = rows;
    a.values.data = static_cast<const char*>(a.values.data) + first * a.stride * size_of(a.values.dtype);
    if (a.scales.data) a.scales.data += first * a.scales.stride;
    args.out = {operation_.window().at(product_ + first * row_bytes_), part_dtype_};
    call_.kernels().gemm(call_.context(), args);
  }

  Call& call_;
  Operation operation_;
  const bool gathers_;
  GemmArgs gemm_{};
  DType part_dtype_;
  Input bias_, addend_;
  Output out_{};
  Layout layout_;
  // Offsets in the window: this rank's product, each rank's part of this rank's rows, and all the sums.
  int64_t row_bytes_, product_, parts_[kMaxRanks], total_ = 0;
};

constexpr const char* kInputs = "a b a_scales b_scales bias addend";
const Op kOps[] = {
    {"matmul_reduce_scatter", kInputs, "out", [](Call& call) { Reduction(call, false).run(); }},
    {"matmul_all_reduce", kInputs, "out", [](Call& call) { Reduction(call, true).run(); }},
};

}  // namespace
}  // namespace fp4::peer
