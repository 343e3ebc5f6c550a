#include "rows.h"

#include <omp.h>

#include <cstdlib>

#include "functions.h"

namespace fp4::cpu {
namespace {

template <typename From, typename To, typename Convert>
void convert(const From* __restrict from, To* __restrict to, int64_t count, Convert convert_one) {
  for (int64_t i = 0; i < count; ++i) to[i] = convert_one(from[i]);
}

void round_to(DType dtype, float* values, int64_t count) {
  if (dtype == DType::f32) return;
  uint16_t narrow[kRun];
  store(values, count, {narrow, dtype}, 0);
  load({narrow, dtype}, 0, count, values);
}

// `col` counts within the gate's half if `gate`, else within the up half.
void read_swiglu_backward(const Source& s, int64_t row, int64_t col, int64_t count, bool gate, float* to) {
  float gates[kRun], ups[kRun];
  load({s.data, s.dtype}, row * s.stored_cols + col, count, to);
  load({s.saved, s.dtype}, row * s.cols + col, count, gates);
  if (gate) {
    load({s.saved, s.dtype}, row * s.cols + s.stored_cols + col, count, ups);
    for (int64_t i = 0; i < count; ++i) to[i] = to[i] * ups[i] * silu_slope(gates[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] *= silu(gates[i]);
  }
}

void read_run(const Source& s, int64_t row, int64_t col, int64_t count, float* __restrict to) {
  const Input data{s.data, s.dtype};
  const int64_t offset = row * s.stored_cols + col;
  float other[kRun];
  switch (s.transform) {
    case Transform::none:
      return load(data, offset, count, to);
    case Transform::hadamard: {
      const int64_t stored = std::clamp<int64_t>(s.stored_cols - col, 0, count);
      load(data, offset, stored, to);
      std::fill(to + stored, to + count, 0.f);
      for (int64_t i = 0; i < count; i += 16) hadamard16(to + i, s.signs);
      return;
    }
    case Transform::gelu:
      load(data, offset, count, to);
      for (int64_t i = 0; i < count; ++i) to[i] = gelu(to[i]);
      break;
    case Transform::swiglu:
      load(data, offset, count, to);
      load(data, offset + s.cols, count, other);
      for (int64_t i = 0; i < count; ++i) to[i] = silu(to[i]) * other[i];
      break;
    case Transform::gelu_backward:
      load(data, offset, count, to);
      load({s.saved, s.dtype}, offset, count, other);
      for (int64_t i = 0; i < count; ++i) to[i] *= gelu_slope(other[i]);
      break;
    case Transform::swiglu_backward: {
      const int64_t gates = std::clamp<int64_t>(s.stored_cols - col, 0, count);
      if (gates > 0) read_swiglu_backward(s, row, col, gates, true, to);
      if (gates < count)
        read_swiglu_backward(s, row, col + gates - s.stored_cols, count - gates, false, to + gates);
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
      return convert(bytes, to, count, [](uint8_t x) { return decode(minifloat(Format::e4m3), x); });
    case DType::e5m2:
      return convert(bytes, to, count, [](uint8_t x) { return decode(minifloat(Format::e5m2), x); });
    default:
      std::copy_n(reinterpret_cast<const float*>(bytes), count, to);
  }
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
      return convert(from, bytes, count, [](float x) { return encode(minifloat(Format::e4m3), x); });
    case DType::e5m2:
      return convert(from, bytes, count, [](float x) { return encode(minifloat(Format::e5m2), x); });
    default:
      std::copy_n(from, count, reinterpret_cast<float*>(bytes));
  }
}

void read_source(const Source& source, int64_t row, int64_t col, int64_t count, float* to) {
  for (int64_t done = 0; done < count; done += kRun) {
    read_run(source, row, col + done, std::min(kRun, count - done), to + done);
  }
}

int thread_count() {
  static const int count = [] {
    const char* text = std::getenv("OMP_NUM_THREADS");
    return text && std::atoi(text) > 0 ? std::atoi(text) : omp_get_max_threads();
  }();
  return count;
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
  float terms[kRun];
  load(other, offset, count, terms);
  for (int64_t i = 0; i < count; ++i) values[i] += terms[i];
}

}  // namespace fp4::cpu
