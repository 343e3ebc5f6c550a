#include "rows.h"

#include "bytes.h"
#include "functions.h"
#include "vectors.h"

namespace fp4::cpu {
namespace {

template <typename From, typename To, typename Convert>
void convert(const From* __restrict from, To* __restrict to, int64_t count, Convert convert_one) {
  for (int64_t i = 0; i < count; ++i) to[i] = convert_one(from[i]);
}

// At these sizes libc's memcpy uses `rep movsb`, which is slow on memory that is not in the cache.
void copy_floats(const float* from, int64_t count, float* to) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    store_vector(load_vector<Float4>(from + i), to + i);
    store_vector(load_vector<Float4>(from + i + 4), to + i + 4);
    asm("" ::: "memory");  // or the compiler makes a memcpy of the loop
  }
  for (; i < count; ++i) to[i] = from[i];
}

void round_to(DType dtype, float* values, int64_t count) {
  if (dtype == DType::f32) return;
  uint16_t narrow[kRun];
  store(values, count, {narrow, dtype}, 0);
  load({narrow, dtype}, 0, count, values);
}

// Turns a run of swiglu's output gradient into that of the gate, or with no `up` into that of the up half.
void swiglu_backward(Input gate, Input up, int64_t offset, int64_t count, float* __restrict values) {
  float gates[kRun], ups[kRun];
  load(gate, offset, count, gates);
  if (up.data) {
    load(up, offset, count, ups);
    for (int64_t i = 0; i < count; ++i) values[i] = values[i] * ups[i] * silu_slope(gates[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) values[i] *= silu(gates[i]);
  }
}

// hadamard16 on each 16 values, with the same arithmetic, four values at a time.
void hadamard_run(float* values, int64_t count, uint32_t signs) {
  using Int4 [[maybe_unused]] = int32_t __attribute__((vector_size(16)));
  Float4 factors[4];
  for (int i = 0; i < 16; ++i) factors[i / 4][i % 4] = (signs >> i) & 1 ? -0.25f : 0.25f;
  for (int64_t first = 0; first < count; first += 16) {
    Float4 v[4];
    for (int i = 0; i < 4; ++i) {
      v[i] = load_vector<Float4>(values + first + 4 * i) * factors[i];
      v[i] = FP4_SHUFFLE(Int4, v[i], v[i], 1, 0, 3, 2) + v[i] * Float4{1.f, -1.f, 1.f, -1.f};
      v[i] = FP4_SHUFFLE(Int4, v[i], v[i], 2, 3, 0, 1) + v[i] * Float4{1.f, 1.f, -1.f, -1.f};
    }
    const Float4 low_sum = v[0] + v[1], low_difference = v[0] - v[1];
    const Float4 high_sum = v[2] + v[3], high_difference = v[2] - v[3];
    store_vector(low_sum + high_sum, values + first);
    store_vector(low_difference + high_difference, values + first + 4);
    store_vector(low_sum - high_sum, values + first + 8);
    store_vector(low_difference - high_difference, values + first + 12);
  }
}

Input shifted(Input input, int64_t elements) {
  return {static_cast<const char*>(input.data) + elements * size_of(input.dtype), input.dtype};
}

void read_run(const Source& s, int64_t row, int64_t col, int64_t count, float* __restrict to) {
  const Input data{s.data, s.dtype}, saved{s.saved, s.dtype}, up{s.up, s.dtype};
  const int64_t offset = row * s.stored_cols + col;
  float other[kRun];
  switch (s.transform) {
    case Transform::none:
      return load(data, offset, count, to);
    case Transform::hadamard: {
      const int64_t stored = std::clamp<int64_t>(s.stored_cols - col, 0, count);
      load(data, offset, stored, to);
      multiply(to, stored, s.factors, col);
      std::fill(to + stored, to + count, 0.f);
      return hadamard_run(to, count, s.signs);
    }
    case Transform::gelu:
      load(data, offset, count, to);
      for (int64_t i = 0; i < count; ++i) to[i] = gelu(to[i]);
      break;
    case Transform::swiglu:
      load(data, offset, count, to);
      load(s.up ? up : shifted(data, s.cols), offset, count, other);
      for (int64_t i = 0; i < count; ++i) to[i] = silu(to[i]) * other[i];
      break;
    case Transform::gelu_backward:
      load(data, offset, count, to);
      load(saved, offset, count, other);
      for (int64_t i = 0; i < count; ++i) to[i] *= gelu_slope(other[i]);
      break;
    case Transform::gate_backward:
    case Transform::up_backward:
      load(data, offset, count, to);
      swiglu_backward(saved, s.transform == Transform::gate_backward ? up : Input{}, offset, count, to);
      break;
    case Transform::swiglu_backward: {
      const int64_t half = s.stored_cols, gates = std::clamp<int64_t>(half - col, 0, count);
      const int64_t up_col = col + gates - half;
      if (gates > 0) {
        load(data, offset, gates, to);
        swiglu_backward(saved, shifted(saved, half), row * s.cols + col, gates, to);
      }
      if (gates < count) {
        load(data, row * half + up_col, count - gates, to + gates);
        swiglu_backward(saved, {}, row * s.cols + up_col, count - gates, to + gates);
      }
    }
  }
  round_to(s.dtype, to, count);
}

}  // namespace

