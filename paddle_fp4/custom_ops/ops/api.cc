#include "api.h"

#include <charconv>

#include "op.h"

namespace fp4 {
namespace {

template <typename Number>
bool read_number(std::string_view text, Value& value) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return false;
  value = number;
  return true;
}

Options parse(const Op& op, const char* text) {
  Options options(op.options.size());
  for (const std::string_view word : Names(text).words) {
    const size_t equals = word.find('=');
    Value& value = options[op.position(op.options, word.substr(0, equals))];
    const std::string_view given = word.substr(equals + 1);
    if (!read_number<int64_t>(given, value) && !read_number<double>(given, value)) value = std::string(given);
  }
  return options;
}

template <typename Body>
const char* error_of(Body&& body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace
}  // namespace fp4

using fp4::Op;

const char* fp4_infer(const char* op, const Fp4Tensor* inputs, const char* options, bool unchecked,
                      Fp4Tensor* outputs) {
  return fp4::error_of(
      [&] { infer(Op::named(op), inputs, fp4::parse(Op::named(op), options), outputs, !unchecked); });
}

const char* fp4_run(const char* op, const Fp4Tensor* inputs, const char* options, Fp4Tensor* outputs,
                    const char* device, const fp4::Context* context) {
  return fp4::error_of([&] {
    run(Op::named(op), inputs, fp4::parse(Op::named(op), options), outputs, fp4::find_device(device),
        *context);
  });
}

const char* fp4_op_inputs(const char* op) { return Op::find(op) ? Op::find(op)->inputs.text : nullptr; }
const char* fp4_op_outputs(const char* op) { return Op::find(op) ? Op::find(op)->outputs.text : nullptr; }
