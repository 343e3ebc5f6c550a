// Every op, for bindings that have to name them at compile time.
#pragma once

// clang-format off
#define FP4_FOR_EACH_OP(X) \
  X(amax)                  \
  X(quantize)              \
  X(expand)                \
  X(cast_transpose)        \
  X(evaluate)              \
  X(balance)               \
  X(gemm)                  \
  X(dge)                   \
  X(sum)                   \
  X(wire_encode)           \
  X(wire_sum)              \
  X(all_gather_matmul)     \
  X(matmul_reduce_scatter) \
  X(matmul_all_reduce)     \
  X(adamw)                 \
  X(pack_blocks)           \
  X(block_squares)
// clang-format on
