// The CUDA device's host functions. Each queues work on the context's stream and returns.
#pragma once

#include "kernels.h"

namespace fp4::gpu {

void amax(const Context&, const Source&, bool finite_only, float* out);
void quantize(const Context&, const QuantizeArgs&);
void expand(const Context&, const ExpandArgs&);
void cast_transpose(const Context&, const CastTransposeArgs&);
void evaluate(const Context&, const EvaluateArgs&);
void gemm(const Context&, const GemmArgs&);
void dge(const Context&, const DgeArgs&);
void sum(const Context&, const SumArgs&);
const OptimizerKernels& optimizer_kernels();

// `evaluate` into rows that are padded with zeros to `stride`.
void evaluate_padded(const Context&, const EvaluateArgs&, int64_t stride);

// The quantizers that read their source once: by token, for rows that fit shared memory, and by block.
bool fits_shared_memory(const Source&);
void quantize_rows(const Context&, const QuantizeArgs&);
void quantize_blocks(const Context&, const QuantizeArgs&);

// For groups of any size: writes each one's low and high bound, and its outliers where they are kept.
// `peaks` are the bits of the groups' largest magnitudes.
void select_bounds(const Context&, const QuantizeArgs&, const uint32_t* peaks, float* bounds);

// The GEMM mainloops. Operands are not transposed or empty. Their addresses, strides and depth are
// multiples of 16 bytes, and their dtypes are equal, except that Hopper's takes e4m3 with either FP8.
void multiply_on_hopper(const Context&, const GemmArgs&);  // FP8, bf16, f16
void multiply_on_ampere(const Context&, const GemmArgs&);  // bf16, f16; runs on every later GPU too
void multiply_in_fp32(const Context&, const GemmArgs&);    // takes a depth of 0 too

// Hopper, unless PADDLE_FP4_NO_FP8 asks for the path that other GPUs take.
bool uses_hopper_gemm();

}  // namespace fp4::gpu
