#include "device.h"

#include <dlfcn.h>

#include <stdexcept>

namespace fp4::cpu {

CpuKernels::CpuKernels(const char* onednn_path) {
  // oneDNN comes with Paddle's wheel. It is opened at run time, so that ours depends on no Paddle build.
  if (*onednn_path) {
    void* onednn = dlopen(onednn_path, RTLD_NOW | RTLD_LOCAL);
    sgemm_ = reinterpret_cast<Sgemm>(onednn ? dlsym(onednn, "dnnl_sgemm") : nullptr);
    if (!sgemm_) throw std::runtime_error(std::string("oneDNN did not load: ") + dlerror());
  }
  description_ = std::string(FP4_INSTRUCTION_SET " kernels, ") +
                 (sgemm_ ? "oneDNN GEMM" : "plain-loop GEMM (no oneDNN)");
}

}  // namespace fp4::cpu

const fp4::Kernels* fp4_device_kernels(const char* setting) { return new fp4::cpu::CpuKernels(setting); }
