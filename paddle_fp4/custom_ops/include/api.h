// The C interface of the op library, which is all that a framework's binding needs.
//
// A call has two steps: fp4_infer gives the outputs' shapes and dtypes, the caller allocates them, and
// fp4_run fills them. Options are one string here, "name=value name=value", since a graph stores them as an
// attribute. A caller of fp4_infer that knows only shapes, or only dtypes, passes any value for the rest and
// sets `unchecked`.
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
FP4_EXPORT const char* fp4_infer(const char* op, const Fp4Tensor* inputs, const char* options, bool unchecked,
                                 Fp4Tensor* outputs);
FP4_EXPORT const char* fp4_run(const char* op, const Fp4Tensor* inputs, const char* options,
                               Fp4Tensor* outputs, const char* device, const fp4::Context* context);

// Names separated by spaces, or null for an unknown op.
FP4_EXPORT const char* fp4_op_inputs(const char* op);
FP4_EXPORT const char* fp4_op_outputs(const char* op);

struct _object;  // Python's

// How recorded programs reach a framework's tensors, which are Python objects. The caller holds the GIL.
class Fp4Arrays {
 public:
  virtual ~Fp4Arrays() = default;
  // False if the array is not dense; `tensor` then has all but its data.
  virtual bool describe(_object* array, Fp4Tensor& tensor) const = 0;
  virtual bool on_one_device(_object* array, _object* other) const = 0;
  // Returns a new reference to an array on the device of `like`, and sets the tensor's data.
  virtual _object* allocate(_object* like, Fp4Tensor& tensor) const = 0;
  virtual void* stream(_object* like) const = 0;
};
