// The kernels that a device implements. They take pointers, sizes and a stream, and know no framework.
//
// Arrays are row-major and dense unless they have a stride. Any size may be 0, and any pointer may be
// aligned to its element only. A null output is not wanted. No kernel waits for the device; errors are
// thrown as std::exception.
#pragma once

#include <functional>
#include <new>
#include <vector>

#include "types.h"

namespace fp4 {

struct Context {
  void* stream;
  // Device memory that stays valid for work queued on `stream` during this call; null if there is none.
  void* (*allocate)(void* owner, int64_t bytes);
  void* owner;
  void* queue = nullptr;  // where a call inside `Kernels::together` lists its launches

  template <typename T>
  T* scratch(int64_t count) const {
    void* data = allocate(owner, count * int64_t(sizeof(T)));
    if (!data) throw std::bad_alloc();
    return static_cast<T*>(data);
  }
};

template <typename Pointer>
struct Typed {
  Pointer data;
  DType dtype;
};
using Input = Typed<const void*>;
using Output = Typed<void*>;

// One factor for each index (stride 1), one for all (stride 0), or none (null).
struct Factors {
  const float* data;
  int64_t stride;

  FP4_INLINE float operator[](int64_t i) const { return data ? data[i * stride] : 1.f; }
};

// What a kernel applies to its [rows, cols] input as it reads it. Activations and their gradients are rounded
// to `dtype`, so that a fused kernel gives what two kernels would.
enum class Transform : int32_t {
  none,
  gelu,             // gelu(data)
  swiglu,           // data is [rows, 2 cols], gate then up: silu(gate) * up
  gelu_backward,    // data * gelu_slope(saved)
  swiglu_backward,  // data is [rows, cols / 2]: data * up * silu_slope(gate), then data * silu(gate)
  hadamard,         // hadamard16 on each 16 columns, with zeros past `stored_cols`; not rounded
  // The halves of swiglu_backward, where gate and up are two matrices. `saved` is the gate.
  gate_backward,  // data * up * silu_slope(saved)
  up_backward,    // data * silu(saved)
};

struct Source {
  const void* data;
  const void* saved;  // [rows, cols]: the activation's input, for the backward transforms
  DType dtype;        // of both: f32, bf16 or f16
  int64_t rows, cols;
  int64_t stored_cols;  // of `data`
  Transform transform;
  uint32_t signs;
  // [rows, cols], for gate_backward. With swiglu it is optional, and `data` is then the gate alone.
  const void* up = nullptr;
  Factors factors{};  // for hadamard: each stored column is multiplied by its own first
};

// Where a tensor-wide scale comes from, if not from the source's own amax (see scales.h).
struct TensorRange {
  const float* amax;  // replaces the source's amax: the one that ranks agreed on
  const int32_t* history;
  int32_t* next_history;  // an empty source leaves it as `history` is
  int64_t history_length;
  int32_t margin;
  bool corrects;
};

// A group is the tensor, a row or a column. Unused slots come last, with index -1 and value 0.
// A row's outliers are in column order; in other groups the order is free.
struct Outliers {
  int64_t capacity;      // slots a group; 0 where there is no compensation
  Output index;          // [groups, capacity], i16, i32 or i64: position within the group
  Output value;          // [groups, capacity]: the value before clamping, in the source's dtype
  float* bounds;         // [groups, 2]: low, high; a zero is +0, and a non-finite group has 0, 0
  float* folded_scales;  // [rows]: for 4-bit codes by token only, else null
};

struct Packed {
  Format format;
  Granularity granularity;
  int64_t rows, cols;
  uint8_t* codes;  // [rows, code_bytes(cols)]
  // f32 [groups], or for block formats u8 [rows or ceil(rows / 16), ceil(cols / block_width)].
  void* scales;
  float* tensor_scale;          // nvfp4 only
  int64_t tensor_scale_stride;  // not 0 where rows gathered from several ranks each keep their own
  Outliers outliers;
  // 0 where each array is dense. Otherwise (by token or block only) all that belongs to a row lies in one
  // record, so that rows travel as one buffer, and every array's rows are this multiple of 16 bytes apart.
  // A record's padding may hold anything. Reach the arrays through the functions below.
  int64_t record_bytes;
};

template <typename T>
FP4_INLINE T* row_of(const Packed& p, void* array, int64_t row, int64_t dense_bytes) {
  return reinterpret_cast<T*>(static_cast<char*>(array) +
                              row * (p.record_bytes ? p.record_bytes : dense_bytes));
}
FP4_INLINE uint8_t* codes_of(const Packed& p, int64_t row) {
  return row_of<uint8_t>(p, p.codes, row, code_bytes(p.format, p.cols));
}
FP4_INLINE float& scale_of(const Packed& p, int64_t group) { return *row_of<float>(p, p.scales, group, 4); }
// `line` is a row, or a band of 16 rows for tiles.
FP4_INLINE uint8_t* block_scales_of(const Packed& p, int64_t line) {
  return row_of<uint8_t>(p, p.scales, line,
                         p.format == Format::mxfp4 ? ceil_div(p.cols, 32) : ceil_div(p.cols, 16));
}
FP4_INLINE float* bounds_of(const Packed& p, int64_t group) {
  return row_of<float>(p, p.outliers.bounds, group, 8);
}
FP4_INLINE float& folded_scale_of(const Packed& p, int64_t row) {
  return *row_of<float>(p, p.outliers.folded_scales, row, 4);
}
// A group's slots in `outliers.index` or `outliers.value`.
FP4_INLINE Output slots_of(const Packed& p, Output array, int64_t group) {
  return {row_of<void>(p, array.data, group, p.outliers.capacity * size_of(array.dtype)), array.dtype};
}

FP4_INLINE int64_t group_count(const Packed& p) {
  return p.granularity == Granularity::token ? p.rows : p.granularity == Granularity::channel ? p.cols : 1;
}

FP4_INLINE int64_t load_index(const Outliers& outliers, int64_t slot) {
  if (outliers.index.dtype == DType::i16) return static_cast<const int16_t*>(outliers.index.data)[slot];
  if (outliers.index.dtype == DType::i32) return static_cast<const int32_t*>(outliers.index.data)[slot];
  return static_cast<const int64_t*>(outliers.index.data)[slot];
}

// A GEMM operand that `quantize` writes beside the codes. The fields mean what ExpandArgs' do.
struct OperandOutput {
  Output out;
  int64_t stride;
  float* scales;
};

struct QuantizeArgs {
  Source source;
  Scaling scaling;
  Rounding rounding;
  // Each group of n values is clamped to [sorted[below], sorted[n - 1 - above]] and scaled by the
  // larger bound's magnitude. Never with block formats, `range` or the Hadamard transform.
  int64_t below, above;
  const int64_t* seed;
  uint32_t salt;
  TensorRange range;  // tensor granularity, or nvfp4, whose history only keeps a `running_amax`
  Packed out;         // `codes` may be null where there are no outliers
  OperandOutput untransposed, transposed;
  uint8_t* swizzled = nullptr;  // nvfp4: a second copy of the block scales; see `Blocks`
};

enum class Expansion : int32_t {
  // decode * scale + residual, or decode * block scale * tensor scale, saturated to the output's dtype.
  values,
  // Exact codes, with the f32 scales left to the GEMM. nvfp4 gives bf16 (decode * block scale), mxfp4
  // (see scales.h) and e5m2 give e5m2, and the rest e4m3, folded where there are `folded_scales`.
  // A GPU gives mxfp4 as e4m3 too.
  operand,
  // The transpose of nvfp4 tiles, still packed. Only a GPU has it.
  packed,
};

struct ExpandArgs {
  Packed in;
  Expansion expansion;
  bool transpose;
  Output out;
  int64_t stride;  // of the output's rows; the padding is zeroed
  // For an operand. mxfp4 must have it: one for each row of the output. Otherwise a dense copy of the scale
  // that each row of `in` leaves to the GEMM: its folded scale, its scale, or its own tensor scale.
  float* scales = nullptr;
  uint8_t *block_scales = nullptr, *swizzled = nullptr;  // of a packed output
  // For values with no outliers: the amax of each row of `in`, or NaN if it is not finite.
  float* row_amaxes = nullptr;
};

// One FP8 copy of the source, with one scale: that of source * factors, or the one `range` gives.
// A copy with no `scale` is not wanted.
struct Cast {
  Factors factors;
  uint8_t* codes;
  int64_t stride;  // the padding is zeroed
  float* scale;
};

struct CastTransposeArgs {
  Source source;
  Format format;  // e4m3 or e5m2, rounded to nearest even
  Scaling scaling;
  TensorRange range;   // only where neither copy has factors
  Cast untransposed;   // [rows, stride]; a factor for each column
  Cast transposed;     // [cols, stride]; a factor for each row of the source
  float* column_sums;  // [cols], of the source itself, added in an order that repeats
};

struct EvaluateArgs {
  Source source;
  bool transpose;
  Output out;
  float* column_sums;
  float* row_amaxes = nullptr;  // of the source; NaN for a row that is not finite
};

// Factors that give each token the same size in both operands of a weight gradient; see `token_factors`.
struct BalanceArgs {
  int64_t tokens;
  const float *input_amaxes, *gradient_amaxes;
  float *input_factors, *gradient_factors;
};

// The block scales of a GEMM operand that is still packed. The first four fields mean what Packed's do.
struct Blocks {
  Format format;
  Granularity granularity;
  const uint8_t* scales;
  int64_t record_bytes;
  // nvfp4's scales as tensor cores read them (see operands.h). Where this is null, the GEMM makes it.
  const uint8_t* swizzled;
};

// [rows, depth], or [depth, rows] if transposed (f32, bf16 and f16 only). Elements of a row past
// `depth` and before `stride` are zero.
struct Operand {
  Input values;  // e4m3, e5m2, bf16, f16, f32 or, on a GPU, e2m1; the two sides may differ
  int64_t rows, stride;
  bool transposed;
  Factors scales;
  // For a gradient just rounded to e5m2: a device may round each row further, by up to 1/64 of its norm.
  bool allows_rounding = false;
  Blocks blocks{};  // for e2m1, whose stride counts bytes and whose rows have no padding
};

// Multiplies element (i, j) by weight_dge(weight[i, j], scale), the scale being that of i or of j.
struct Dge {
  Input weight;  // null: no DGE
  Factors scales;
  bool by_row;
  float k, limit;
};

// out[i, j] = sum(a[i, :] * b[j, :]) * alpha * (a.scales[i] * b.scales[j]) * dge + bias[j] + addend[i, j]
struct GemmArgs {
  Operand a, b;
  int64_t depth;
  float alpha;
  Dge dge;
  Input bias, addend;  // the addend may be `out` itself
  Output out;
  // Set for a weight gradient. Many of its products share a sign, so the tensor cores' truncated sums must be
  // promoted to fp32 often. Also, `b` is not rounded for tokens that are unusually large or small in `a`.
  bool promote;
  int32_t spare_processors;  // multiprocessors to leave to a collective that is in flight
};

// out = values * dge, where absent values are ones.
struct DgeArgs {
  int64_t rows, cols;
  Input values;
  Dge dge;
  Output out;
};

// out = parts[0] + parts[1] + ... + bias[j] + addend[i, j], in fp32 and in that order.
struct SumArgs {
  static constexpr int kMaxParts = 16;
  int64_t rows, cols;
  const void* parts[kMaxParts];
  int32_t count;
  DType dtype;
  Input bias, addend;
  Output out;
};

// The formats that a device multiplies natively. Its GEMM accepts the others too, but widens them first.
struct TensorCoreFormats {
  bool fp4 = false, fp8 = false;
  bool e5m2_pairs = true;  // as fast as any other pair of FP8 operands
};

// One of several calls, by its number. It must queue its work through the context that it is given.
using NumberedCall = std::function<void(size_t, const Context&)>;

class OptimizerKernels;
struct WireEncodeArgs;  // see wire_format.h
struct WireSumArgs;

class Kernels {
 public:
  // One line for users: the instruction set or GPU, and the GEMM in use.
  virtual const char* describe() const = 0;
  // The largest magnitude; NaN if any value is not finite, unless `finite_only` skips those.
  virtual void amax(const Context&, const Source&, bool finite_only, float* out) const = 0;
  virtual void quantize(const Context&, const QuantizeArgs&) const = 0;
  virtual void expand(const Context&, const ExpandArgs&) const = 0;
  virtual void cast_transpose(const Context&, const CastTransposeArgs&) const = 0;
  virtual void evaluate(const Context&, const EvaluateArgs&) const = 0;
  virtual void balance(const Context&, const BalanceArgs&) const = 0;
  virtual void gemm(const Context&, const GemmArgs&) const = 0;
  virtual void dge(const Context&, const DgeArgs&) const = 0;
  virtual void sum(const Context&, const SumArgs&) const = 0;
  virtual void wire_encode(const Context&, const WireEncodeArgs&) const = 0;
  virtual void wire_sum(const Context&, const WireSumArgs&) const = 0;
  virtual const OptimizerKernels& optimizer() const = 0;
  // Makes calls that don't depend on each other, as the experts' don't: a CPU shares them among its threads,
  // and a GPU merges their launches. `sizes` has the bytes that each reads and writes.
  virtual void together(const Context&, const std::vector<int64_t>& sizes, const NumberedCall&) const = 0;

  // Whether it takes the operand formats that this file marks as GPU only.
  virtual bool has_gpu_operands() const { return false; }
  virtual TensorCoreFormats multiplies() const { return {}; }
  // `warn` is called once for each fall-back, and never while the device holds a lock.
  virtual void warn_through(void (*warn)(const char*)) const {}

 protected:
  ~Kernels() = default;
};

}  // namespace fp4

#define FP4_EXPORT extern "C" __attribute__((visibility("default")))

// The one symbol of a device library. `setting` is for the device to read: the CPU takes the path of
// oneDNN, and a GPU that of cuBLASLt. Throws, with the reason, where the device can't be used.
FP4_EXPORT const fp4::Kernels* fp4_device_kernels(const char* setting);
