// The groups of inputs and options that several ops share.
#pragma once

#include "call.h"
#include "operands.h"

namespace fp4 {

// The buffers of a packed tensor, as `quantize` gives them and `expand` takes them. `records`, int32
// [rows, words], stands for all those that have an entry for each row.
#define FP4_PACKED_BUFFERS \
  "codes scales tensor_scale outlier_index outlier_value bounds folded_scales records"
#define FP4_PACKED_OPTIONS "format granularity cols capacity outlier_dtype"
// One side of a GEMM, "a" or "b".
#define FP4_OPERAND_INPUTS(side) side " " side "_scales " side "_blocks " side "_swizzled "
#define FP4_OPERAND_OPTIONS(side) \
  side "_encoding " side "_transposed " side "_allows_rounding " side "_tiled "
#define FP4_GEMM_INPUTS FP4_OPERAND_INPUTS("a") FP4_OPERAND_INPUTS("b")
#define FP4_GEMM_OPTIONS \
  FP4_OPERAND_OPTIONS("a") FP4_OPERAND_OPTIONS("b") "depth alpha dtype spare_processors"

Format read_format(const Call& call);
Granularity read_granularity(const Call& call, Format format);
Scaling read_scaling(const Call& call, Format format);
int64_t group_size(const Packed& packed);
Shape scales_shape(const Packed& packed);

// Points a packed matrix's arrays into records, and sets `record_bytes`. A record holds, each from a multiple
// of 4 bytes: codes, scales, the row's own tensor scale, bounds, folded scale, outlier values, outlier
// indices. `packed` must have its format, granularity, cols, and its outliers' capacity and dtypes.
void place_records(Packed& packed, bool own_tensor_scales, void* records);
DType index_dtype(int64_t group_size);

// Inputs x, saved, up and factors; options transform and signs.
Source read_source(const Call& call);
// Inputs FP4_PACKED_BUFFERS; options format, granularity and cols, and for records capacity and
// outlier_dtype. nvfp4 records hold tensor scales if that input is not given.
Packed read_packed(const Call& call);
// The dtype of `packed` as a GEMM operand.
DType operand_dtype(Format format);
// The dtype and stride of a packed matrix's operand, with no memory yet.
OperandOutput operand_layout(const Call& call, const Packed& packed, bool transpose);
// How many scales `expand` gives beside an operand; -1 where the packed matrix's own dense ones serve.
int64_t operand_scale_count(const Packed& packed, bool transpose);
// The shape of a packed operand's swizzled scales.
Shape swizzled_shape(int64_t rows, int64_t depth);
// Fails on a CPU, for the operand formats that kernels.h marks as GPU only.
void require_gpu(const Call& call, const char* what);
// FP4_OPERAND_INPUTS and FP4_OPERAND_OPTIONS. With the encoding mxfp4 or nvfp4, the values are records, or
// codes beside their block scales.
Operand read_operand(const Call& call, const std::string& side, int64_t depth);
// Both operands, and the options depth, alpha and spare_processors. Codes alone can give the depth.
GemmArgs read_product(const Call& call);

}  // namespace fp4
