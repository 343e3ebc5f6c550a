// Radix selection: finds the key of a given rank 8 bits at a time, from a histogram of each digit.
#pragma once

#include "chunks.cuh"

namespace fp4::gpu {

// Both bounds are found as a k-th largest key: the low side's keys are reversed.
constexpr int kLow = 0, kHigh = 1, kSides = 2;

constexpr int kDigitBits = 8, kBins = 1 << kDigitBits;

// Unsigned integers that order as a T's values do.
template <typename T>
struct Keys {
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr uint32_t kSign = 1u << (kBits - 1), kAll = kSign | (kSign - 1);

  static FP4_DEVICE uint32_t of(uint32_t bits, int side) {
    return bits ^ (bits & kSign ? kAll : kSign) ^ (side == kLow ? kAll : 0);
  }
  static FP4_DEVICE uint32_t bits_of(uint32_t key, int side) {
    key ^= side == kLow ? kAll : 0;
    return key ^ (key & kSign ? kSign : kAll);
  }
  // As a bound, a zero is +0.
  static FP4_DEVICE uint32_t bound_bits(uint32_t key, int side) {
    return bits_of(key, side) == kSign ? 0 : bits_of(key, side);
  }
};

template <typename T>
FP4_DEVICE float value_of(uint32_t bits) {
  return element_of<T>(Words<1>{{bits}}, 0);
}

// The wanted key is the `rank`-th largest, from 1, of those that begin with the digits in `prefix`.
template <typename Count>
struct Selection {
  struct alignas(16) LaneBins {
    Count counts[kBins / kWarp];
  };
  LaneBins bins[kWarp];
  Count rank;
  uint32_t prefix;

  FP4_DEVICE Count* bin(uint32_t digit) {
    return &bins[digit / (kBins / kWarp)].counts[digit % (kBins / kWarp)];
  }

  // For one whole warp. Adds a digit to the prefix and empties the histogram.
  FP4_DEVICE void narrow() {
    const int part = kWarp - 1 - lane_index();
    const LaneBins own = bins[part];
    const Count wanted = rank;
    const uint32_t known = prefix;
    bins[part] = LaneBins{};
    Count total = 0;
#pragma unroll
    for (int i = 0; i < kBins / kWarp; ++i) total += own.counts[i];
    Count through = total;
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const Count earlier = __shfl_up_sync(kAllLanes, through, step);
      if (lane_index() >= step) through += earlier;
    }
    __syncwarp();
    if (wanted <= through - total || wanted > through) return;
    Count left = wanted - (through - total);
    int digit = kBins / kWarp - 1;
#pragma unroll
    for (int i = kBins / kWarp - 1; i > 0; --i) {
      if (digit == i && left > own.counts[i]) left -= own.counts[i], --digit;
    }
    prefix = known << kDigitBits | (part * (kBins / kWarp) + digit);
    rank = left;
  }
};

// Whether `key` begins with `prefix`, where the next digit is `shift` bits from the bottom.
FP4_DEVICE bool has_prefix(uint32_t key, uint32_t prefix, int shift) {
  return key >> shift >> kDigitBits == prefix;
}
FP4_DEVICE uint32_t digit_of(uint32_t key, int shift) { return key >> shift & (kBins - 1); }

}  // namespace fp4::gpu
