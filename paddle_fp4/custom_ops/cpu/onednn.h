// oneDNN's GEMMs. The library comes with Paddle's wheel and is opened at run time, so that ours depends on no
// Paddle build.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace fp4::cpu {

// One side of a product: [rows, depth], or [depth, rows] if transposed.
struct Side {
  int64_t rows, stride;
  bool transposed;
};

class OneDnn {
 public:
  // The values of dnnl_cpu_isa_t. A later set includes the bits of those before it.
  enum Isa : unsigned { kAvx2 = 0x7, kAvx512 = 0x27, kAvx512Vnni = 0x67, kAvx512Bf16 = 0xE7 };

  // With an empty path, nothing is loaded.
  explicit OneDnn(const char* path);
  ~OneDnn();

  bool is_loaded() const { return library_ != nullptr; }
  // The library is asked, and not the CPU, because ONEDNN_MAX_CPU_ISA can hold it back.
  bool uses(Isa isa) const { return (isa_ & isa) == isa; }

  // out[a.rows, b.rows] = a @ b.T. In float32 this call is as fast as the matmul primitive.
  void sgemm(const float* a, Side a_side, const float* b, Side b_side, int64_t depth, float* out) const;

 private:
  friend class Matmul;
  struct Library;

  std::unique_ptr<Library> library_;
  unsigned isa_ = 0;
};

// oneDNN's matmul primitive for one shape. The library compiles code for each new shape, and caches it.
class Matmul {
 public:
  enum class Type { bf16, int8 };  // with float32 sums, and int32 sums

  Matmul(const OneDnn& onednn, Type type, Side a, Side b, int64_t depth, int threads);

  // The name that oneDNN gives its choice of kernel, such as "brg_matmul:avx512_core_bf16".
  std::string implementation() const;
  // out[a.rows, b.rows] = a @ b.T
  void run(const void* a, const void* b, void* out) const;

 private:
  using Handle = std::unique_ptr<void, int (*)(void*)>;

  Handle describe_matrix(int data_type, int64_t rows, int64_t cols, int64_t stride, bool column_major) const;

  const OneDnn::Library& library_;
  const int threads_;
  Handle a_, b_, out_;  // memory descriptors
  Handle description_, primitive_;
};

}  // namespace fp4::cpu