void load(Input from, int64_t offset, int64_t count, float* to) {
  const auto* bytes = static_cast<const uint8_t*>(from.data) + offset * size_of(from.dtype);
  const auto* halves = reinterpret_cast<const uint16_t*>(bytes);
  switch (from.dtype) {
    case DType::bf16:
      return convert(halves, to, count, [](uint16_t x) { return bf16_to_float(x); });
    case DType::f16:
      return convert(halves, to, count, [](uint16_t x) { return f16_to_float(x); });
    case DType::e4m3:
      return decode_fp8<Format::e4m3>(bytes, count, to);
    case DType::e5m2:
      return decode_fp8<Format::e5m2>(bytes, count, to);
    default:
      copy_floats(reinterpret_cast<const float*>(bytes), count, to);
  }
}

const float* view(Input from, int64_t offset, int64_t count, float* room) {
  if (from.dtype == DType::f32) return static_cast<const float*>(from.data) + offset;
  load(from, offset, count, room);
  return room;
}

void store(const float* from, int64_t count, Output to, int64_t offset) {
  auto* bytes = static_cast<uint8_t*>(to.data) + offset * size_of(to.dtype);
  auto* halves = reinterpret_cast<uint16_t*>(bytes);
  switch (to.dtype) {
    case DType::bf16:
      return convert(from, halves, count, [](float x) { return float_to_bf16(x); });
    case DType::f16:
      return convert(from, halves, count, [](float x) { return float_to_f16(x); });
    case DType::e4m3:
      return convert(from, bytes, count, [](float x) { return encode_nearest(minifloat(Format::e4m3), x); });
    case DType::e5m2:
      return convert(from, bytes, count, [](float x) { return encode_nearest(minifloat(Format::e5m2), x); });
    default:
      copy_floats(from, count, reinterpret_cast<float*>(bytes));
  }
}

void read_source(const Source& source, int64_t row, int64_t col, int64_t count, float* to) {
  for (int64_t done = 0; done < count; done += kRun) {
    read_run(source, row, col + done, std::min(kRun, count - done), to + done);
  }
}

const float* view_source(const Source& source, int64_t row, int64_t col, int64_t count, float* room) {
  if (source.transform == Transform::none)
    return view({source.data, source.dtype}, row * source.stored_cols + col, count, room);
  read_source(source, row, col, count, room);
  return room;
}

void multiply(float* values, int64_t count, float factor) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

void multiply(float* __restrict values, int64_t count, Factors factors, int64_t offset) {
  if (!factors.data) return;
  if (factors.stride == 0) return multiply(values, count, factors.data[0]);
  for (int64_t i = 0; i < count; ++i) values[i] *= factors.data[offset + i];
}

void add(float* __restrict values, int64_t count, Input other, int64_t offset) {
  if (!other.data) return;
  alignas(64) float room[kRun];
  const float* terms = view(other, offset, count, room);
  for (int64_t i = 0; i < count; ++i) values[i] += terms[i];
}

}  // namespace fp4::cpu
