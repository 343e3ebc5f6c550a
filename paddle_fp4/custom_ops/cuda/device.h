// The CUDA device's host functions. Each queues work on the context's stream and returns.
#pragma once

#include <string>

#include "kernels.h"

namespace fp4::gpu {

void amax(const Context&, const Source&, bool finite_only, float* out);
void quantize(const Context&, const QuantizeArgs&);
void expand(const Context&, const ExpandArgs&);
void cast_transpose(const Context&, const CastTransposeArgs&);
void evaluate(const Context&, const EvaluateArgs&);
void balance(const Context&, const BalanceArgs&);
void gemm(const Context&, const GemmArgs&);
void dge(const Context&, const DgeArgs&);
void sum(const Context&, const SumArgs&);
void wire_encode(const Context&, const WireEncodeArgs&);
void wire_sum(const Context&, const WireSumArgs&);
const OptimizerKernels& optimizer_kernels();

// `evaluate` into rows that are padded with zeros to `stride`.
void evaluate_padded(const Context&, const EvaluateArgs&, int64_t stride);

// The parts of `expand`.
void expand_operand(const Context&, const ExpandArgs&);
void expand_to_floats(const Context&, const ExpandArgs&);
void transpose_packed(const Context&, const ExpandArgs&);

// The quantizers that read their source once. Those for rows need each to fit shared memory.
bool fits_shared_memory(const Source&);
void quantize_rows(const Context&, const QuantizeArgs&);
void quantize_mxfp4_rows(const Context&, const QuantizeArgs&);  // with the untransposed operand
void quantize_blocks(const Context&, const QuantizeArgs&);

// For groups of any size: writes each one's low and high bound, and its outliers where they are kept.
// `amax_bits` are the bits of the groups' largest magnitudes.
void select_bounds(const Context&, const QuantizeArgs&, const uint32_t* amax_bits, float* bounds);

// Hopper adds 32 FP8 products at a time, and truncates. A promoted kernel moves its sums to fp32 after this
// many. Products of one sign then lose 0.14% of their sum; after 512 they lose 0.45%, and after 1024, 1.25%.
constexpr int kWgmmaDepth = 32, kPromoteEvery = 256;

// The GEMMs with the general epilogue. Operands are not transposed or empty. Their addresses, strides and
// depth are multiples of 16 bytes, and their dtypes are equal, except that Hopper's takes e4m3 with either
// FP8.
void multiply_on_hopper(const Context&, const GemmArgs&);  // FP8, bf16, f16
void multiply_on_ampere(const Context&, const GemmArgs&);  // bf16, f16; runs on every later GPU too
void multiply_in_fp32(const Context&, const GemmArgs&);    // takes a depth of 0 too

// Hopper's, for one or more such products with the same dtypes, in one launch.
void multiply_groups(const Context&,
                     const std::vector<GemmArgs>&);  // bf16, f16, or FP8 by e4m3 with fast sums
void multiply_groups_promoted(const Context&, const std::vector<GemmArgs>&);  // any FP8

// For a persistent grid: the multiprocessors that are not to be spared, in whole clusters.
int gemm_processors(const GemmArgs&, int cluster_size);

// Whether FP8 sums may be left to truncate, as they do on Ada and Hopper unless they are promoted.
bool may_sum_fast(const GemmArgs&);

// For two packed operands, or two FP8 ones that are as above and not both e5m2. The output's width is a
// multiple of 8. Returns how many of its first rows are queued: not all, if the library lacks an algorithm.
int64_t multiply_with_cublaslt(const Context&, const GemmArgs&);

// Of a row of mxfp4: its largest block scale, and whether any block lies too far below that for e4m3.
struct RowRange {
  uint8_t largest;
  bool omits;
};
struct RowRanges {
  const RowRange *a, *b;  // null for a side that is not mxfp4
};

// Gives a packed operand swizzled scales, if it has none. mxfp4 gets row scales too, and returns its ranges.
const RowRange* swizzle_scales(const Context&, Operand&, int64_t depth);
// Adds, to the unscaled sums in the output, the products of the blocks that were omitted.
void add_omitted_blocks(const Context&, const GemmArgs&, const RowRanges&);
void zero_swizzled_padding(const Context&, uint8_t* swizzled, int64_t rows, int64_t depth);

// Such as "NVIDIA L40S (sm_89)".
std::string gpu_name();
// Only a topic's first message is passed on, when the running call ends.
void warn_once(const std::string& topic, const std::string& message);

}  // namespace fp4::gpu
