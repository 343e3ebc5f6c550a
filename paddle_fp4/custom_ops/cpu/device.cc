#include "device.h"

namespace fp4::cpu {

CpuKernels::CpuKernels(const char* onednn_path) : onednn_(onednn_path) {
  description_ = FP4_INSTRUCTION_SET " kernels, ";
  description_ += onednn_.has_integer() ? "oneDNN GEMM in int8 and float32"
                  : onednn_.is_avx2()   ? "AVX2 GEMM in int8, oneDNN GEMM in float32"
                  : onednn_.has_float() ? "oneDNN GEMM in float32"
                                        : "plain-loop GEMM (no oneDNN)";
}

}  // namespace fp4::cpu

const fp4::Kernels* fp4_device_kernels(const char* setting) { return new fp4::cpu::CpuKernels(setting); }
