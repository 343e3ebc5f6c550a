// Vectorized loads, stores and dtype conversions, for all kernels. Threads work on "chunks" of 8 adjacent
// values. A full, aligned chunk moves in 16-byte accesses; any other moves element by element, with zeros for
// the missing ones.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "merged.cuh"

namespace fp4::gpu {

using bf16 = __nv_bfloat16;
using f16 = __half;

constexpr int kChunk = 8;

template <typename To, typename From>
FP4_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// Calls `body` with a value of the C++ type for f32, bf16 or f16.
template <typename Body>
void with_float_type(DType dtype, Body body) {
  if (dtype == DType::bf16) return body(bf16{});
  if (dtype == DType::f16) return body(f16{});
  body(float{});
}

// How many of the `limit` elements from `start` on come before `end`.
FP4_DEVICE int count_before(int64_t end, int64_t start, int limit = kChunk) {
  return int(larger<int64_t>(smaller<int64_t>(end - start, limit), 0));
}

FP4_INLINE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

template <int kWords>
struct alignas(kWords >= 4 ? 16 : 4 * kWords) Words {
  uint32_t words[kWords];
};

template <int kBytes>
using Bits = std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

// Reads the first `count` elements of the `kWords` words at `data`.
template <int kWords, typename T>
FP4_DEVICE Words<kWords> load_words(const T* data, int count) {
  constexpr int kPerWord = 4 / sizeof(T);
  if (count == kWords * kPerWord && is_aligned(data, alignof(Words<kWords>))) {
    return *reinterpret_cast<const Words<kWords>*>(data);
  }
  Words<kWords> out{};
#pragma unroll
  for (int i = 0; i < kWords * kPerWord; ++i) {
    const uint32_t bits = i < count ? reinterpret_cast<const Bits<sizeof(T)>*>(data)[i] : 0;
    out.words[i / kPerWord] |= bits << (i % kPerWord * 8 * sizeof(T));
  }
  return out;
}

template <int kWords, typename T>
FP4_DEVICE void store_words(T* data, const Words<kWords>& in, int count) {
  constexpr int kPerWord = 4 / sizeof(T);
  if (count == kWords * kPerWord && is_aligned(data, alignof(Words<kWords>))) {
    // With plain assignments the compiler merges this branch with the next, and splits the store.
    const uint32_t* w = in.words;
    if constexpr (kWords == 1) __stwb(reinterpret_cast<uint32_t*>(data), w[0]);
    if constexpr (kWords == 2) __stwb(reinterpret_cast<uint2*>(data), make_uint2(w[0], w[1]));
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i, w += 4) {
      __stwb(reinterpret_cast<uint4*>(data) + i, make_uint4(w[0], w[1], w[2], w[3]));
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kWords * kPerWord; ++i) {
    const uint32_t bits = in.words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(T));
    if (i < count) reinterpret_cast<Bits<sizeof(T)>*>(data)[i] = Bits<sizeof(T)>(bits);
  }
}

// Stores the first `count` bytes of each of the first `height` rows. A full patch needs only one check.
FP4_DEVICE void store_rows(uint8_t* data, int64_t stride, const Words<2> (&rows)[kChunk], int height,
                           int count) {
  if (height == kChunk && count == kChunk && is_aligned(data, kChunk) && stride % kChunk == 0) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i, data += stride) {
      __stwb(reinterpret_cast<uint2*>(data), make_uint2(rows[i].words[0], rows[i].words[1]));
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < height) store_words(data + i * stride, rows[i], count);
  }
}

// A chunk as it is stored, and as it is computed on.
template <typename T>
using Chunk = Words<kChunk * sizeof(T) / 4>;

struct Values {
  float values[kChunk];

  FP4_DEVICE float& operator[](int i) { return values[i]; }
  FP4_DEVICE float operator[](int i) const { return values[i]; }
};

template <typename T, int kWords>
FP4_DEVICE float element_of(const Words<kWords>& chunk, int i) {
  if constexpr (std::is_same_v<T, float>) {
    return from_bits(chunk.words[i]);
  } else if constexpr (std::is_same_v<T, bf16>) {
    return from_bits(i % 2 ? chunk.words[i / 2] & 0xFFFF0000u : chunk.words[i / 2] << 16);
  } else {
    const __half2 pair = bit_cast<__half2>(chunk.words[i / 2]);
    return i % 2 ? __high2float(pair) : __low2float(pair);
  }
}

