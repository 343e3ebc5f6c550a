// From a Source to shared memory. Kernels stage what they work on, so the transforms, the odd sizes and
// the unaligned addresses are all dealt with here, and plain data needs no registers while in flight.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "chunks.cuh"
#include "functions.h"

namespace fp4::gpu {

// The Hadamard transform's results are not rounded to the source's dtype.
inline DType staged_dtype(const Source& source) {
  return source.transform == Transform::hadamard ? DType::f32 : source.dtype;
}

// The gradients of a chunk of gates, of ups, or of the last gates and the first ups.
template <typename T>
FP4_DEVICE Values swiglu_gradient(const T* grad, const T* saved, int64_t width, int64_t col) {
  const int gates = count_before(width, col), count = count_before(2 * width, col);
  Values out{};
  if (gates > 0) {
    const Chunk<T> g = load_chunk(grad + col, gates), gate = load_chunk(saved + col, gates),
                   up = load_chunk(saved + width + col, gates);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      out[i] = element_of<T>(g, i) * element_of<T>(up, i) * silu_slope(element_of<T>(gate, i));
    }
  }
  if (gates < count) {
    const Chunk<T> g = load_chunk(grad + col - width, count, gates),
                   gate = load_chunk(saved + col - width, count, gates);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i >= gates) out[i] = element_of<T>(g, i) * silu(element_of<T>(gate, i));
    }
  }
  return out;
}

// For a chunk that starts inside the source. Every transform keeps the zeros that pad it.
template <typename T>
FP4_DEVICE Chunk<T> read_chunk(const Source& source, int64_t row, int64_t col) {
  const T* data = static_cast<const T*>(source.data) + row * source.stored_cols;
  const T* saved = static_cast<const T*>(source.saved) + (source.saved ? row * source.cols : 0);
  if (source.transform == Transform::swiglu_backward) {
    return pack<T>(swiglu_gradient(data, saved, source.stored_cols, col));
  }
  const int count = count_before(source.cols, col);
  const Chunk<T> first = load_chunk(data + col, count);
  if (source.transform == Transform::none) return first;
  Values out;
  if (source.transform == Transform::gelu) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) out[i] = gelu(element_of<T>(first, i));
  } else if (source.transform == Transform::swiglu) {
    const Chunk<T> up = load_chunk(data + source.cols + col, count);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) out[i] = silu(element_of<T>(first, i)) * element_of<T>(up, i);
  } else {
    const Chunk<T> input = load_chunk(saved + col, count);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) out[i] = element_of<T>(first, i) * gelu_slope(element_of<T>(input, i));
  }
  return pack<T>(out);
}

FP4_DEVICE void read_rotated(const Source& source, int64_t row, int64_t col, Chunk<float>& left,
                             Chunk<float>& right) {
  const Input in{source.data, source.dtype};
  const int64_t index = row * source.stored_cols + col;
  const Chunk<float> first = fetch(in, index, count_before(source.stored_cols, col)),
                     second = fetch(in, index + kChunk, count_before(source.stored_cols, col + kChunk));
  const Values low = unpack(first, in.dtype), high = unpack(second, in.dtype);
  float values[2 * kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = low[i], values[kChunk + i] = high[i];
  hadamard16(values, source.signs);
  Chunk<float> halves[2];
#pragma unroll
  for (int i = 0; i < 2 * kChunk; ++i) halves[i / kChunk].words[i % kChunk] = to_bits(values[i]);
  left = halves[0];
  right = halves[1];
}

template <typename T>
struct Destination {
  int64_t row, col;
  Chunk<T>* slot;
};

// The block stages an even number of chunks, with zeros outside the source. `locate(i)` gives
// chunk i's Destination; chunks 2i and 2i + 1 are one group of 16 columns.
template <typename T, typename Locate>
FP4_DEVICE void stage_through_registers(const Source& source, int chunks, Locate locate) {
  const auto inside = [&](const Destination<T>& to) { return to.row < source.rows && to.col < source.cols; };
  if constexpr (std::is_same_v<T, float>) {
    if (source.transform == Transform::hadamard) {
#pragma unroll 1
      for (int i = 2 * threadIdx.x; i < chunks; i += 2 * blockDim.x) {
        const Destination<T> left = locate(i), right = locate(i + 1);
        if (inside(left)) {
          read_rotated(source, left.row, left.col, *left.slot, *right.slot);
        } else {
          *left.slot = *right.slot = Chunk<T>{};
        }
      }
      return;
    }
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < chunks; i += blockDim.x) {
    const Destination<T> to = locate(i);
    *to.slot = inside(to) ? read_chunk<T>(source, to.row, to.col) : Chunk<T>{};
  }
}

// Whether whole chunks can go from memory to shared memory as they are.
FP4_DEVICE bool is_copyable(const Source& source) {
  return source.transform == Transform::none && source.cols % kChunk == 0 && is_aligned(source.data, 16);
}

template <typename T>
FP4_DEVICE void start_copy(Chunk<T>& slot, const T* from) {
#pragma unroll
  for (int word = 0; word < int(sizeof slot / 4); word += 4) {
    __pipeline_memcpy_async(&slot.words[word], from + word * 4 / sizeof(T), 16);
  }
}

FP4_DEVICE void finish_staging() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

}  // namespace fp4::gpu
