// The kernels of the 8-bit wire format (wire_format.h).
#include "device.h"
#include "rows.h"
#include "vectors.h"
#include "wire_format.h"

namespace fp4::cpu {
namespace {

static_assert(kRun % kWireBlock == 0);

// The four stages of `hadamard16` on each 16 values, times `factor`. Compilers do not vectorise its first
// two.
void transform(float* values, int64_t count, float factor) {
  using Int4 [[maybe_unused]] = int32_t __attribute__((vector_size(16)));
  for (float* group = values; group < values + count; group += 16) {
    Float4 quarters[4];
    for (int i = 0; i < 4; ++i) {
      Float4 x = load_vector<Float4>(group + 4 * i) * factor;
      x = FP4_SHUFFLE(Int4, x, x, 1, 0, 3, 2) + x * Float4{1, -1, 1, -1};
      quarters[i] = FP4_SHUFFLE(Int4, x, x, 2, 3, 0, 1) + x * Float4{1, 1, -1, -1};
    }
    const Float4 low_sum = quarters[0] + quarters[1], low_difference = quarters[0] - quarters[1];
    const Float4 high_sum = quarters[2] + quarters[3], high_difference = quarters[2] - quarters[3];
    store_vector(low_sum + high_sum, group);
    store_vector(low_difference + high_difference, group + 4);
    store_vector(low_sum - high_sum, group + 8);
    store_vector(low_difference - high_difference, group + 12);
  }
}

// Where a run's codes and scales lie in an encoded matrix, in bytes.
struct EncodedRun {
  EncodedRun(int64_t cols, int64_t row, int64_t col, int64_t count)
      : blocks(wire_blocks(count)),
        codes(row * wire_row_bytes(cols) + col),
        scales(row * wire_row_bytes(cols) + wire_code_bytes(cols) + col / kWireBlock * 2),
        padding(col + count == cols ? (row + 1) * wire_row_bytes(cols) - scales - 2 * blocks : 0) {}

  int64_t padded_count() const { return blocks * kWireBlock; }

  const int64_t blocks, codes, scales;
  const int64_t padding;  // after the scales of a row's last run
};

void encode_run(const float* __restrict transformed, const EncodedRun& run, uint8_t* __restrict encoded) {
  // A step at a time, so that the blocks' divisions overlap.
  WireScale scales[kRun / kWireBlock];
  for (int64_t block = 0; block < run.blocks; ++block) {
    scales[block] = wire_scale(amax_bits(transformed + block * kWireBlock, kWireBlock));
  }
  for (int64_t block = 0; block < run.blocks; ++block) {
    const WireScale scale = scales[block];
    const float* values = transformed + block * kWireBlock;
    uint8_t* codes = encoded + run.codes + block * kWireBlock;
#pragma omp simd
    for (int i = 0; i < kWireBlock; ++i) codes[i] = uint8_t(wire_code(values[i], scale.multiplier));
    if (!scale.finite) std::fill_n(codes, kWireBlock, 0);
    memcpy(encoded + run.scales + 2 * block, &scale.bits, 2);
  }
  std::fill_n(encoded + run.scales + 2 * run.blocks, run.padding, 0);
}

void add_run(const uint8_t* __restrict encoded, const EncodedRun& run, float* __restrict totals) {
  const auto* codes = reinterpret_cast<const int8_t*>(encoded + run.codes);
  for (int64_t block = 0; block < run.blocks; ++block, codes += kWireBlock, totals += kWireBlock) {
    uint16_t bits;
    memcpy(&bits, encoded + run.scales + 2 * block, 2);
    const float scale = bf16_to_float(bits);
#pragma omp simd
    for (int i = 0; i < kWireBlock; ++i) totals[i] += float(codes[i]) * scale;
  }
}

}  // namespace

void CpuKernels::wire_encode(const Context&, const WireEncodeArgs& args) const {
  prefer_huge_pages(args.encoded, args.rows * wire_row_bytes(args.cols));
  for_each_run(args.rows, args.cols, [&](int64_t row, int64_t col, int64_t count) {
    const EncodedRun run(args.cols, row, col, count);
    alignas(64) float values[kRun];
    load(args.values, row * args.cols + col, count, values);
    std::fill(values + count, values + run.padded_count(), 0.f);
    transform(values, run.padded_count(), kWireTransformFactor);
    encode_run(values, run, args.encoded);
  });
}

void CpuKernels::wire_sum(const Context&, const WireSumArgs& args) const {
  if (args.out.data) prefer_huge_pages(args.out.data, args.rows * args.cols * size_of(args.out.dtype));
  for_each_run(args.rows, args.cols, [&](int64_t row, int64_t col, int64_t count) {
    const EncodedRun run(args.cols, row, col, count);
    alignas(64) float totals[kRun];
    std::fill_n(totals, run.padded_count(), 0.f);
    for (int part = 0; part < args.count; ++part) add_run(args.part(part), run, totals);
    if (args.encoded) return encode_run(totals, run, args.encoded);

    transform(totals, run.padded_count(), 1.f);
    add(totals, count, args.bias, col);
    add(totals, count, args.addend, row * args.cols + col);
    if (args.saturate) {
      const float largest = largest_value(args.out.dtype);
      for (int64_t i = 0; i < count; ++i) totals[i] = clamp(totals[i], -largest, largest);
    }
    store(totals, count, args.out, row * args.cols + col);
  });
}

}  // namespace fp4::cpu
