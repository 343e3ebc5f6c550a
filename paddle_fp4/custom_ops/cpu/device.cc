#include "device.h"

namespace fp4::cpu {

CpuKernels::CpuKernels(const char* onednn_path)
    : paths_(onednn_path), description_(FP4_INSTRUCTION_SET " kernels, " + paths_.describe()) {}

void CpuKernels::warn_through(void (*warn)(const char*)) const {
  for (const std::string& warning : paths_.warnings) warn(warning.c_str());
}

}  // namespace fp4::cpu

const fp4::Kernels* fp4_device_kernels(const char* setting) { return new fp4::cpu::CpuKernels(setting); }
