// The shuffles that compilers do not find in plain loops, on 16-byte vectors of any instruction set.
#pragma once

#include "types.h"

namespace fp4::cpu {

using Float4 = float __attribute__((vector_size(16)));
using Half8 = uint16_t __attribute__((vector_size(16)));
using Byte16 = uint8_t __attribute__((vector_size(16)));

template <typename Vector>
FP4_INLINE Vector load_vector(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}
template <typename Vector>
FP4_INLINE void store_vector(Vector vector, void* to) {
  memcpy(to, &vector, sizeof vector);
}

#ifdef __clang__
#define FP4_SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
FP4_INLINE Byte16 look_up(Byte16 table, Byte16 index) { return __builtin_shufflevector(table, index); }
#else
#define FP4_SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, Indices{__VA_ARGS__})
FP4_INLINE Byte16 look_up(Byte16 table, Byte16 index) { return __builtin_shuffle(table, index); }
#endif

// a0 b0 a1 b1 ..., from the first or the second halves.
template <int kHalf>
FP4_INLINE Float4 interleave(Float4 a, Float4 b) {
  using Int4 [[maybe_unused]] = int32_t __attribute__((vector_size(16)));
  constexpr int i = 2 * kHalf;
  return FP4_SHUFFLE(Int4, a, b, i, i + 4, i + 1, i + 5);
}
template <int kHalf>
FP4_INLINE Half8 interleave(Half8 a, Half8 b) {
  constexpr int i = 4 * kHalf;
  return FP4_SHUFFLE(Half8, a, b, i, i + 8, i + 1, i + 9, i + 2, i + 10, i + 3, i + 11);
}
template <int kHalf>
FP4_INLINE Byte16 interleave(Byte16 a, Byte16 b) {
  constexpr int i = 8 * kHalf;
  return FP4_SHUFFLE(Byte16, a, b, i, i + 16, i + 1, i + 17, i + 2, i + 18, i + 3, i + 19, i + 4, i + 20,
                     i + 5, i + 21, i + 6, i + 22, i + 7, i + 23);
}

// A square of as many rows as a vector has lanes. Each round of interleaving moves one bit of an element's
// row number into its column number.
template <typename Vector, typename T>
FP4_INLINE void transpose_square(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int kLanes = sizeof(Vector) / sizeof(T);
  Vector rows[kLanes], next[kLanes];
  for (int i = 0; i < kLanes; ++i) rows[i] = load_vector<Vector>(from + i * from_stride);
#pragma GCC unroll 4
  for (int bit = 1; bit < kLanes; bit *= 2) {
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = interleave<1>(rows[i], rows[i + kLanes / 2]);
    }
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
  for (int i = 0; i < kLanes; ++i) store_vector(rows[i], to + i * to_stride);
}

}  // namespace fp4::cpu
