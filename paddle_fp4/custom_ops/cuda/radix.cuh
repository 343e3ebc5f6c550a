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

template <typename Count>
struct Histogram {
  struct alignas(16) LaneBins {
    Count counts[kBins / kWarp];
  };
  LaneBins bins[kWarp];

  FP4_DEVICE Count* bin(uint32_t digit) { return reinterpret_cast<Count*>(bins) + digit; }

  // Called by one whole warp. Empties the histogram. If it counted `rank` keys, one lane calls `found` with
  // the digit of the `rank`-th largest, from 1, and with that key's rank within its bin.
  template <typename Found>
  FP4_DEVICE void take(Count rank, Found found) {
    const int part = kWarp - 1 - lane_index();
    const LaneBins lane_bins = bins[part];
    bins[part] = LaneBins{};
    Count total = 0;
#pragma unroll
    for (int i = 0; i < kBins / kWarp; ++i) total += lane_bins.counts[i];
    const Count inclusive_sum = sum_through_lane(total);
    __syncwarp();
    if (rank <= inclusive_sum - total || rank > inclusive_sum) return;
    Count remaining = rank - (inclusive_sum - total);
    int digit = kBins / kWarp - 1;
#pragma unroll
    for (int i = kBins / kWarp - 1; i > 0; --i) {
      if (digit == i && remaining > lane_bins.counts[i]) {
        remaining -= lane_bins.counts[i];
        --digit;
      }
    }
    found(uint32_t(part * (kBins / kWarp) + digit), remaining);
  }
};

}  // namespace fp4::gpu
