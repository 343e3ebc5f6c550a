// Converts runs (contiguous parts of a row) to and from float32. Every CPU kernel computes on such runs, in
// loops that the compiler vectorises for the instruction set that this copy of the library is built for.
#pragma once

#include <algorithm>
#include <memory>

#include "huge_pages.h"
#include "kernels.h"
#include "rounding.h"
#include "threads.h"

namespace fp4::cpu {

void load(Input from, int64_t offset, int64_t count, float* to);
void store(const float* from, int64_t count, Output to, int64_t offset);
// Reads a run with the source's transform applied. `col` is a multiple of 16.
void read_source(const Source& source, int64_t row, int64_t col, int64_t count, float* to);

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

template <typename T>
T* large_scratch(const Context& context, int64_t count) {
  T* data = context.scratch<T>(count);
  prefer_huge_pages(data, count * int64_t(sizeof(T)));
  return data;
}

// Uninitialised working memory. Small sizes are stored inline, so that tiny calls allocate nothing.
template <typename T>
class Buffer {
 public:
  // For one thread's work, from the heap.
  explicit Buffer(int64_t count) {
    if (count <= kInline) return;
    owned_.reset(new T[count + kAlignment / sizeof(T)]);
    data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<int64_t>(owned_.get()), kAlignment));
  }
  // For a whole matrix, from the caller's allocator.
  Buffer(const Context& context, int64_t count) {
    if (count > kInline) data_ = large_scratch<T>(context, count);
  }
  Buffer(const Buffer&) = delete;
  operator T*() const { return data_; }

 private:
  static constexpr int64_t kInline = 8192 / sizeof(T), kAlignment = 64;
  alignas(kAlignment) T inline_[kInline];
  std::unique_ptr<T[]> owned_;
  T* data_ = inline_;
};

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
