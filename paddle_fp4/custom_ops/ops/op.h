// The table of ops, and the typed options of one call.
#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "api.h"

namespace fp4 {

class Call;

inline constexpr const char* kDTypeNames[] = {"float32", "bfloat16", "float16", "uint8",
                                              "int16",   "int32",    "int64"};

// The names of an op's inputs, outputs or options.
struct Names {
  // `text` is separated by spaces, and outlives this.
  explicit Names(const char* text);
  // -1 for a name that is not there.
  int find(std::string_view name) const;
  size_t size() const { return words.size(); }

  const char* text;
  std::vector<std::string_view> words;
};

// An op's signature and its function. A static Op registers itself.
struct Op {
  Op(const char* name, const char* inputs, const char* outputs, const char* options, void (*body)(Call&));
  static const Op* find(std::string_view name);
  static const Op& named(std::string_view name);

  // The place of `name` in one of the three lists. An unknown one is an error.
  int position(const Names& names, std::string_view name) const;
  [[noreturn]] void fail(const std::string& message) const;

  const char* name;
  const Names inputs, outputs, options;
  void (*body)(Call&);
};

// A value for each of an op's options, in their order. An empty one is not given.
using Value = std::variant<std::monostate, int64_t, double, std::string>;
using Options = std::vector<Value>;

// Sets the outputs' shapes and dtypes. Unless `checked`, the inputs' shapes or dtypes may be made up.
void infer(const Op& op, const Fp4Tensor* inputs, const Options& options, Fp4Tensor* outputs,
           bool checked = true);
void run(const Op& op, const Fp4Tensor* inputs, const Options& options, Fp4Tensor* outputs,
         const Kernels& kernels, const Context& context);

// Opens a device library, and keeps its kernels under `name`.
const Kernels& load_device(const std::string& name, const std::string& path, const std::string& setting);
const Kernels& find_device(const std::string& name);

}  // namespace fp4
