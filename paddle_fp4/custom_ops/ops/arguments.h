// The groups of inputs and options that several ops share.
#pragma once

#include "call.h"

namespace fp4 {

// The buffers of a packed tensor, as `quantize` gives them and `expand` takes them.
#define FP4_PACKED_BUFFERS "codes scales tensor_scale outlier_index outlier_value bounds folded_scales"

Format read_format(const Call& call);
Granularity read_granularity(const Call& call, Format format);
int64_t group_size(const Packed& packed);
Shape scales_shape(const Packed& packed);

// Inputs x and saved; options transform and signs.
Source read_source(const Call& call);
// Inputs FP4_PACKED_BUFFERS; options format, granularity and cols.
Packed read_packed(const Call& call);
// The dtype of `packed` as a GEMM operand.
DType operand_dtype(Format format);
// For `side` "a": inputs a and a_scales; options a_encoding, a_transposed, a_rough and depth.
Operand read_operand(const Call& call, const std::string& side);

}  // namespace fp4
