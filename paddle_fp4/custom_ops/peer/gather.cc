// all_gather_matmul: multiplies some ranks' rows while the next ones are on their way. The rows are `x`, or a
// packed matrix's one buffer. With no `b` it only gathers. With wire=8, `x` travels encoded.
//
// The caller decides how rows become an operand (core/operand.py), and says so in the option `prepare`.
#include "arguments.h"
#include "group.h"
#include "wire_format.h"

namespace fp4::peer {
namespace {

// How gathered rows become the GEMM's operand.
enum class Prepare {
  none,     // they are one already
  values,   // dequantized by `expand`
  operand,  // widened by `expand`, with their scales left to the GEMM
  cast,     // a gradient, cast to FP8
  packed,   // kept packed, for FP4 tensor cores
};

class Gather {
 public:
  explicit Gather(Call& call)
      : call_(call),
        operation_(call),
        prepare_(call.choice<Prepare>("prepare", "none values operand cast packed")) {
    call.require(call.has("x") + call.has("codes") + call.has("records") == 1,
                 "one of x, codes and records must be given");
    own_ = call.input(call.has("x") ? "x" : call.has("codes") ? "codes" : "records");
    call.require(own_.rank == 2, "the gathered rows must be a matrix");
    rows_ = own_.shape[0];
    if (operation_.is_8_bit) call.input("x", kFloats, {-1, -1});
    plain_row_bytes_ = own_.shape[1] * size_of(own_.dtype);
    row_bytes_ = operation_.is_8_bit ? wire_row_bytes(own_.shape[1]) : plain_row_bytes_;
    if (operation_.finishes() && call.integer("keep")) {
      gathered_ = call.output("gathered", own_.dtype, {operation_.size * rows_, own_.shape[1]}).data;
    }
    if (call.has("b")) read_product();
  }

  void run() {
    operation_.run(operation_.size * rows_ * row_bytes_, [&] { send(); }, [&] { receive(); });
  }

 private:
  void read_product() {
    gemm_.depth = call_.integer("depth");
    gemm_.b = read_operand(call_, "b", gemm_.depth);
    gemm_.alpha = call_.real("alpha", 1.f);
    gemm_.bias = call_.optional("bias", kFloats, {gemm_.b.rows});
    if (call_.has("x")) {
      call_.input("x", kFloats, {-1, gemm_.depth});
      call_.require(prepare_ == Prepare::none || prepare_ == Prepare::cast,
                    "only packed rows can be expanded");
      cast_.format = read_format(call_);
      cast_.scaling = read_scaling(call_, cast_.format);
      cast_.untransposed.factors = call_.factors("column_factors", gemm_.depth);
    } else {
      packed_ = read_packed(call_);
      call_.require(packed_.cols == gemm_.depth, "cols must equal depth");
      call_.require(packed_.record_bytes || packed_.granularity == Granularity::tensor,
                    "only records, or codes with one scale, can be gathered");
      call_.require(prepare_ != Prepare::cast, "only plain rows can be cast");
      call_.require(prepare_ != Prepare::none || (!packed_.record_bytes && !is_four_bit(packed_.format)),
                    "these rows must be expanded");
      if (prepare_ == Prepare::packed) {
        call_.require(is_block(packed_.format) && !packed_.tensor_scale_stride,
                      "these rows can't stay packed");
        require_gpu(call_, "packed operands");
      }
    }
    gemm_.a.scales = call_.factors("a_scales", 1);
    if (!operation_.finishes()) return;
    gemm_.out =
        call_.output("out", call_.float_dtype("dtype", DType::f32), {operation_.size * rows_, gemm_.b.rows});
  }

  void send() {
    Window& window = operation_.window();
    const int64_t bytes = rows_ * row_bytes_, own = operation_.rank() * bytes;
    // The copy stream reads the window alone, so the framework may reuse the input's memory at once.
    if (operation_.is_8_bit) {
      uint8_t* const encoded = reinterpret_cast<uint8_t*>(window.at(own));
      call_.kernels().wire_encode(call_.context(), {rows_, own_.shape[1], {own_.data, own_.dtype}, encoded});
    } else {
      window.copy(operation_.stream(), window.at(own), own_.data, bytes);
    }
    void* copies = operation_.fork();
    const int subgroup = subgroup_size();
    for (int step = 1; step < operation_.size; ++step) {
      const int to = operation_.partner(step, subgroup);
      window.put(copies, to, own, own, bytes);
      window.mark_sent(copies, to, 0);
    }
  }

