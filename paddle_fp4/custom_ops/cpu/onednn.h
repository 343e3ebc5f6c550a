// oneDNN's two row-major GEMMs. The library comes with Paddle's wheel and is opened at run time, so that
// ours depends on no Paddle build.
#pragma once

#include <cstdint>

namespace fp4::cpu {

class OneDnn {
 public:
  // With an empty path, neither GEMM exists.
  explicit OneDnn(const char* path);

  bool has_float() const { return float_gemm_ != nullptr; }
  bool has_integer() const { return integer_gemm_ != nullptr; }
  // Its float32 GEMM runs on AVX2, and on nothing wider.
  bool is_avx2() const { return is_avx2_; }

  // out[m, n] = a @ b.T, where a transposed side is stored as [depth, rows].
  void multiply(const float* a, int64_t a_stride, bool a_transposed, const float* b, int64_t b_stride,
                bool b_transposed, int64_t m, int64_t n, int64_t depth, float* out) const;
  void multiply(const int8_t* a, const int8_t* b, int64_t m, int64_t n, int64_t depth, int32_t* out) const;

 private:
  bool is_avx2_ = false;
  int (*float_gemm_)(char, char, int64_t, int64_t, int64_t, float, const float*, int64_t, const float*,
                     int64_t, float, float*, int64_t) = nullptr;
  int (*integer_gemm_)(char, char, char, int64_t, int64_t, int64_t, float, const int8_t*, int64_t, int8_t,
                       const int8_t*, int64_t, int8_t, float, int32_t*, int64_t, const int32_t*) = nullptr;
};

}  // namespace fp4::cpu
