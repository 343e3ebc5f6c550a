// The optimizer's ops. Arrays of floats may have any shape, and blocks are [blocks, 128] codes with
// [blocks] scales.
#include "optimizer.h"

#include <functional>
#include <numeric>

#include "call.h"

namespace fp4 {
namespace {

int64_t count_of(const Fp4Tensor& tensor) {
  return std::accumulate(tensor.shape, tensor.shape + std::max(tensor.rank, 0), int64_t(1),
                         std::multiplies());
}

const Fp4Tensor& any_shape(const Call& call, const char* name, std::initializer_list<DType> dtypes) {
  return call.input(name, dtypes, Shape(std::max(call.input(name).rank, 0), -1));
}

Output read_floats(const Call& call, const char* name, std::initializer_list<DType> dtypes, int64_t count) {
  const Fp4Tensor& tensor = any_shape(call, name, dtypes);
  call.require(count_of(tensor) == count, std::string(name) + " must have as many values as the weight");
  return {tensor.data, tensor.dtype};
}

// There may be more blocks than `count` values need.
MaybeBlocks<void*, float> read_blocks(const Call& call, const char* name, const char* scales, int64_t count) {
  const Fp4Tensor& codes = call.input(name, {DType::u8}, {-1, kBlockSize});
  call.require(count_of(codes) >= count, std::string(name) + " has too few blocks");
  return {{codes.data, DType::u8},
          static_cast<float*>(call.input(scales, {DType::f32}, {codes.shape[0]}).data)};
}

Gradient read_gradient(const Call& call, int64_t count) {
  const auto [values, scales] =
      call.has("gradient_scales") ? read_blocks(call, "gradient", "gradient_scales", count)
                                  : MaybeBlocks<void*, float>{read_floats(call, "gradient", kFloats, count)};
  return {{values.data, values.dtype}, scales};
}

uint32_t read_key(const Call& call) {
  return row_key(call.integer("seed"), uint32_t(call.integer("salt")), 0);
}

// Writes into the weight, its master copy and the moments.
void adamw(Call& call) {
  AdamwArgs args{};
  const int64_t count = args.count = count_of(any_shape(call, "weight", kFloats));
  const bool in_blocks = call.has("moment1_scales");
  args.weight = read_floats(call, "weight", kFloats, count);
  if (call.has("master")) {
    args.rounded = args.weight;
    args.weight = read_floats(call, "master", {DType::f32}, count);
  }
  call.require(args.weight.dtype == DType::f32 || (in_blocks && args.weight.dtype == DType::bf16),
               "a float16 weight, or a bfloat16 one with float32 moments, needs a master copy");
  args.gradient = read_gradient(call, count);
  args.factor = call.factors("factor", 1).data;
  if (in_blocks) {
    args.moment1 = read_blocks(call, "moment1", "moment1_scales", count);
  } else {
    args.moment1.values = read_floats(call, "moment1", {DType::f32}, count);
  }
  args.moment2 = read_floats(call, "moment2", {in_blocks ? DType::bf16 : DType::f32}, count);
  args.rule = {call.real("beta1", 0.f), call.real("beta2", 0.f), call.real("step_size", 0.f),
               call.real("epsilon", 0.f), call.real("decay", 0.f)};
  args.key = read_key(call);
  if (!call.inferring()) call.kernels().optimizer().adamw(call.context(), args);
}

// `addends` holds the `blocks` blocks of each part, one part after another.
void pack_blocks(Call& call) {
  PackBlocksArgs args{};
  args.blocks = call.integer("blocks");
  if (args.blocks <= 0) call.fail("blocks must be positive");
  args.values.dtype = DType::f32;
  if (call.has("values")) {
    const Fp4Tensor& values = any_shape(call, "values", kFloats);
    args.values = {values.data, values.dtype};
    args.count = count_of(values);
    call.require(args.count <= args.blocks * kBlockSize, "the values do not fit in the blocks");
  }
  if (call.has("addends")) {
    const auto [codes, scales] = read_blocks(call, "addends", "addend_scales", 0);
    const int64_t given = call.input("addends").shape[0];
    call.require(given % args.blocks == 0, "the addends must be whole parts");
    args.parts = int32_t(given / args.blocks);
    args.part_codes = static_cast<const uint8_t*>(codes.data);
    args.part_scales = scales;
  }
  args.alpha = call.real("alpha", 1.f);
  args.flush = call.integer("flush");
  args.key = read_key(call);
  args.codes = call.output_as<uint8_t>("codes", DType::u8, {args.blocks, kBlockSize});
  args.scales = call.output_as<float>("scales", DType::f32, {args.blocks});
  if (!call.inferring()) call.kernels().optimizer().pack_blocks(call.context(), args);
}

void block_squares(Call& call) {
  const int64_t count = count_of(call.input("gradient"));
  const Gradient gradient = read_gradient(call, count);
  float* out = call.output_as<float>("out", DType::f32, {ceil_div(count, kBlockSize)});
  if (!call.inferring()) call.kernels().optimizer().block_squares(call.context(), gradient, count, out);
}

// Paddle wants an output of every op, so `adamw` names one that it never produces.
const Op kOps[] = {
    {"adamw", "weight master gradient gradient_scales factor moment1 moment1_scales moment2", "out",
     "beta1 beta2 step_size epsilon decay seed salt", adamw},
    {"pack_blocks", "values addends addend_scales", "codes scales", "blocks alpha flush seed salt",
     pack_blocks},
    {"block_squares", "gradient gradient_scales", "out", "", block_squares},
};

}  // namespace
}  // namespace fp4
