// Loads ("stages") a Source into shared memory, applying its activation or Hadamard transform on the way.
// Transforms, odd sizes and unaligned addresses are all handled here, so the kernels need not. Data with no
// transform is copied asynchronously, and takes no registers while in flight.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "chunks.cuh"
#include "functions.h"

namespace fp4::gpu {

// The Hadamard transform's results are not rounded to the source's dtype.
inline DType staged_dtype(const Source& source) {
  return source.transform == Transform::hadamard ? DType::f32 : source.dtype;
}

// Calls `body` with an activation, or its gradient, as a function of (data, saved, up).
template <typename Body>
FP4_DEVICE auto with_activation(Transform transform, Body body) {
  switch (transform) {
    case Transform::gelu:
      return body([](float x, float, float) { return gelu(x); });
    case Transform::swiglu:
      return body([](float gate, float, float up) { return silu(gate) * up; });
    case Transform::gelu_backward:
      return body([](float grad, float x, float) { return grad * gelu_slope(x); });
    case Transform::gate_backward:
      return body([](float grad, float gate, float up) { return grad * up * silu_slope(gate); });
    default:
      return body([](float grad, float gate, float) { return grad * silu(gate); });
  }
}

// Pointers to an activation's inputs. Each half of swiglu_backward is a transform of its own.
template <typename T>
struct ActivationInputs {
  Transform transform;
  const T *data, *saved, *up;

  FP4_DEVICE ActivationInputs(const Source& source, int64_t row, int64_t col) : transform(source.transform) {
    const bool has_two_halves = transform == Transform::swiglu_backward;
    if (has_two_halves)
      transform = col < source.stored_cols ? Transform::gate_backward : Transform::up_backward;
    if (has_two_halves && col >= source.stored_cols) col -= source.stored_cols;
    data = static_cast<const T*>(source.data) + row * source.stored_cols + col;
    saved = static_cast<const T*>(source.saved) + row * source.cols + col;
    if (source.up) {
      up = static_cast<const T*>(source.up) + row * source.cols + col;
    } else {
      up = has_two_halves ? saved + source.stored_cols : data + source.cols;
    }
  }

  FP4_DEVICE bool has_saved() const { return transform != Transform::gelu && transform != Transform::swiglu; }
  FP4_DEVICE bool has_up() const {
    return transform == Transform::swiglu || transform == Transform::gate_backward;
  }

  // Advances the pointers. They must stay within the same half of swiglu_backward.
  FP4_DEVICE void move(const Source& source, int64_t rows, int64_t cols) {
    data += rows * source.stored_cols + cols;
    saved += rows * source.cols + cols;
    up += rows * (source.transform == Transform::swiglu ? source.stored_cols : source.cols) + cols;
  }

  // Loads one value, or one full aligned chunk, of each input. An absent input's entry is left unchanged.
  template <typename Unit>
  FP4_DEVICE void load(Unit (&out)[3]) const {
    out[0] = *reinterpret_cast<const Unit*>(data);
    if (has_saved()) out[1] = *reinterpret_cast<const Unit*>(saved);
    if (has_up()) out[2] = *reinterpret_cast<const Unit*>(up);
  }
};

// The slow path, for any width and alignment: one value at a time.
template <typename T>
FP4_DEVICE void activate_elementwise(const Source& source, int64_t row, int64_t col, Chunk<T>& out) {
#pragma unroll 1
  for (int i = 0; i < count_before(source.cols, col); ++i) {
    const ActivationInputs<T> inputs(source, row, col + i);
    Bits<sizeof(T)> in[3] = {};
    inputs.load(in);
    const float value = with_activation(inputs.transform, [&](auto function) {
      return function(value_of<T>(in[0]), value_of<T>(in[1]), value_of<T>(in[2]));
    });
    reinterpret_cast<Bits<sizeof(T)>*>(&out)[i] = Bits<sizeof(T)>(pack<T>(Values{{value}}).words[0]);
  }
}

template <typename T>
FP4_DEVICE Chunk<T> activate(Transform transform, const Chunk<T> (&in)[3]) {
  return with_activation(transform, [&](auto function) {
    Values out;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      out[i] = function(element_of<T>(in[0], i), element_of<T>(in[1], i), element_of<T>(in[2], i));
    }
    return pack<T>(out);
  });
}

