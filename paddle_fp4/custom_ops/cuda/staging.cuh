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

// What a chunk of a source is computed from. Each half of swiglu_backward is a transform of its own.
template <typename T>
struct Terms {
  Chunk<T> data, saved, up;
  Transform transform;

  // Every transform keeps the zeros that pad a chunk.
  static FP4_DEVICE Terms load(const Source& source, int64_t row, int64_t col) {
    Terms out{{}, {}, {}, Transform::none};
    if (row >= source.rows || col >= source.cols) return out;
    out.transform = source.transform;
    int64_t width = source.cols;
    const T* data = static_cast<const T*>(source.data) + row * source.stored_cols;
    const T* saved = static_cast<const T*>(source.saved) + row * source.cols;
    const T* up = source.up ? static_cast<const T*>(source.up) + row * source.cols : data + width;
    if (source.transform == Transform::swiglu_backward) {
      width = source.stored_cols;
      up = saved + width;
      out.transform = col < width ? Transform::gate_backward : Transform::up_backward;
      col -= col < width ? 0 : width;
    }
    const int count = count_before(width, col);
    out.data = load_chunk(data + col, count);
    if (source.saved) out.saved = load_chunk(saved + col, count);
    if (out.transform == Transform::swiglu || out.transform == Transform::gate_backward) {
      out.up = load_chunk(up + col, count);
    }
    return out;
  }

  FP4_DEVICE Chunk<T> apply() const {
    const auto each = [&](auto function) {
      Values out;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        out[i] = function(element_of<T>(data, i), element_of<T>(saved, i), element_of<T>(up, i));
      }
      return pack<T>(out);
    };
    switch (transform) {
      case Transform::gelu:
        return each([](float x, float, float) { return gelu(x); });
      case Transform::swiglu:
        return each([](float gate, float, float up) { return silu(gate) * up; });
      case Transform::gelu_backward:
        return each([](float grad, float x, float) { return grad * gelu_slope(x); });
      case Transform::gate_backward:
        return each([](float grad, float gate, float up) { return grad * up * silu_slope(gate); });
      case Transform::up_backward:
        return each([](float grad, float gate, float) { return grad * silu(gate); });
      default:
        return data;
    }
  }
};

// In swiglu_backward at an odd width, one chunk of a row has the last gates and then the first ups.
template <typename T>
FP4_DEVICE void add_first_ups(const Source& source, int64_t row, int64_t col, Chunk<T>& chunk) {
  const int gates = int(source.stored_cols - col);
  const T* grad = static_cast<const T*>(source.data) + row * source.stored_cols;
  const T* gate = static_cast<const T*>(source.saved) + row * source.cols;
#pragma unroll 1
  for (int i = 0; i < kChunk - gates && i < source.stored_cols; ++i) {
    reinterpret_cast<T*>(&chunk)[gates + i] = T(float(grad[i]) * silu(float(gate[i])));
  }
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
  const auto load = [&](int i) {
    const Destination<T> to = locate(i);
    return Terms<T>::load(source, i < chunks ? to.row : source.rows, to.col);
  };
  // The next chunk's loads are in flight while this one is computed. fp32 has no registers for that.
  constexpr bool kLoadsAhead = sizeof(T) == 2;
  Terms<T> next = kLoadsAhead ? load(threadIdx.x) : Terms<T>{};
#pragma unroll 1
  for (int i = threadIdx.x; i < chunks; i += blockDim.x) {
    const Terms<T> terms = kLoadsAhead ? next : load(i);
    if (kLoadsAhead) next = load(i + blockDim.x);
    *locate(i).slot = terms.apply();
  }
  if (source.transform != Transform::swiglu_backward || source.stored_cols % kChunk == 0) return;
#pragma unroll 1
  for (int i = threadIdx.x; i < chunks; i += blockDim.x) {
    const Destination<T> to = locate(i);
    if (inside(to) && to.col == (source.stored_cols & -kChunk))
      add_first_ups<T>(source, to.row, to.col, *to.slot);
  }
}

// Whether whole chunks can go from memory to shared memory as they are.
FP4_INLINE bool is_copyable(const Source& source) {
  return source.transform == Transform::none && source.cols % kChunk == 0 && is_aligned(source.data, 16);
}

template <typename T>
FP4_DEVICE void start_copy(Chunk<T>& slot, const T* from) {
#pragma unroll
  for (int word = 0; word < int(sizeof slot / 4); word += 4) {
    __pipeline_memcpy_async(&slot.words[word], from + word * 4 / sizeof(T), 16);
  }
}

template <typename T>
FP4_DEVICE void start_copying_row(const Source& source, int64_t row, Chunk<T>* chunks, int count) {
  const T* from = static_cast<const T*>(source.data) + row * source.cols;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += blockDim.x) start_copy(chunks[i], from + i * kChunk);
}

// A row, and zeros after it up to `count` chunks.
template <typename T>
FP4_DEVICE void start_loading_row(const Source& source, int64_t row, Chunk<T>* chunks, int count) {
  if (is_copyable(source) && source.cols == count * kChunk)
    return start_copying_row<T>(source, row, chunks, count);
  stage_through_registers<T>(source, count,
                             [&](int i) { return Destination<T>{row, i * kChunk, chunks + i}; });
}

FP4_DEVICE void finish_staging() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

}  // namespace fp4::gpu
