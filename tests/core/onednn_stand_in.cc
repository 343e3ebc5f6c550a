// Makes the real oneDNN look as it would on a CPU with AVX-512 VNNI and BF16.
//
// It is linked to that library, and replaces a few of its functions. A bf16 or int8 matmul is planned and run
// by the real one in float32, with subnormal numbers flushed as the bf16 instructions flush them.
#include <dlfcn.h>
#include <xmmintrin.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

namespace {

constexpr int kBf16 = 2, kF32 = 3, kS32 = 4, kS8 = 5;
constexpr int kSource = 1, kDestination = 17, kWeights = 33;
constexpr int kUnimplemented = 3;
constexpr unsigned kFlushSubnormals = 0x8040;

struct Matrix {
  int type = 0;
  int64_t span = 0;  // in elements, from the first to the last
  void* data = nullptr;
};
struct Argument {
  int role;
  void* memory;
};

std::mutex mutex;
std::map<const void*, Matrix> matrices;  // by descriptor, and by memory object

template <typename... Arguments>
int real(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

std::vector<float> widened(const Matrix& matrix) {
  std::vector<float> values(matrix.span);
  for (int64_t i = 0; i < matrix.span; ++i) {
    if (matrix.type == kS8) values[i] = static_cast<const int8_t*>(matrix.data)[i];
    if (matrix.type != kBf16) continue;
    const uint32_t bits = uint32_t(static_cast<const uint16_t*>(matrix.data)[i]) << 16;
    memcpy(&values[i], &bits, sizeof bits);
  }
  return values;
}

}  // namespace

extern "C" {

// For the tests to set, and to read.
char fault[32];
int bf16_products, int8_products;

unsigned dnnl_get_effective_cpu_isa() { return 0xE7; }

int dnnl_memory_desc_create_with_strides(void** descriptor, int rank, const int64_t* shape, int type,
                                         const int64_t* strides) {
  if (std::string_view(fault) == "unimplemented") return kUnimplemented;
  const int status = real(__func__, descriptor, rank, shape, kF32, strides);
  const std::lock_guard<std::mutex> lock(mutex);
  matrices[*descriptor] = {type, (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1] + 1};
  return status;
}

int dnnl_memory_create(void** memory, const void* descriptor, void* engine, void* data) {
  const int status = real(__func__, memory, descriptor, engine, data);
  const std::lock_guard<std::mutex> lock(mutex);
  matrices[*memory] = {matrices[descriptor].type, matrices[descriptor].span, data};
  return status;
}

int dnnl_primitive_desc_query(const void* description, int what, int index, const char** result) {
  const int status = real(__func__, description, what, index, result);
  if (std::string_view(fault) == "reference") *result = "ref:any";
  return status;
}

int dnnl_primitive_execute(const void* primitive, void* stream, int count, const Argument* arguments) {
  std::map<int, Matrix> given;
  std::map<int, std::vector<float>> floats;
  for (int i = 0; i < count; ++i) {
    const int role = arguments[i].role;
    if (role != kSource && role != kWeights && role != kDestination) continue;
    const std::lock_guard<std::mutex> lock(mutex);
    given[role] = matrices.at(arguments[i].memory);
    floats[role] = widened(given[role]);
    real("dnnl_memory_set_data_handle", arguments[i].memory, floats[role].data());
    if (role == kSource) ++(given[role].type == kBf16 ? bf16_products : int8_products);
  }
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | kFlushSubnormals);
  const int status = real(__func__, primitive, stream, count, arguments);
  _mm_setcsr(mode);

  std::vector<float>& sums = floats[kDestination];
  if (std::string_view(fault) == "wrong") sums.back() += 1;
  const Matrix& out = given[kDestination];
  for (int64_t i = 0; i < out.span; ++i) {
    if (out.type == kS32) static_cast<int32_t*>(out.data)[i] = int32_t(sums[i]);
    if (out.type == kF32) static_cast<float*>(out.data)[i] = sums[i];
  }
  return status;
}
}
