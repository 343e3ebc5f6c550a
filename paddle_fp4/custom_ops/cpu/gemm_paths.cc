#include "gemm_paths.h"

#include <stdexcept>

#include "rounding.h"

namespace fp4::cpu {
namespace {

// The self-test's product. No size is a multiple of a kernel's tile.
constexpr int64_t kRows = 37, kCols = 83, kDepth = 165;
constexpr int64_t kPaddedDepth = round_up(kDepth, kOperandAlignment);

// Integers of up to 127, which both types hold. Their products overflow 16-bit pairs, and their sums need
// more bits than bf16 has, but are exact in float32 in any order.
std::vector<float> test_values(int64_t count, uint32_t seed) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = float(int32_t(scramble(seed + i) % 255) - 127);
  return values;
}

template <typename Element, typename Sum, typename Narrow>
std::vector<float> narrow_product(const Matmul& matmul, const std::vector<float>& a,
                                  const std::vector<float>& b, Narrow narrow) {
  std::vector<Element> narrow_a, narrow_b;
  for (const float value : a) narrow_a.push_back(narrow(value));
  for (const float value : b) narrow_b.push_back(narrow(value));
  std::vector<Sum> sums(kRows * kCols);
  matmul.run(narrow_a.data(), narrow_b.data(), sums.data());
  return {sums.begin(), sums.end()};
}

// In plain loops, so that it starts no threads and shares no fault with the library.
std::vector<float> float32_product(const std::vector<float>& a, Side a_side, const std::vector<float>& b,
                                   Side b_side) {
  const auto index = [](Side side, int64_t row, int64_t k) {
    return side.transposed ? k * side.stride + row : row * side.stride + k;
  };
  std::vector<float> sums(kRows * kCols, 0.f);
  for (int64_t i = 0; i < kRows; ++i) {
    for (int64_t j = 0; j < kCols; ++j) {
      for (int64_t k = 0; k < kDepth; ++k)
        sums[i * kCols + j] += a[index(a_side, i, k)] * b[index(b_side, j, k)];
    }
  }
  return sums;
}

// Throws, with the reason, unless the primitive is a fast one and gives the right result.
void self_test(const OneDnn& onednn, Matmul::Type type, bool a_transposed, bool b_transposed) {
  const Side a_side{kRows, a_transposed ? kRows : kPaddedDepth, a_transposed};
  const Side b_side{kCols, b_transposed ? kCols : kPaddedDepth, b_transposed};
  const Matmul matmul(onednn, type, a_side, b_side, kDepth, 1);
  if (const std::string name = matmul.implementation(); name.rfind("ref", 0) == 0)
    throw std::runtime_error("it has only the slow reference kernel, " + name);
  const std::vector<float> a = test_values(kRows * kPaddedDepth, 0),
                           b = test_values(kCols * kPaddedDepth, 1 << 20);
  const std::vector<float> found =
      type == Matmul::Type::bf16
          ? narrow_product<uint16_t, float>(matmul, a, b, [](float x) { return float_to_bf16(x); })
          : narrow_product<int8_t, int32_t>(matmul, a, b, [](float x) { return int8_t(x); });
  if (found != float32_product(a, a_side, b, b_side))
    throw std::runtime_error("its self-test differs from the float32 result");
}

}  // namespace

GemmPaths::GemmPaths(const char* onednn_path) : onednn(onednn_path) {
  // Without VNNI, oneDNN's int8 GEMM adds pairs of products in 16 bits, which saturates.
  if (onednn.uses(OneDnn::kAvx512Vnni)) {
    try {
      self_test(onednn, Matmul::Type::int8, false, false);
      int8 = Int8Gemm::onednn;
    } catch (const std::runtime_error& error) {
      int8 = Int8Gemm::avx2;
      warnings.push_back(std::string("oneDNN's int8 matmul is not used: ") + error.what() +
                         ". The slower AVX2 GEMM takes its place.");
    }
  } else if (onednn.uses(OneDnn::kAvx2) && !onednn.uses(OneDnn::kAvx512)) {
    int8 = Int8Gemm::avx2;
  }
  if (onednn.uses(OneDnn::kAvx512Bf16)) {
    try {
      for (const bool a_transposed : {false, true}) {
        for (const bool b_transposed : {false, true})
          self_test(onednn, Matmul::Type::bf16, a_transposed, b_transposed);
      }
      bf16 = true;
    } catch (const std::runtime_error& error) {
      warnings.push_back(std::string("oneDNN's bf16 matmul is not used: ") + error.what() +
                         ". The slower float32 GEMM takes its place.");
    }
  }
}

std::string GemmPaths::describe() const {
  if (!onednn.is_loaded()) return "plain-loop GEMM (no oneDNN)";
  const std::string floats = bf16 ? "bf16 and float32" : "float32";
  if (int8 == Int8Gemm::onednn) return (bf16 ? "oneDNN GEMM in int8, " : "oneDNN GEMM in int8 and ") + floats;
  return (int8 == Int8Gemm::avx2 ? "AVX2 GEMM in int8, oneDNN GEMM in " : "oneDNN GEMM in ") + floats;
}

}  // namespace fp4::cpu
