#include "op.h"

#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "call.h"

namespace fp4 {
namespace {

std::map<std::string_view, const Op*>& registry() {
  static std::map<std::string_view, const Op*> ops;
  return ops;
}

std::mutex devices_mutex;
std::map<std::string, const Kernels*> devices;

}  // namespace

Names::Names(const char* text) : text(text) {
  for (std::string_view rest = text; !rest.empty();) {
    words.push_back(rest.substr(0, rest.find(' ')));
    rest.remove_prefix(std::min(rest.size(), words.back().size() + 1));
  }
}

int Names::find(std::string_view name) const {
  const auto found = std::find(words.begin(), words.end(), name);
  return found == words.end() ? -1 : int(found - words.begin());
}

Op::Op(const char* name, const char* inputs, const char* outputs, const char* options, void (*body)(Call&))
    : name(name), inputs(inputs), outputs(outputs), options(options), body(body) {
  registry()[name] = this;
}

const Op* Op::find(std::string_view name) {
  const auto found = registry().find(name);
  return found == registry().end() ? nullptr : found->second;
}

const Op& Op::named(std::string_view name) {
  if (const Op* op = find(name)) return *op;
  throw std::invalid_argument("There is no op named " + std::string(name) + ".");
}

int Op::position(const Names& names, std::string_view name) const {
  const int position = names.find(name);
  if (position >= 0) return position;
  const std::string kind = &names == &inputs ? "input" : &names == &outputs ? "output" : "option";
  fail("there is no " + kind + " named " + std::string(name) + ". It has: " + names.text);
}

void Op::fail(const std::string& message) const {
  throw std::invalid_argument("fp4_" + std::string(name) + ": " + message + ".");
}

void infer(const Op& op, const Fp4Tensor* inputs, const Options& options, Fp4Tensor* outputs, bool checked) {
  std::fill_n(outputs, op.outputs.size(), Fp4Tensor{nullptr, DType::u8, -1, {}});
  Call call(op, inputs, options, outputs, nullptr, nullptr, checked);
  op.body(call);
}

void run(const Op& op, const Fp4Tensor* inputs, const Options& options, Fp4Tensor* outputs,
         const Kernels& kernels, const Context& context) {
  Call call(op, inputs, options, outputs, &kernels, &context, true);
  op.body(call);
}

const Kernels& load_device(const std::string& name, const std::string& path, const std::string& setting) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "fp4_device_kernels") : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  const Kernels* kernels = reinterpret_cast<decltype(&fp4_device_kernels)>(entry)(setting.c_str());
  const std::lock_guard<std::mutex> lock(devices_mutex);
  return *(devices[name] = kernels);
}

const Kernels& find_device(const std::string& name) {
  const std::lock_guard<std::mutex> lock(devices_mutex);
  const auto found = devices.find(name);
  if (found == devices.end()) throw std::runtime_error("No kernels are loaded for the device " + name + ".");
  return *found->second;
}

}  // namespace fp4
