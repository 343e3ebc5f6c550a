#include "api.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "call.h"

namespace fp4 {
namespace {

std::mutex devices_mutex;
std::map<std::string, const Kernels*> devices;

const Kernels* find_device(const char* name) {
  const std::lock_guard<std::mutex> lock(devices_mutex);
  const auto found = devices.find(name);
  return found == devices.end() ? nullptr : found->second;
}

void call_op(const char* name, const Fp4Tensor* inputs, const char* options, Fp4Tensor* outputs,
             const Kernels* kernels, const Context* context) {
  const Op* op = Op::find(name);
  if (!op) throw std::invalid_argument(std::string("There is no op named ") + name + ".");
  Call call(*op, inputs, options, outputs, kernels, context);
  op->body(call);
}

}  // namespace
}  // namespace fp4

const char* fp4_load_device(const char* name, const char* path, const char* setting) {
  return fp4::error_of([&] {
    void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void* entry = library ? dlsym(library, "fp4_device_kernels") : nullptr;
    if (!entry) throw std::runtime_error(dlerror());
    const fp4::Kernels* kernels = reinterpret_cast<decltype(&fp4_device_kernels)>(entry)(setting);
    const std::lock_guard<std::mutex> lock(fp4::devices_mutex);
    fp4::devices[name] = kernels;
  });
}

const char* fp4_infer(const char* op, const Fp4Tensor* inputs, const char* options, Fp4Tensor* outputs) {
  return fp4::error_of([&] { fp4::call_op(op, inputs, options, outputs, nullptr, nullptr); });
}

const char* fp4_run(const char* op, const Fp4Tensor* inputs, const char* options, Fp4Tensor* outputs,
                    const char* device, const fp4::Context* context) {
  return fp4::error_of([&] {
    const fp4::Kernels* kernels = fp4::find_device(device);
    if (!kernels)
      throw std::runtime_error(std::string("No kernels are loaded for the device ") + device + ".");
    fp4::call_op(op, inputs, options, outputs, kernels, context);
  });
}

const char* fp4_op_inputs(const char* op) { return fp4::Op::find(op) ? fp4::Op::find(op)->inputs : nullptr; }
const char* fp4_op_outputs(const char* op) {
  return fp4::Op::find(op) ? fp4::Op::find(op)->outputs : nullptr;
}

const char* fp4_describe_device(const char* name) {
  const fp4::Kernels* kernels = fp4::find_device(name);
  return kernels ? kernels->describe() : nullptr;
}

int fp4_cpu_level() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}
