// The ops that multiply and add.
#include "arguments.h"

namespace fp4 {
namespace {

Dge read_dge(const Call& call, int64_t rows, int64_t cols) {
  const bool by_row = call.integer("dge_by_row");
  return {call.optional("dge_weight", kFloats, {rows, cols}),
          call.factors("dge_scales", by_row ? rows : cols), by_row, call.real("dge_k", 5.f),
          call.real("dge_limit", 3.f)};
}

void gemm(Call& call) {
  GemmArgs args = read_product(call);
  const int64_t rows = args.a.rows, cols = args.b.rows;
  args.dge = read_dge(call, rows, cols);
  args.bias = call.optional("bias", kFloats, {cols});
  args.addend = call.optional("addend", kFloats, {rows, cols});
  args.promote = call.integer("promote");
  if (call.integer("in_place")) {
    const Fp4Tensor& addend = call.input("addend", kFloats, {rows, cols});
    args.out = {addend.data, addend.dtype};
  } else {
    args.out = call.output("out", call.float_dtype("dtype", DType::f32), {rows, cols});
  }
  if (!call.inferring()) call.kernels().gemm(call.context(), args);
}

void dge(Call& call) {
  const Fp4Tensor& weight = call.input("dge_weight", kFloats, {-1, -1});
  const int64_t rows = weight.shape[0], cols = weight.shape[1];
  const DgeArgs args{rows, cols, call.optional("values", kFloats, {rows, cols}), read_dge(call, rows, cols),
                     call.output("out", weight.dtype, {rows, cols})};
  if (!call.inferring()) call.kernels().dge(call.context(), args);
}

void sum(Call& call) {
  const Fp4Tensor& parts = call.input("parts", kFloats, {-1, -1, -1});
  call.require(0 < parts.shape[0] && parts.shape[0] <= SumArgs::kMaxParts, "there must be 1 to 16 parts");
  SumArgs args{};
  args.count = int32_t(parts.shape[0]);
  args.rows = parts.shape[1];
  args.cols = parts.shape[2];
  args.dtype = parts.dtype;
  args.bias = call.optional("bias", kFloats, {args.cols});
  args.addend = call.optional("addend", kFloats, {args.rows, args.cols});
  args.out = call.output("out", call.float_dtype("dtype", parts.dtype), {args.rows, args.cols});
  if (call.inferring()) return;
  for (int i = 0; i < args.count; ++i) {
    args.parts[i] = static_cast<const char*>(parts.data) + i * args.rows * args.cols * size_of(parts.dtype);
  }
  call.kernels().sum(call.context(), args);
}

const Op kOps[] = {
    {"gemm", FP4_GEMM_INPUTS "bias addend dge_weight dge_scales", "out",
     FP4_GEMM_OPTIONS " promote in_place dge_by_row dge_k dge_limit", gemm},
    {"dge", "dge_weight dge_scales values", "out", "dge_by_row dge_k dge_limit", dge},
    {"sum", "parts bias addend", "out", "dtype", sum},
};

}  // namespace
}  // namespace fp4