FP4_INLINE bool has_whole_chunks(const Source& source) {
  return (source.cols | source.stored_cols) % kChunk == 0 && is_aligned(source.data, 16) &&
         is_aligned(source.saved, 16) && is_aligned(source.up, 16);
}

// The Hadamard transform of a source's 16 stored values from `col` on.
FP4_DEVICE void rotate(const Source& source, int64_t col, float* values) {
  if (source.factors.data) {
#pragma unroll
    for (int first = 0; first < 2 * kChunk; first += kChunk) {
      const Values factors = load_factors(source.factors, col + first, source.stored_cols);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[first + i] *= factors[i];
    }
  }
  hadamard16(values, source.signs);
}

FP4_DEVICE void read_rotated(const Source& source, int64_t row, int64_t col, Chunk<float>& left,
                             Chunk<float>& right) {
  const Input in{source.data, source.dtype};
  const int64_t index = row * source.stored_cols + col;
  const Chunk<float> first = fetch(in, index, count_before(source.stored_cols, col));
  const Chunk<float> second = fetch(in, index + kChunk, count_before(source.stored_cols, col + kChunk));
  const Values low = unpack(first, in.dtype), high = unpack(second, in.dtype);
  float values[2 * kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    values[i] = low[i];
    values[kChunk + i] = high[i];
  }
  rotate(source, col, values);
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

// The block's `threads` stage an even number of chunks, with zeros outside the source. `locate(i)` gives
// chunk i's Destination. Chunks 2i and 2i + 1 are one group of 16 columns, and a thread's are evenly spaced.
template <typename T, typename Locate>
FP4_DEVICE void stage_through_registers(const Source& source, int threads, int chunks, Locate locate) {
  const auto inside = [&](const Destination<T>& to) { return to.row < source.rows && to.col < source.cols; };
  if constexpr (std::is_same_v<T, float>) {
    if (source.transform == Transform::hadamard) {
#pragma unroll 1
      for (int i = 2 * threadIdx.x; i < chunks; i += 2 * threads) {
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
  int i = threadIdx.x;
  const Destination<T> first = locate(i), second = locate(i + threads);
  const bool may_change_half =
      source.transform == Transform::swiglu_backward && second.col != first.col && chunks > threads;
  if (source.transform != Transform::none && has_whole_chunks(source) && !may_change_half) {
    // The next chunk's loads are in flight while this one is computed. fp32 has no registers for that.
    constexpr bool kPrefetches = sizeof(T) == 2;
    ActivationInputs<T> inputs(source, first.row, first.col);
    Chunk<T> next[3] = {};
    bool has_next = i < chunks && inside(first);
    if (kPrefetches && has_next) inputs.load(next);
#pragma unroll 1
    for (; has_next; i += threads) {
      if (!kPrefetches) inputs.load(next);
      const Chunk<T> current[3] = {next[0], next[1], next[2]};
      inputs.move(source, second.row - first.row, second.col - first.col);
      has_next = i + threads < chunks && inside(locate(i + threads));
      if (kPrefetches && has_next) inputs.load(next);
      *locate(i).slot = activate<T>(inputs.transform, current);
    }
  }
#pragma unroll 1
  for (; i < chunks; i += threads) {
    const Destination<T> to = locate(i);
    const bool is_plain = inside(to) && source.transform == Transform::none;
    const T* from = static_cast<const T*>(source.data) + to.row * source.cols + to.col;
    *to.slot = is_plain ? load_chunk(from, count_before(source.cols, to.col)) : Chunk<T>{};
    if (inside(to) && !is_plain) activate_elementwise<T>(source, to.row, to.col, *to.slot);
  }
}

// Whether whole chunks can go from global to shared memory as they are.
FP4_INLINE bool is_copyable(const Source& source) {
  return source.transform == Transform::none && has_whole_chunks(source);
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

// Stages a row, padded with zeros to `count` chunks.
template <typename T>
FP4_DEVICE void start_loading_row(const Source& source, int64_t row, Chunk<T>* chunks, int count) {
  if (is_copyable(source) && source.cols == count * kChunk)
    return start_copying_row<T>(source, row, chunks, count);
  stage_through_registers<T>(source, blockDim.x, count,
                             [&](int i) { return Destination<T>{row, i * kChunk, chunks + i}; });
}

FP4_DEVICE void finish_staging() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

}  // namespace fp4::gpu
