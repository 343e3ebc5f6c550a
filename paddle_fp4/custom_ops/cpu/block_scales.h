// Chooses the scales of mxfp4's and nvfp4's blocks, and scales their values.
#pragma once

#include "types.h"

namespace fp4::cpu {

// Blocks that lie side by side, at most kRun values wide in all. A tile has several rows.
struct BlockRun {
  float* values;
  int64_t rows, stride, blocks;
};

// Writes each block's scale to `bytes`, and divides the block by it. Only nvfp4 has a `tensor_scale`.
template <Format kFormat>
void scale_blocks(const BlockRun& run, Scaling scaling, const float* tensor_scale, uint8_t* bytes);

}  // namespace fp4::cpu
