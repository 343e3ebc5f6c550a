#include "call.h"

#include <algorithm>

namespace fp4 {
namespace {

bool is_given(const Value& value) { return !std::holds_alternative<std::monostate>(value); }

std::string describe(const int64_t* shape, size_t rank) {
  std::string text;
  for (size_t i = 0; i < rank; ++i)
    text += (i ? ", " : "") + (shape[i] < 0 ? "any" : std::to_string(shape[i]));
  return "[" + text + "]";
}

}  // namespace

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
  Fp4Tensor& tensor = outputs_[op_.position(op_.outputs, name)];
  tensor.dtype = dtype == DType::e4m3 || dtype == DType::e5m2 ? DType::u8 : dtype;
  tensor.rank = int32_t(shape.size());
  std::copy(shape.begin(), shape.end(), tensor.shape);
  return {tensor.data, dtype};
}

int64_t Call::integer(std::string_view option, int64_t fallback) const {
  const Value& given = value(option);
  if (const auto* whole = std::get_if<int64_t>(&given)) return *whole;
  if (is_given(given)) fail(std::string(option) + " is not a whole number");
  return fallback;
}

float Call::real(std::string_view option, float fallback) const {
  const Value& given = value(option);
  if (const auto* number = std::get_if<double>(&given)) return float(*number);
  if (std::holds_alternative<std::string>(given)) fail(std::string(option) + " is not a number");
  return is_given(given) ? float(std::get<int64_t>(given)) : fallback;
}

int Call::position_of(std::string_view option, const char* names) const {
  const Value& given = value(option);
  if (!is_given(given)) return 0;
  const auto* word = std::get_if<std::string>(&given);
  std::string_view rest = names;
  for (int position = 0; word && !rest.empty(); ++position) {
    const std::string_view name = rest.substr(0, rest.find(' '));
    if (name == *word) return position;
    rest.remove_prefix(std::min(rest.size(), name.size() + 1));
  }
  fail(std::string(option) + (word ? "=" + *word : "") + " is not one of: " + names);
}

DType Call::float_dtype(std::string_view option, DType fallback) const {
  return is_given(value(option)) ? choice<DType>(option, "float32 bfloat16 float16") : fallback;
}

}  // namespace fp4
