// The ops that change a matrix's representation. An amax crosses their interface as int32 bits, so
// that an integer maximum over ranks keeps a NaN.
#include <algorithm>

#include "arguments.h"

namespace fp4 {
namespace {

TensorRange read_range(Call& call) {
  TensorRange range{};
  range.amax = static_cast<const float*>(call.optional("amax", {DType::i32}, {1}).data);
  if (!call.has("history")) return range;
  const Fp4Tensor& history = call.input("history", {DType::i32}, {-1});
  range.history = static_cast<const int32_t*>(history.data);
  range.history_length = history.shape[0];
  range.next_history = call.output_as<int32_t>("next_history", DType::i32, {range.history_length});
  range.margin = int32_t(call.integer("margin"));
  call.require(range.history_length > 0, "history must not be empty");
  call.require(0 <= range.margin && range.margin < 127, "margin must be in 0..126");
  range.corrects = call.integer("corrects");
  return range;
}

void declare_arrays(Call& call, Packed& out) {
  Outliers& outliers = out.outliers;
  const bool has_codes = call.integer("with_codes", 1);
  call.require(has_codes || !outliers.capacity, "outliers need the codes");
  if (has_codes)
    out.codes = call.output_as<uint8_t>("codes", DType::u8, {out.rows, code_bytes(out.format, out.cols)});
  out.scales = call.output("scales", is_block(out.format) ? DType::u8 : DType::f32, scales_shape(out)).data;
  if (!outliers.capacity) return;
  const int64_t groups = group_count(out);
  outliers.index = call.output("outlier_index", outliers.index.dtype, {groups, outliers.capacity});
  outliers.value = call.output("outlier_value", outliers.value.dtype, {groups, outliers.capacity});
  outliers.bounds = call.output_as<float>("bounds", DType::f32, {groups, 2});
  if (is_four_bit(out.format) && out.granularity == Granularity::token) {
    outliers.folded_scales = call.output_as<float>("folded_scales", DType::f32, {groups});
  }
}

void declare_records(Call& call, Packed& out) {
  call.require(out.granularity == Granularity::token || out.granularity == Granularity::block,
               "records need granularity=token or block");
  place_records(out, false, nullptr);  // for `record_bytes` alone
  place_records(out, false, call.output("records", DType::i32, {out.rows, out.record_bytes / 4}).data);
}

OperandOutput declare_operand(Call& call, const char* name, const char* scales, const Packed& in,
                              bool transpose) {
  OperandOutput operand = operand_layout(call, in, transpose);
  if (call.integer("mxfp4_as_e4m3") && in.format == Format::mxfp4) {
    require_gpu(call, "mxfp4 as e4m3");
    operand.out.dtype = DType::e4m3;
  }
  const int64_t rows = transpose ? in.cols : in.rows;
  if (name) operand.out = call.output(name, operand.out.dtype, {rows, operand.stride});
  if (const int64_t count = operand_scale_count(in, transpose); count >= 0) {
    operand.scales = call.output_as<float>(scales, DType::f32, {count});
  }
  return operand;
}

void declare_packed_transpose(Call& call, ExpandArgs& args) {
  const Packed& in = args.in;
  call.require(args.transpose && in.granularity == Granularity::tile, "expansion=packed transposes tiles");
  require_gpu(call, "packed operands");
  args.stride = code_bytes(in.format, in.rows);
  args.out = call.output("out", DType::u8, {in.cols, args.stride});
  args.block_scales =
      call.output_as<uint8_t>("out_blocks", DType::u8, {ceil_div(in.cols, 16), ceil_div(in.rows, 16)});
  args.swizzled = call.output_as<uint8_t>("out_swizzled", DType::u8, swizzled_shape(in.cols, in.rows));
}

void amax(Call& call) {
  const Source source = read_source(call);
  float* out = call.output_as<float>("amax", DType::i32, {1});
  if (!call.inferring()) call.kernels().amax(call.context(), source, call.integer("finite_only"), out);
}

void quantize(Call& call) {
  QuantizeArgs args{};
  Packed& out = args.out;
  args.source = read_source(call);
  out.format = read_format(call);
  out.granularity = read_granularity(call, out.format);
  out.rows = args.source.rows;
  out.cols = args.source.cols;
  args.scaling = read_scaling(call, out.format);
  call.require(args.scaling != Scaling::sampled, "scaling=sampled is for cast_transpose");
  args.rounding = call.choice<Rounding>("rounding", "nearest_even nearest_up stochastic");
  if (args.rounding == Rounding::stochastic) {
    args.seed = static_cast<const int64_t*>(call.input("seed", {DType::i64}, {1}).data);
    args.salt = uint32_t(call.integer("salt"));
  }
  const bool by_tensor = out.granularity == Granularity::tensor;
  call.require(!(call.has("amax") || call.has("history")) || by_tensor || out.format == Format::nvfp4,
               "an amax or a history needs a tensor scale");
  args.range = read_range(call);
  call.require(by_tensor || args.range.history_length <= 1, "nvfp4's history is one running amax");
  call.require(args.scaling != Scaling::mse || out.granularity == Granularity::block,
               "scaling=mse needs granularity=block");

  args.below = call.integer("below");
  args.above = call.integer("above");
  const int64_t clamped = args.below + args.above;
  call.require(args.below >= 0 && args.above >= 0 && clamped < std::max<int64_t>(group_size(out), 1),
               "below and above must leave a value of each group unclamped");
  call.require(!clamped || !(is_block(out.format) || call.has("amax") || call.has("history") ||
                             args.source.transform == Transform::hadamard),
               "clamping does not go with block formats, a given amax, a history or the Hadamard transform");

  // The option repeats what the shape says, for frameworks that infer dtypes without shapes.
  const int64_t size = call.integer("group_size", group_size(out));
  call.require(size == group_size(out), "group_size does not match the shape");
  if (clamped && call.integer("compensate")) {
    out.outliers = {clamped, {nullptr, index_dtype(size)}, {nullptr, args.source.dtype}};
  }
  if (call.integer("as_records")) {
    declare_records(call, out);
  } else {
    declare_arrays(call, out);
  }
  if (out.format == Format::nvfp4) out.tensor_scale = call.output_as<float>("tensor_scale", DType::f32, {1});
  if (call.integer("operand"))
    args.untransposed = declare_operand(call, "operand", "operand_scales", out, false);
  if (call.integer("transposed_operand")) {
    args.transposed = declare_operand(call, "transposed_operand", "transposed_operand_scales", out, true);
  }
  if (call.integer("swizzle")) {
    call.require(out.format == Format::nvfp4, "only nvfp4's scales are swizzled as they are");
    require_gpu(call, "swizzled scales");
    args.swizzled = call.output_as<uint8_t>("swizzled", DType::u8, swizzled_shape(out.rows, out.cols));
  }
  if (!call.inferring()) call.kernels().quantize(call.context(), args);
}

void expand(Call& call) {
  ExpandArgs args{};
  args.in = read_packed(call);
  args.expansion = call.choice<Expansion>("expansion", "values operand packed");
  args.transpose = call.integer("transpose");
  if (args.expansion == Expansion::operand) {
    const char* name = call.integer("values", 1) ? "out" : nullptr;
    const OperandOutput operand = declare_operand(call, name, "out_scales", args.in, args.transpose);
    args.out = operand.out;
    args.stride = operand.stride;
    args.scales = operand.scales;
  } else if (args.expansion == Expansion::packed) {
    declare_packed_transpose(call, args);
  } else {
    const int64_t rows = args.transpose ? args.in.cols : args.in.rows;
    args.stride = args.transpose ? args.in.rows : args.in.cols;
    args.out = call.output("out", call.float_dtype("dtype", DType::f32), {rows, args.stride});
  }
  if (call.integer("amaxes")) {
    call.require(args.expansion == Expansion::values && !args.in.outliers.capacity,
                 "amaxes need expansion=values, and no outliers");
    args.row_amaxes = call.output_as<float>("row_amaxes", DType::i32, {args.in.rows});
  }
  if (!call.inferring()) call.kernels().expand(call.context(), args);
}

Cast declare_cast(Call& call, const std::string& name, const char* factors, int64_t rows, int64_t cols) {
  if (!call.integer(name)) return {};
  call.require(!call.has(factors) || !(call.has("amax") || call.has("history")),
               "factors can't be combined with an amax or a history");
  const int64_t stride = call.integer("pad", 1) ? round_up(cols, kOperandAlignment) : cols;
  return {call.factors(factors, cols), call.output_as<uint8_t>(name, DType::u8, {rows, stride}), stride,
          call.output_as<float>(name + "_scale", DType::f32, {1})};
}

void cast_transpose(Call& call) {
  CastTransposeArgs args{};
  args.source = read_source(call);
  args.format = read_format(call);
  call.require(!is_four_bit(args.format), "format must be e4m3 or e5m2");
  args.scaling = read_scaling(call, args.format);
  args.range = read_range(call);
  call.require(args.scaling != Scaling::sampled || !(call.has("amax") || call.has("history")),
               "scaling=sampled can't be combined with an amax or a history");
  args.untransposed =
      declare_cast(call, "untransposed", "column_factors", args.source.rows, args.source.cols);
  args.transposed = declare_cast(call, "transposed", "row_factors", args.source.cols, args.source.rows);
  if (call.integer("sums"))
    args.column_sums = call.output_as<float>("column_sums", DType::f32, {args.source.cols});
  if (!call.inferring()) call.kernels().cast_transpose(call.context(), args);
}

void evaluate(Call& call) {
  EvaluateArgs args{};
  args.source = read_source(call);
  args.transpose = call.integer("transpose");
  const int64_t rows = args.source.rows, cols = args.source.cols;
  if (call.integer("values", 1)) {
    const DType dtype = call.float_dtype("dtype", args.source.dtype);
    args.out = call.output("out", dtype, args.transpose ? Shape{cols, rows} : Shape{rows, cols});
  }
  if (call.integer("sums")) args.column_sums = call.output_as<float>("column_sums", DType::f32, {cols});
  if (call.integer("amaxes")) args.row_amaxes = call.output_as<float>("row_amaxes", DType::i32, {rows});
  if (!call.inferring()) call.kernels().evaluate(call.context(), args);
}

void balance(Call& call) {
  const Fp4Tensor& input = call.input("input_amaxes", {DType::i32}, {-1});
  const int64_t tokens = input.shape[0];
  const BalanceArgs args{
      tokens, static_cast<const float*>(input.data),
      static_cast<const float*>(call.input("gradient_amaxes", {DType::i32}, {tokens}).data),
      call.output_as<float>("input_factors", DType::f32, {tokens}),
      call.output_as<float>("gradient_factors", DType::f32, {tokens})};
  if (!call.inferring()) call.kernels().balance(call.context(), args);
}

const Op kOps[] = {
    {"amax", "x saved up factors", "amax", "transform signs finite_only", amax},
    {"quantize", "x saved up factors amax history seed",
     FP4_PACKED_BUFFERS
     " operand operand_scales transposed_operand transposed_operand_scales swizzled next_history",
     "transform signs format granularity scaling rounding salt margin corrects below above compensate "
     "group_size as_records with_codes operand transposed_operand swizzle mxfp4_as_e4m3",
     quantize},
    {"expand", FP4_PACKED_BUFFERS, "out out_scales out_blocks out_swizzled row_amaxes",
     FP4_PACKED_OPTIONS " expansion transpose values dtype mxfp4_as_e4m3 amaxes", expand},
    {"cast_transpose", "x saved up factors column_factors row_factors amax history",
     "untransposed untransposed_scale transposed transposed_scale column_sums next_history",
     "transform signs format scaling margin corrects untransposed transposed pad sums", cast_transpose},
    {"evaluate", "x saved up factors", "out column_sums row_amaxes",
     "transform signs transpose values dtype sums amaxes", evaluate},
    {"balance", "input_amaxes gradient_amaxes", "input_factors gradient_factors", "", balance},
};

}  // namespace
}  // namespace fp4
