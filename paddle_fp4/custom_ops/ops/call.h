// One call of an op. An op is one function that reads its inputs and options, declares its outputs and,
// unless only shapes are wanted, runs a kernel. So inference and execution can't disagree.
#pragma once

#include <initializer_list>
#include <stdexcept>

#include "op.h"

namespace fp4 {

using Shape = std::vector<int64_t>;

class Call {
 public:
  // With no `kernels`, the call only infers.
  Call(const Op& op, const Fp4Tensor* inputs, const Options& options, Fp4Tensor* outputs,
       const Kernels* kernels, const Context* context, bool checking)
      : op_(op),
        inputs_(inputs),
        options_(options),
        outputs_(outputs),
        kernels_(kernels),
        context_(context),
        checking_(checking) {}

  bool inferring() const { return kernels_ == nullptr; }
  const Kernels& kernels() const { return *kernels_; }
  const Context& context() const { return *context_; }

  bool has(std::string_view input) const { return this->input(input).rank >= 0; }
  const Fp4Tensor& input(std::string_view name) const { return inputs_[op_.position(op_.inputs, name)]; }
  // Checks the dtype and the shape, in which -1 is any size.
  const Fp4Tensor& input(std::string_view name, std::initializer_list<DType> dtypes,
                         const Shape& shape) const;
  // As above, with null data for an input that is not given.
  Input optional(std::string_view name, std::initializer_list<DType> dtypes, const Shape& shape) const;
  // An optional float32 input of `count` entries or of one.
  Factors factors(std::string_view name, int64_t count) const;

  // Null while inferring. An output that is never declared is not produced.
  Output output(std::string_view name, DType dtype, const Shape& shape);
  template <typename T>
  T* output_as(std::string_view name, DType dtype, const Shape& shape) {
    return static_cast<T*>(output(name, dtype, shape).data);
  }

  int64_t integer(std::string_view option, int64_t fallback = 0) const;
  float real(std::string_view option, float fallback) const;
  // The option's position among `names`, as an enum. The first name is the default.
  template <typename Enum>
  Enum choice(std::string_view option, const char* names) const {
    return static_cast<Enum>(position_of(option, names));
  }
  DType float_dtype(std::string_view option, DType fallback) const;

  void require(bool condition, std::string_view rule) const {
    if (!condition && checking_) fail(std::string(rule));
  }
  [[noreturn]] void fail(const std::string& message) const { op_.fail(message); }

 private:
  const Value& value(std::string_view option) const { return options_[op_.position(op_.options, option)]; }
  int position_of(std::string_view option, const char* names) const;

  const Op& op_;
  const Fp4Tensor* inputs_;
  const Options& options_;
  Fp4Tensor* outputs_;
  const Kernels* kernels_;
  const Context* context_;
  const bool checking_;
};

inline constexpr std::initializer_list<DType> kFloats = {DType::f32, DType::bf16, DType::f16};

}  // namespace fp4
