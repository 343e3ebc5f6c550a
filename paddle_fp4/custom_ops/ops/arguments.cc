#include "arguments.h"

#include <algorithm>

namespace fp4 {

Format read_format(const Call& call) {
  return call.choice<Format>("format", "e2m1 e1m2 e4m3 e5m2 mxfp4 nvfp4");
}

Granularity read_granularity(const Call& call, Format format) {
  const auto granularity = call.choice<Granularity>("granularity", "tensor token channel block tile");
  const bool fits = granularity == Granularity::tile
                        ? format == Format::nvfp4
                        : is_block(format) == (granularity == Granularity::block);
  call.require(
      fits, "mxfp4 and nvfp4 need granularity=block (or tile, for nvfp4), and no other format takes those");
  return granularity;
}

Scaling read_scaling(const Call& call, Format format) {
  const auto scaling = call.choice<Scaling>("scaling", "exact pow2 floor rceil sampled mse rounded_up");
  call.require((format == Format::mxfp4) == (scaling == Scaling::floor || scaling == Scaling::rceil) &&
                   (scaling != Scaling::mse || format == Format::nvfp4) &&
                   (scaling != Scaling::rounded_up || format == Format::e2m1),
               "this scaling does not go with this format");
  return scaling;
}

int64_t group_size(const Packed& p) {
  if (p.granularity == Granularity::tensor) return p.rows * p.cols;
  return p.granularity == Granularity::channel ? p.rows : p.cols;
}

Shape scales_shape(const Packed& p) {
  if (!is_block(p.format)) return {group_count(p)};
  const int64_t rows = p.granularity == Granularity::tile ? ceil_div(p.rows, 16) : p.rows;
  return {rows, ceil_div(p.cols, block_width(p.format))};
}

void place_records(Packed& p, bool own_tensor_scales, void* records) {
  int64_t bytes = 0;
  const auto place = [&](auto*& array, int64_t size) {
    array = reinterpret_cast<std::decay_t<decltype(array)>>(reinterpret_cast<uintptr_t>(records) + bytes);
    bytes += round_up(size, 4);
  };
  place(p.codes, code_bytes(p.format, p.cols));
  place(p.scales, is_block(p.format) ? ceil_div(p.cols, block_width(p.format)) : 4);
  if (own_tensor_scales) place(p.tensor_scale, 4);
  if (Outliers& outliers = p.outliers; outliers.capacity) {
    place(outliers.bounds, 8);
    if (is_four_bit(p.format)) place(outliers.folded_scales, 4);
    place(outliers.value.data, outliers.capacity * size_of(outliers.value.dtype));
    place(outliers.index.data, outliers.capacity * size_of(outliers.index.dtype));
  }
  p.record_bytes = round_up(std::max<int64_t>(bytes, 1), 16);
  if (own_tensor_scales) p.tensor_scale_stride = p.record_bytes / 4;
}

DType index_dtype(int64_t size) {
  return size <= (1 << 15) ? DType::i16 : size <= (int64_t(1) << 31) ? DType::i32 : DType::i64;
}

Source read_source(const Call& call) {
  const Fp4Tensor& x = call.input("x", kFloats, {-1, -1});
  const auto transform = call.choice<Transform>(
      "transform", "none gelu swiglu gelu_backward swiglu_backward hadamard gate_backward up_backward");
  Source source{x.data,     nullptr,    x.dtype,   x.shape[0],
                x.shape[1], x.shape[1], transform, uint32_t(call.integer("signs"))};
  if (transform == Transform::gate_backward || (transform == Transform::swiglu && call.has("up"))) {
    source.up = call.input("up", {x.dtype}, {source.rows, source.cols}).data;
  } else if (transform == Transform::swiglu) {
    call.require(source.cols % 2 == 0, "swiglu needs an even number of columns");
    source.cols /= 2;
  }
  if (transform == Transform::swiglu_backward) source.cols *= 2;
  call.require(transform == Transform::hadamard || !call.has("factors"), "factors need transform=hadamard");
  source.factors = call.factors("factors", source.stored_cols);
  if (transform == Transform::hadamard) source.cols = round_up(source.cols, 16);
  if (transform >= Transform::gelu_backward && transform != Transform::hadamard) {
    source.saved = call.input("saved", {x.dtype}, {source.rows, source.cols}).data;
  }
  return source;
}

Packed read_packed(const Call& call) {
  Packed p{};
  p.format = read_format(call);
  p.granularity = read_granularity(call, p.format);
  p.cols = call.integer("cols");
  call.require(p.cols >= 0, "cols must not be negative");
  if (call.has("records")) {
    call.require(p.granularity == Granularity::token || p.granularity == Granularity::block,
                 "records need granularity=token or block");
    p.outliers.capacity = call.integer("capacity");
    call.require(p.outliers.capacity >= 0 && !(is_block(p.format) && p.outliers.capacity),
                 "this capacity does not go with this format");
    p.outliers.index.dtype = index_dtype(p.cols);
    p.outliers.value.dtype = call.float_dtype("outlier_dtype", DType::f32);
    p.tensor_scale =
        static_cast<float*>(const_cast<void*>(call.optional("tensor_scale", {DType::f32}, {1}).data));
    place_records(p, p.format == Format::nvfp4 && !call.has("tensor_scale"), call.input("records").data);
    p.rows = call.input("records", {DType::i32}, {-1, p.record_bytes / 4}).shape[0];
    return p;
  }
  const Fp4Tensor& codes = call.input("codes", {DType::u8}, {-1, code_bytes(p.format, p.cols)});
  p.rows = codes.shape[0];
  p.codes = static_cast<uint8_t*>(codes.data);
  p.scales = call.input("scales", {is_block(p.format) ? DType::u8 : DType::f32}, scales_shape(p)).data;
  if (p.format == Format::nvfp4) {
    p.tensor_scale_stride = call.input("tensor_scale").rank == 2;
    const Shape shape = p.tensor_scale_stride ? Shape{p.rows, 1} : Shape{1};
    p.tensor_scale = static_cast<float*>(call.input("tensor_scale", {DType::f32}, shape).data);
  }
  if (!call.has("bounds")) return p;

  call.require(!is_block(p.format), "block formats have no outliers");
  const int64_t groups = group_count(p);
  const Fp4Tensor& index = call.input("outlier_index", {DType::i16, DType::i32, DType::i64}, {groups, -1});
  const Fp4Tensor& value = call.input("outlier_value", kFloats, {groups, index.shape[1]});
  p.outliers = {index.shape[1],
                {index.data, index.dtype},
                {value.data, value.dtype},
                static_cast<float*>(call.input("bounds", {DType::f32}, {groups, 2}).data),
                nullptr};
  if (is_four_bit(p.format) && p.granularity == Granularity::token) {
    p.outliers.folded_scales = static_cast<float*>(call.input("folded_scales", {DType::f32}, {groups}).data);
  }
  return p;
}

DType operand_dtype(Format format) {
  if (format == Format::nvfp4) return DType::bf16;
  return format == Format::e5m2 || format == Format::mxfp4 ? DType::e5m2 : DType::e4m3;
}

OperandOutput operand_layout(const Call& call, const Packed& p, bool transpose) {
  call.require(
      !p.outliers.capacity || (is_four_bit(p.format) && p.granularity == Granularity::token),
      "outliers can't be folded into an operand unless the codes have 4 bits and a scale for each token");
  return {{nullptr, operand_dtype(p.format)}, round_up(transpose ? p.rows : p.cols, kOperandAlignment)};
}

int64_t operand_scale_count(const Packed& p, bool transpose) {
  if (p.format == Format::mxfp4) return transpose ? p.cols : p.rows;
  return p.record_bytes && (p.granularity == Granularity::token || p.tensor_scale_stride) ? p.rows : -1;
}

Shape swizzled_shape(int64_t rows, int64_t depth) {
  return {ceil_div(rows, kSwizzledRows), swizzled_band_bytes(depth)};
}

void require_gpu(const Call& call, const char* what) {
  if (!call.inferring() && !call.kernels().has_gpu_operands())
    call.fail(std::string("only a GPU has ") + what);
}

static Operand read_packed_operand(const Call& call, const std::string& side, Format format, int64_t depth) {
  require_gpu(call, "packed operands");
  const bool is_tiled = call.integer(side + "_tiled"), is_records = !call.has(side + "_blocks");
  call.require(depth >= 0 && !call.integer(side + "_transposed") && !(is_tiled && is_records),
               "a packed operand can't be transposed, and its tiles can't be records");
  call.require(
      format == Format::nvfp4 || !(is_tiled || call.has(side + "_scales") || call.has(side + "_swizzled")),
      "an mxfp4 operand has only its blocks' scales");
  Packed in{format, is_tiled ? Granularity::tile : Granularity::block, 0, depth};
  if (is_records) {
    place_records(in, false, call.input(side).data);
    in.rows = call.input(side, {DType::i32}, {-1, in.record_bytes / 4}).shape[0];
  } else {
    const Fp4Tensor& codes = call.input(side, {DType::u8}, {-1, code_bytes(format, depth)});
    in.rows = codes.shape[0];
    in.codes = static_cast<uint8_t*>(codes.data);
    in.scales = call.input(side + "_blocks", {DType::u8}, scales_shape(in)).data;
  }
  Operand out = packed_operand(in, call.factors(side + "_scales", in.rows));
  out.blocks.swizzled = static_cast<const uint8_t*>(
      call.optional(side + "_swizzled", {DType::u8}, swizzled_shape(in.rows, depth)).data);
  return out;
}

Operand read_operand(const Call& call, const std::string& side, int64_t depth) {
  enum class Encoding { plain, e4m3, e5m2, mxfp4, nvfp4 };
  const auto encoding = call.choice<Encoding>(side + "_encoding", "plain e4m3 e5m2 mxfp4 nvfp4");
  if (encoding == Encoding::mxfp4) return read_packed_operand(call, side, Format::mxfp4, depth);
  if (encoding == Encoding::nvfp4) return read_packed_operand(call, side, Format::nvfp4, depth);
  const bool is_fp8 = encoding != Encoding::plain;
  const Fp4Tensor& values =
      is_fp8 ? call.input(side, {DType::u8}, {-1, -1}) : call.input(side, kFloats, {-1, -1});
  const bool transposed = call.integer(side + "_transposed");
  call.require(!(is_fp8 && transposed), "an FP8 operand can't be transposed");
  const int64_t rows = values.shape[transposed ? 1 : 0];
  const int64_t width = values.shape[transposed ? 0 : 1];
  call.require(depth >= 0 && (width == depth || (!transposed && width == round_up(depth, kOperandAlignment))),
               "an operand's summed axis must have the length `depth`, or that padded to 16");
  const DType fp8 = encoding == Encoding::e4m3 ? DType::e4m3 : DType::e5m2;
  const DType dtype = is_fp8 ? fp8 : values.dtype;
  return {{values.data, dtype},
          rows,
          values.shape[1],
          transposed,
          call.factors(side + "_scales", rows),
          call.integer(side + "_allows_rounding") != 0};
}

GemmArgs read_product(const Call& call) {
  const int64_t depth = call.integer("depth", call.has("a_blocks") ? 2 * call.input("a").shape[1] : 0);
  GemmArgs args{read_operand(call, "a", depth), read_operand(call, "b", depth), depth,
                call.real("alpha", 1.f)};
  args.spare_processors = int32_t(call.integer("spare_processors"));
  return args;
}

}  // namespace fp4
