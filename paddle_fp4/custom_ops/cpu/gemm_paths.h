// Which GEMMs this process uses, chosen once from the CPU's instructions and a self-test.
#pragma once

#include <string>
#include <vector>

#include "onednn.h"

namespace fp4::cpu {

enum class Int8Gemm { none, avx2, onednn };

struct GemmPaths {
  explicit GemmPaths(const char* onednn_path);
  std::string describe() const;

  OneDnn onednn;
  Int8Gemm int8 = Int8Gemm::none;
  bool bf16 = false;
  // Why a GEMM that the CPU has instructions for is not used.
  std::vector<std::string> warnings;
};

// Below this many weights, converting the operands and planning the product cost what a narrow GEMM gains.
constexpr int64_t kSmallestNarrowOperand = 1 << 15;

}  // namespace fp4::cpu