template <typename T>
FP4_DEVICE float value_of(uint32_t bits) {
  return element_of<T>(Words<1>{{bits}}, 0);
}

template <typename T, int kWords>
FP4_DEVICE Values unpack(const Words<kWords>& chunk) {
  Values out;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) out[i] = element_of<T>(chunk, i);
  return out;
}

// The hardware rounds as float_to_bf16 and float_to_f16 do; only a NaN's payload differs.
template <typename T>
FP4_DEVICE Chunk<T> pack(const Values& in) {
  Chunk<T> out;
#pragma unroll
  for (int i = 0; i < int(sizeof out / 4); ++i) {
    if constexpr (std::is_same_v<T, float>) {
      out.words[i] = to_bits(in[i]);
    } else if constexpr (std::is_same_v<T, bf16>) {
      out.words[i] = bit_cast<uint32_t>(__floats2bfloat162_rn(in[2 * i], in[2 * i + 1]));
    } else {
      out.words[i] = bit_cast<uint32_t>(__floats2half2_rn(in[2 * i], in[2 * i + 1]));
    }
  }
  return out;
}

template <typename To, typename From>
FP4_DEVICE Chunk<To> convert(const Chunk<From>& in) {
  if constexpr (std::is_same_v<To, From>) {
    return in;
  } else {
    return pack<To>(unpack<From>(in));
  }
}

template <typename T>
FP4_DEVICE Chunk<T> load_chunk(const T* data, int count) {
  return load_words<sizeof(Chunk<T>) / 4>(data, count);
}

// A chunk whose dtype is known at run time. Fetching and unpacking are separate so that the loads of
// several can be in flight together.
FP4_DEVICE Chunk<float> fetch(Input in, int64_t index, int count) {
  if (in.dtype == DType::f32) return load_chunk(static_cast<const float*>(in.data) + index, count);
  const Words<4> half = load_words<4>(static_cast<const uint16_t*>(in.data) + index, count);
  return {{half.words[0], half.words[1], half.words[2], half.words[3]}};
}

FP4_DEVICE Values unpack(const Chunk<float>& fetched, DType dtype) {
  if (dtype == DType::bf16) return unpack<bf16>(fetched);
  return dtype == DType::f16 ? unpack<f16>(fetched) : unpack<float>(fetched);
}

FP4_DEVICE Values load_values(Input in, int64_t index, int count) {
  return unpack(fetch(in, index, count), in.dtype);
}

FP4_DEVICE float value_of(uint32_t bits, DType dtype) {
  if (dtype == DType::bf16) return value_of<bf16>(bits);
  return dtype == DType::f16 ? value_of<f16>(bits) : value_of<float>(bits);
}

FP4_DEVICE float load_value(Input in, int64_t index) {
  if (in.dtype == DType::f32) return static_cast<const float*>(in.data)[index];
  return value_of(static_cast<const uint16_t*>(in.data)[index], in.dtype);
}

FP4_DEVICE void store_values(Output out, int64_t index, const Values& in, int count) {
  if (out.dtype == DType::f32)
    return store_words(static_cast<float*>(out.data) + index, pack<float>(in), count);
  const Words<4> half = out.dtype == DType::bf16 ? pack<bf16>(in) : pack<f16>(in);
  store_words(static_cast<uint16_t*>(out.data) + index, half, count);
}

// Factors `first` to `first + 7`, with ones from `end` on.
FP4_DEVICE Values load_factors(Factors factors, int64_t first, int64_t end) {
  Values out{{1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f, 1.f}};
  if (!factors.data) return out;
  const float* from = factors.data + first * factors.stride;
  if (factors.stride == 1 && first + kChunk <= end && is_aligned(from, 16)) {
    return unpack<float>(Chunk<float>(*reinterpret_cast<const Chunk<float>*>(from)));
  }
  const int count = count_before(end, first);
#pragma unroll
  for (int i = 0; i < kChunk; ++i, from += factors.stride) {
    if (i < count) out[i] = *from;
  }
  return out;
}

}  // namespace fp4::gpu
