// Each step is a loop over all the blocks, so that it is vectorised with a block to a lane.
#include "block_scales.h"

#include "rows.h"
#include "scales.h"
#include "vectors.h"

namespace fp4::cpu {
namespace {

constexpr int64_t kMaxBlocks = kRun / 16;

// Each block's amax, and its `BlockScale`.
struct BlockScales {
  alignas(64) float multipliers[kMaxBlocks];
  alignas(64) int32_t bytes[kMaxBlocks];
  alignas(64) float amaxes[kMaxBlocks];
};

template <int64_t kWidth>
void find_amaxes(const BlockRun& run, float* __restrict amaxes) {
  alignas(64) int32_t sizes[kRun];
  const int64_t count = run.blocks * kWidth;
  for (int64_t j = 0; j < count; ++j) sizes[j] = magnitude_bits(run.values[j]);
  for (int64_t i = 1; i < run.rows; ++i) {
    const float* row = run.values + i * run.stride;
    for (int64_t j = 0; j < count; ++j) sizes[j] = std::max<int32_t>(sizes[j], magnitude_bits(row[j]));
  }
  for (int64_t block = 0; block < run.blocks; ++block) {
    int32_t largest = 0;
#pragma omp simd reduction(max : largest)
    for (int64_t j = 0; j < kWidth; ++j)
      largest = sizes[block * kWidth + j] > largest ? sizes[block * kWidth + j] : largest;
    amaxes[block] = from_bits(largest);
  }
}

// Gives what nvfp4_best_scale gives for each block.
void search_best_scales(const BlockRun& run, float tensor_scale, BlockScales& scales) {
  const int64_t blocks = run.blocks;
  alignas(64) float sizes[16][kMaxBlocks];
  for (int64_t block = 0; block < blocks; block += 4) {
    for (int64_t i = 0; i < 16; i += 4) {
      float square[4][4];
      for (int64_t k = 0; k < 4; ++k)
        memcpy(square[k], run.values + std::min(block + k, blocks - 1) * 16 + i, sizeof square[k]);
      transpose_square<Float4>(square[0], 4, &sizes[i][block], kMaxBlocks);
    }
  }

  alignas(64) int32_t usual[kMaxBlocks], bytes[kMaxBlocks], sums[kMaxBlocks];
  alignas(64) float least_errors[kMaxBlocks], units[kMaxBlocks], multipliers[kMaxBlocks];
  std::copy_n(scales.bytes, blocks, usual);
  std::fill_n(least_errors, blocks, from_bits(kInfinityBits));
  for (int32_t offset = -1; offset <= 6; ++offset) {
    for (int64_t b = 0; b < blocks; ++b) {
      bytes[b] = std::min(std::max(usual[b] + offset, 1), 126);
      units[b] = decode(minifloat(Format::e4m3), bytes[b]);
      multipliers[b] = 1.f / tensor_scale / units[b];
      sums[b] = 0;
    }
    for (int64_t i = 0; i < 16; ++i) {
      for (int64_t b = 0; b < blocks; ++b)
        sums[b] += e2m1_squared_error(magnitude(sizes[i][b]) * multipliers[b]);
    }
    for (int64_t b = 0; b < blocks; ++b) {
      const float error = float(sums[b]) * (units[b] * units[b]);
      const bool is_better = (error < least_errors[b]) & is_finite(scales.amaxes[b]);
      const int32_t byte = bytes[b], best_byte = scales.bytes[b];
      const float multiplier = multipliers[b], best_multiplier = scales.multipliers[b],
                  least = least_errors[b];
      scales.bytes[b] = is_better ? byte : best_byte;
      scales.multipliers[b] = is_better ? multiplier : best_multiplier;
      least_errors[b] = is_better ? error : least;
    }
  }
}

}  // namespace

template <Format kFormat>
void scale_blocks(const BlockRun& run, Scaling scaling, const float* tensor_scale, uint8_t* bytes) {
  constexpr int64_t kWidth = block_width(kFormat);
  const int64_t blocks = run.blocks;
  const float outer_scale = tensor_scale ? *tensor_scale : 1.f;
  BlockScales scales;
  find_amaxes<kWidth>(run, scales.amaxes);
  for (int64_t block = 0; block < blocks; ++block) {
    const float amax = scales.amaxes[block];
    const BlockScale scale =
        kFormat == Format::nvfp4 ? nvfp4_scale(amax, outer_scale, scaling) : mxfp4_scale(amax, scaling);
    scales.multipliers[block] = scale.multiplier;
    scales.bytes[block] = scale.byte;
  }
  if (kFormat == Format::nvfp4 && scaling == Scaling::mse) search_best_scales(run, outer_scale, scales);
  std::copy_n(scales.bytes, blocks, bytes);

  for (int64_t i = 0; i < run.rows; ++i) {
    for (int64_t block = 0; block < blocks; ++block) {
      float* values = run.values + i * run.stride + block * kWidth;
      if (!is_finite(scales.amaxes[block])) {
        std::fill_n(values, kWidth, 0.f);
        continue;
      }
      const float multiplier = scales.multipliers[block];
#pragma omp simd
      for (int64_t j = 0; j < kWidth; ++j) values[j] *= multiplier;
    }
  }
}

template void scale_blocks<Format::mxfp4>(const BlockRun&, Scaling, const float*, uint8_t*);
template void scale_blocks<Format::nvfp4>(const BlockRun&, Scaling, const float*, uint8_t*);

}  // namespace fp4::cpu
