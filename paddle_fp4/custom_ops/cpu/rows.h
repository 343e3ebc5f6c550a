// Converts runs (contiguous parts of a row) to and from float32. Every CPU kernel computes on such runs, in
// loops that the compiler vectorises for the instruction set that this copy of the library is built for.
#pragma once

#include <algorithm>

#include "huge_pages.h"
#include "kernels.h"
#include "rounding.h"
#include "threads.h"
#include "workspace.h"

namespace fp4::cpu {

void load(Input from, int64_t offset, int64_t count, float* to);
// Returns the run itself if it is float32. Otherwise loads it into `room`.
const float* view(Input from, int64_t offset, int64_t count, float* room);
void store(const float* from, int64_t count, Output to, int64_t offset);
// Reads a run with the source's transform applied. `col` is a multiple of 16.
void read_source(const Source& source, int64_t row, int64_t col, int64_t count, float* to);

// As `view`, for a source.
const float* view_source(const Source& source, int64_t row, int64_t col, int64_t count, float* room);

// The bits of the amax. They order as magnitudes do, with Inf and NaN on top.
inline uint32_t amax_bits(const float* values, int64_t count, bool finite_only = false) {
  const int32_t limit = finite_only ? int32_t(kInfinityBits) - 1 : INT32_MAX;
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = int32_t(magnitude_bits(values[i]));
    largest = std::max(largest, bits & -int32_t(bits <= limit));
  }
  return uint32_t(largest);
}
inline float amax_from_bits(uint32_t bits) { return bits < kInfinityBits ? from_bits(bits) : quiet_nan(); }

void multiply(float* values, int64_t count, float factor);
void multiply(float* values, int64_t count, Factors factors, int64_t offset);
void add(float* values, int64_t count, Input other, int64_t offset);

// Starts to fetch a run that will soon be read or written. The hardware misses runs that are far apart.
// The run may lie outside the array: a prefetch never faults.
inline void prefetch_run(Input array, int64_t offset, int64_t count) {
  if (!array.data) return;
  const int64_t size = size_of(array.dtype);
  const char* start = static_cast<const char*>(array.data) + offset * size;
  const char* end = start + count * size;
  for (start -= reinterpret_cast<uintptr_t>(start) % 64; start < end; start += 64) {
    __builtin_prefetch(start, 0, 2);
    asm volatile("");  // GCC deletes a loop that only prefetches
  }
}

// Calls body(row, col, count) on every run of a matrix.
constexpr int64_t kRun = 1024;
template <typename Body>
void for_each_run(int64_t rows, int64_t cols, Body body) {
  const int64_t across = ceil_div(cols, kRun);
  parallel_ranges(rows * across, rows * cols, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t col = i % across * kRun;
      body(i / across, col, std::min(kRun, cols - col));
    }
  });
}

}  // namespace fp4::cpu
