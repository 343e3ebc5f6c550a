#include "call.h"

#include <algorithm>
#include <charconv>
#include <map>

namespace fp4 {
namespace {

constexpr const char* kDTypeNames[] = {"float32", "bfloat16", "float16", "uint8", "int16", "int32", "int64"};

std::map<std::string_view, const Op*>& registry() {
  static std::map<std::string_view, const Op*> ops;
  return ops;
}

std::string_view take_word(std::string_view& words) {
  const std::string_view word = words.substr(0, words.find(' '));
  words.remove_prefix(std::min(words.size(), word.size() + 1));
  return word;
}

int find_word(std::string_view words, std::string_view word) {
  for (int position = 0; !words.empty(); ++position) {
    if (take_word(words) == word) return position;
  }
  return -1;
}

std::string describe(const int64_t* shape, size_t rank) {
  std::string text;
  for (size_t i = 0; i < rank; ++i)
    text += (i ? ", " : "") + (shape[i] < 0 ? "any" : std::to_string(shape[i]));
  return "[" + text + "]";
}

template <typename Number>
Number parse(const Call& call, std::string_view option, Number value) {
  const std::string_view text = call.text(option);
  const char* end = text.data() + text.size();
  if (!text.empty() && std::from_chars(text.data(), end, value).ptr != end) {
    call.fail(std::string(option) + "=" + std::string(text) + " is not a number");
  }
  return value;
}

}  // namespace

Op::Op(const char* name, const char* inputs, const char* outputs, void (*body)(Call&))
    : name(name), inputs(inputs), outputs(outputs), body(body) {
  registry()[name] = this;
}

const Op* Op::find(std::string_view name) {
  const auto found = registry().find(name);
  return found == registry().end() ? nullptr : found->second;
}

Call::Call(const Op& op, const Fp4Tensor* inputs, const char* options, Fp4Tensor* outputs,
           const Kernels* kernels, const Context* context)
    : op_(op), inputs_(inputs), options_(options), outputs_(outputs), kernels_(kernels), context_(context) {
  if (!inferring()) return;
  checking_ = !integer("unchecked");
  for (std::string_view names = op.outputs; !names.empty(); take_word(names)) {
    *outputs++ = {nullptr, DType::u8, -1, {}};
  }
}

void Call::fail(const std::string& message) const {
  throw std::invalid_argument("fp4_" + std::string(op_.name) + ": " + message + ".");
}

const Fp4Tensor& Call::input(std::string_view name) const {
  const int position = find_word(op_.inputs, name);
  if (position < 0) fail("there is no input named " + std::string(name));
  return inputs_[position];
}

const Fp4Tensor& Call::input(std::string_view name, std::initializer_list<DType> dtypes,
                             const Shape& shape) const {
  const Fp4Tensor& tensor = input(name);
  if (tensor.rank < 0) fail("the input " + std::string(name) + " is missing");
  if (!checking_) return tensor;
  if (std::find(dtypes.begin(), dtypes.end(), tensor.dtype) == dtypes.end()) {
    std::string allowed;
    for (DType dtype : dtypes)
      allowed += std::string(allowed.empty() ? "" : " or ") + kDTypeNames[int(dtype)];
    fail(std::string(name) + " is " + kDTypeNames[int(tensor.dtype)] + " and must be " + allowed);
  }
  const auto fits = [](int64_t wanted, int64_t size) { return wanted < 0 || wanted == size; };
  if (!std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + tensor.rank, fits)) {
    fail(std::string(name) + " has shape " + describe(tensor.shape, tensor.rank) + " and must have " +
         describe(shape.data(), shape.size()));
  }
  return tensor;
}

Input Call::optional(std::string_view name, std::initializer_list<DType> dtypes, const Shape& shape) const {
  if (!has(name)) return {nullptr, DType::f32};
  const Fp4Tensor& tensor = input(name, dtypes, shape);
  return {tensor.data, tensor.dtype};
}

Factors Call::factors(std::string_view name, int64_t count) const {
  const bool single = input(name).rank == 1 && input(name).shape[0] == 1;
  return {static_cast<const float*>(optional(name, {DType::f32}, {single ? 1 : count}).data), single ? 0 : 1};
}

Output Call::output(std::string_view name, DType dtype, const Shape& shape) {
  const int position = find_word(op_.outputs, name);
  if (position < 0) fail("there is no output named " + std::string(name));
  Fp4Tensor& tensor = outputs_[position];
  tensor.dtype = dtype == DType::e4m3 || dtype == DType::e5m2 ? DType::u8 : dtype;
  tensor.rank = int32_t(shape.size());
  std::copy(shape.begin(), shape.end(), tensor.shape);
  return {tensor.data, dtype};
}

std::string_view Call::text(std::string_view option) const {
  for (std::string_view rest = options_; !rest.empty();) {
    const std::string_view word = take_word(rest);
    if (word.size() > option.size() && word[option.size()] == '=' &&
        word.substr(0, option.size()) == option) {
      return word.substr(option.size() + 1);
    }
  }
  return {};
}

int64_t Call::integer(std::string_view option, int64_t fallback) const {
  return parse(*this, option, fallback);
}

float Call::real(std::string_view option, float fallback) const {
  return float(parse(*this, option, double(fallback)));
}

int Call::position_of(std::string_view option, const char* names) const {
  const std::string_view value = text(option);
  const int position = value.empty() ? 0 : find_word(names, value);
  if (position < 0) fail(std::string(option) + "=" + std::string(value) + " is not one of: " + names);
  return position;
}

DType Call::float_dtype(std::string_view option, DType fallback) const {
  return text(option).empty() ? fallback : choice<DType>(option, "float32 bfloat16 float16");
}

}  // namespace fp4
