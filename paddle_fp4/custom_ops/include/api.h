// The C interface of the op library. Bindings, Paddle's or any other, need nothing else.
//
// A call has two steps: fp4_infer gives the outputs' shapes and dtypes, the caller allocates them, and
// fp4_run fills them. Options are one string, "name=value name=value". A caller of fp4_infer that knows
// only shapes, or only dtypes, passes any value for the rest and adds the option "unchecked=1".
#pragma once

#include "kernels.h"

struct Fp4Tensor {
  static constexpr int kMaxRank = 4;
  void* data;  // dense
  fp4::DType dtype;
  int32_t rank;  // -1: an input that is not given, or an output that is not produced
  int64_t shape[kMaxRank];
};

// These return null, or a message that stays valid until the thread's next call.
FP4_EXPORT const char* fp4_load_device(const char* name, const char* path, const char* setting);
FP4_EXPORT const char* fp4_infer(const char* op, const Fp4Tensor* inputs, const char* options,
                                 Fp4Tensor* outputs);
FP4_EXPORT const char* fp4_run(const char* op, const Fp4Tensor* inputs, const char* options,
                               Fp4Tensor* outputs, const char* device, const fp4::Context* context);

// Names separated by spaces, or null for an unknown op.
FP4_EXPORT const char* fp4_op_inputs(const char* op);
FP4_EXPORT const char* fp4_op_outputs(const char* op);
// Null for a device that is not loaded.
FP4_EXPORT const char* fp4_describe_device(const char* name);
// The widest CPU device that this machine runs: 0 baseline, 1 AVX2, 2 AVX-512.
FP4_EXPORT int fp4_cpu_level();
