// Packed codes to a GEMM operand; see Expansion::operand.
#pragma once

#include "kernels.h"

namespace fp4::cpu {

// Writes the scales and the values, where they are wanted, but neither the padding nor the outliers.
void expand_operand(const ExpandArgs& args);

}  // namespace fp4::cpu
