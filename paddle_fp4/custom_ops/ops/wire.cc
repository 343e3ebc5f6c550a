// The ops of the 8-bit wire format. Encoded rows are int32, which every collective and device can move.
#include "call.h"
#include "wire_format.h"

namespace fp4 {
namespace {

uint8_t* declare_encoded(Call& call, int64_t rows, int64_t cols) {
  return call.output_as<uint8_t>("out", DType::i32, {rows, wire_row_bytes(cols) / 4});
}

void wire_encode(Call& call) {
  const Fp4Tensor& values = call.input("values", kFloats, {-1, -1});
  const int64_t rows = values.shape[0], cols = values.shape[1];
  const WireEncodeArgs args{rows, cols, {values.data, values.dtype}, declare_encoded(call, rows, cols)};
  if (!call.inferring()) call.kernels().wire_encode(call.context(), args);
}

// `parts` is [parts, rows, words]. With the option `encode`, the sum comes out encoded.
void wire_sum(Call& call) {
  WireSumArgs args{};
  args.cols = call.integer("cols");
  call.require(args.cols >= 0, "cols must not be negative");
  const Fp4Tensor& parts = call.input("parts", {DType::i32}, {-1, -1, wire_row_bytes(args.cols) / 4});
  call.require(parts.shape[0] > 0, "there must be at least one part");
  args.count = int32_t(parts.shape[0]);
  args.rows = parts.shape[1];
  args.parts[0] = parts.data;
  args.part_stride = args.rows * wire_row_bytes(args.cols);
  if (call.integer("encode")) {
    call.require(!call.has("bias") && !call.has("addend"), "an encoded sum takes no bias and no addend");
    args.encoded = declare_encoded(call, args.rows, args.cols);
  } else {
    args.bias = call.optional("bias", kFloats, {args.cols});
    args.addend = call.optional("addend", kFloats, {args.rows, args.cols});
    args.saturate = call.integer("saturate");
    args.out = call.output("out", call.float_dtype("dtype", DType::f32), {args.rows, args.cols});
  }
  if (!call.inferring() && args.part_stride > 0) call.kernels().wire_sum(call.context(), args);
}

const Op kOps[] = {
    {"wire_encode", "values", "out", "", wire_encode},
    {"wire_sum", "parts bias addend", "out", "cols dtype saturate encode", wire_sum},
};

}  // namespace
}  // namespace fp4
