#include "onednn.h"

#include <dlfcn.h>
#include <omp.h>

#include <stdexcept>
#include <string>

#include "threads.h"

namespace fp4::cpu {
namespace {

template <typename Function>
void find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(library ? dlsym(library, name) : nullptr);
  if (!function) throw std::runtime_error(std::string("oneDNN did not load: ") + dlerror());
}

template <typename Function, typename... Arguments>
void call(Function gemm, Arguments... arguments) {
  const int callers_threads = omp_get_max_threads();
  omp_set_num_threads(thread_count());
  const int status = gemm(arguments...);
  omp_set_num_threads(callers_threads);
  if (status) throw std::runtime_error("oneDNN's GEMM failed with status " + std::to_string(status) + ".");
}

// Values of dnnl_cpu_isa_t. A later set includes the bits of those before it.
constexpr unsigned kAvx2 = 0x7, kAvx512Core = 0x27, kAvx512CoreVnni = 0x67;

}  // namespace

OneDnn::OneDnn(const char* path) {
  if (!*path) return;
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  find(library, "dnnl_sgemm", float_gemm_);
  // The library is asked, and not the CPU, because ONEDNN_MAX_CPU_ISA can hold it back.
  unsigned (*effective_isa)();
  find(library, "dnnl_get_effective_cpu_isa", effective_isa);
  const auto has = [&](unsigned set) { return (effective_isa() & set) == set; };
  is_avx2_ = has(kAvx2) && !has(kAvx512Core);
  // Without VNNI oneDNN adds pairs of int8 products in 16 bits, which saturates.
  if (has(kAvx512CoreVnni)) find(library, "dnnl_gemm_s8s8s32", integer_gemm_);
}

void OneDnn::multiply(const float* a, int64_t a_stride, bool a_transposed, const float* b, int64_t b_stride,
                      bool b_transposed, int64_t m, int64_t n, int64_t depth, float* out) const {
  call(float_gemm_, a_transposed ? 'T' : 'N', b_transposed ? 'N' : 'T', m, n, depth, 1.f, a, a_stride, b,
       b_stride, 0.f, out, n);
}

void OneDnn::multiply(const int8_t* a, const int8_t* b, int64_t m, int64_t n, int64_t depth,
                      int32_t* out) const {
  const int32_t no_offset = 0;
  if (m == 0 || n == 0) return;
  call(integer_gemm_, 'N', 'T', 'F', m, n, depth, 1.f, a, depth, 0, b, depth, 0, 0.f, out, n, &no_offset);
}

}  // namespace fp4::cpu