  void receive() {
    Window& window = operation_.window();
    const int subgroup = subgroup_size();
    for (int step = 0; step < operation_.size; step += subgroup) {
      const int first = operation_.partner(-step, subgroup) / subgroup * subgroup;
      for (int from = first; from < first + subgroup; ++from) {
        if (from != operation_.rank()) window.await(operation_.stream(), from, 0);
      }
      const int64_t first_row = first * rows_, rows = subgroup * rows_;
      void* data = operation_.is_8_bit ? decode(first_row, rows) : window.at(first_row * row_bytes_);
      if (gemm_.out.data) multiply(data, first_row, rows);
    }
    if (gathered_ && !operation_.is_8_bit) {
      window.copy(operation_.stream(), gathered_, window.at(0), operation_.size * rows_ * row_bytes_);
    }
  }

  // Returns where the rows now are: in the output `gathered`, if that is wanted.
  void* decode(int64_t first, int64_t rows) const {
    if (rows * plain_row_bytes_ == 0) return nullptr;
    const Context& context = call_.context();
    void* out = gathered_ ? static_cast<char*>(gathered_) + first * plain_row_bytes_
                          : context.scratch<char>(rows * plain_row_bytes_);
    WireSumArgs args{rows, own_.shape[1], {operation_.window().at(first * row_bytes_)}, 1};
    args.out = {out, own_.dtype};
    args.saturate = true;
    call_.kernels().wire_sum(context, args);
    return out;
  }

  int subgroup_size() const {
    return call_.has("b") ? operation_.subgroup_size(rows_, row_bytes_, gemm_) : operation_.size;
  }

  void multiply(void* data, int64_t first, int64_t rows) const {
    GemmArgs args = gemm_;
    args.a.rows = rows;
    call_.has("x") ? read_plain(data, args.a) : read_packed_rows(data, args.a);
    args.out.data = static_cast<char*>(args.out.data) + first * args.b.rows * size_of(args.out.dtype);
    call_.kernels().gemm(call_.context(), args);
  }

  void read_plain(const void* data, Operand& a) const {
    const int64_t depth = gemm_.depth;
    a.values = {data, own_.dtype};
    a.stride = depth;
    if (prepare_ == Prepare::none) return;
    const Context& context = call_.context();
    CastTransposeArgs args = cast_;
    args.source = {data, nullptr, own_.dtype, a.rows, depth, depth};
    Cast& out = args.untransposed;
    out.stride = round_up(depth, kOperandAlignment);
    out.codes = context.scratch<uint8_t>(a.rows * out.stride);
    out.scale = context.scratch<float>(1);
    call_.kernels().cast_transpose(context, args);
    a = {{out.codes, operand_dtype(args.format)}, a.rows, out.stride, false, {out.scale, 0}, true};
  }

  void read_packed_rows(void* data, Operand& a) const {
    ExpandArgs args{packed_, prepare_ == Prepare::values ? Expansion::values : Expansion::operand};
    Packed& in = args.in;
    in.rows = a.rows;
    in.codes = static_cast<uint8_t*>(data);
    if (in.record_bytes) place_records(in, in.tensor_scale_stride, data);
    if (prepare_ == Prepare::packed) {
      a = packed_operand(in, a.scales);
      return;
    }
    a.values = {data, operand_dtype(in.format)};
    a.stride = in.cols;
    if (prepare_ == Prepare::none) return;

    const Context& context = call_.context();
    if (prepare_ == Prepare::values) {
      a.values.dtype = call_.float_dtype("outlier_dtype", DType::f32);
    } else {
      a.stride = operand_layout(call_, in, false).stride;
      if (operand_scale_count(in, false) >= 0) a.scales = {args.scales = context.scratch<float>(a.rows), 1};
    }
    args.out = {context.scratch<char>(a.rows * a.stride * size_of(a.values.dtype)), a.values.dtype};
    args.stride = a.stride;
    call_.kernels().expand(context, args);
    a.values.data = args.out.data;
  }

  Call& call_;
  Operation operation_;
  const Prepare prepare_;
  Fp4Tensor own_;
  int64_t rows_;                         // of each rank
  int64_t row_bytes_, plain_row_bytes_;  // as a row travels, and as it is given
  void* gathered_ = nullptr;
  Packed packed_{};
  CastTransposeArgs cast_{};
  GemmArgs gemm_{};
};

const Op kOp{"all_gather_matmul",
             "x " FP4_PACKED_BUFFERS " a_scales " FP4_OPERAND_INPUTS("b") "column_factors bias",
             "out gathered",
             FP4_PEER_OPTIONS " " FP4_PACKED_OPTIONS
                              " " FP4_OPERAND_OPTIONS("b") "keep prepare scaling depth alpha dtype",
             [](Call& call) { Gather(call).run(); }};

}  // namespace
}  // namespace fp4::peer
