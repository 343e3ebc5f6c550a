#include "onednn.h"

#include <dlfcn.h>
#include <omp.h>

#include <stdexcept>

#include "threads.h"
#include "workspace.h"

namespace fp4::cpu {
namespace {

// Paddle's wheel lacks oneDNN's headers, so the constants and functions of its C API, version 3, are here.
constexpr int kCpuEngine = 1, kInOrderStream = 1;
constexpr int kBf16 = 2, kF32 = 3, kS32 = 4, kS8 = 5;
constexpr int kSourceArgument = 1, kDestinationArgument = 17, kWeightsArgument = 33, kScratchpadArgument = 80;
constexpr int kQueryImplementation = 8, kQueryScratchpad = 136;
constexpr int kUserScratchpad = 1, kStrictMath = 0;
constexpr int kMaxDimensions = 12;

struct Argument {
  int role;
  void* memory;
};

// A function of the library. A missing one is an error only when it is used.
template <typename Result, typename... Parameters>
class Function {
 public:
  using Pointer = Result (*)(Parameters...);

  Function(void* library, const char* name)
      : name_(name), pointer_(reinterpret_cast<Pointer>(dlsym(library, name))) {}

  Pointer pointer() const {
    if (!pointer_) throw std::runtime_error(std::string("oneDNN has no function ") + name_);
    return pointer_;
  }
  Result operator()(Parameters... arguments) const { return pointer()(arguments...); }
  // For a function that returns a status.
  void checked(Parameters... arguments) const {
    if (const int status = pointer()(arguments...))
      throw std::runtime_error(std::string("oneDNN's ") + name_ + " failed with status " +
                               std::to_string(status));
  }

 private:
  const char* name_;
  Pointer pointer_;
};

// oneDNN takes its number of threads from OpenMP, both as it plans a product and as it runs one.
class ScopedThreads {
 public:
  explicit ScopedThreads(int threads) { omp_set_num_threads(threads); }
  ~ScopedThreads() { omp_set_num_threads(callers_threads_); }

 private:
  const int callers_threads_ = omp_get_max_threads();
};

using Handle = std::unique_ptr<void, int (*)(void*)>;

// Makes an object of the library, whose functions return one through their first argument.
template <typename Create, typename... Arguments>
Handle make(const Create& create, const Function<int, void*>& destroy, Arguments... arguments) {
  const auto deleter = destroy.pointer();
  void* object = nullptr;
  create.checked(&object, arguments...);
  return {object, deleter};
}

}  // namespace

struct OneDnn::Library {
  void* const handle;
  void* engine = nullptr;  // never destroyed: the library is never closed

#define FP4_DNNL(name, ...) \
  const Function<__VA_ARGS__> name { handle, "dnnl_" #name }
  FP4_DNNL(get_effective_cpu_isa, unsigned);
  FP4_DNNL(sgemm, int, char, char, int64_t, int64_t, int64_t, float, const float*, int64_t, const float*,
           int64_t, float, float*, int64_t);
  FP4_DNNL(engine_create, int, void**, int, size_t);
  FP4_DNNL(stream_create, int, void**, void*, unsigned);
  FP4_DNNL(stream_wait, int, void*);
  FP4_DNNL(stream_destroy, int, void*);
  FP4_DNNL(memory_desc_create_with_strides, int, void**, int, const int64_t*, int, const int64_t*);
  FP4_DNNL(memory_desc_get_size, size_t, const void*);
  FP4_DNNL(memory_desc_destroy, int, void*);
  FP4_DNNL(memory_create, int, void**, const void*, void*, void*);
  FP4_DNNL(memory_destroy, int, void*);
  FP4_DNNL(primitive_attr_create, int, void**);
  FP4_DNNL(primitive_attr_set_scratchpad_mode, int, void*, int);
  FP4_DNNL(primitive_attr_set_fpmath_mode, int, void*, int);
  FP4_DNNL(primitive_attr_destroy, int, void*);
  FP4_DNNL(matmul_primitive_desc_create, int, void**, void*, const void*, const void*, const void*,
           const void*, const void*);
  FP4_DNNL(primitive_desc_query, int, const void*, int, int, void*);
  FP4_DNNL(primitive_desc_query_md, const void*, const void*, int, int);
  FP4_DNNL(primitive_desc_destroy, int, void*);
  FP4_DNNL(primitive_create, int, void**, const void*);
  FP4_DNNL(primitive_execute, int, const void*, void*, int, const Argument*);
  FP4_DNNL(primitive_destroy, int, void*);
#undef FP4_DNNL
};

OneDnn::OneDnn(const char* path) {
  if (!*path) return;
  void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw std::runtime_error(std::string("oneDNN did not load: ") + dlerror());
  library_.reset(new Library{handle});
  isa_ = library_->get_effective_cpu_isa();
  library_->engine_create.checked(&library_->engine, kCpuEngine, 0);
}

OneDnn::~OneDnn() = default;

void OneDnn::sgemm(const float* a, Side a_side, const float* b, Side b_side, int64_t depth,
                   float* out) const {
  const ScopedThreads threads(thread_count());
  library_->sgemm.checked(a_side.transposed ? 'T' : 'N', b_side.transposed ? 'N' : 'T', a_side.rows,
                          b_side.rows, depth, 1.f, a, a_side.stride, b, b_side.stride, 0.f, out, b_side.rows);
}

Matmul::Matmul(const OneDnn& onednn, Type type, Side a, Side b, int64_t depth, int threads)
    : library_(*onednn.library_),
      threads_(threads),
      a_(describe_matrix(type == Type::bf16 ? kBf16 : kS8, a.rows, depth, a.stride, a.transposed)),
      b_(describe_matrix(type == Type::bf16 ? kBf16 : kS8, depth, b.rows, b.stride, !b.transposed)),
      out_(describe_matrix(type == Type::bf16 ? kF32 : kS32, a.rows, b.rows, b.rows, false)),
      description_(nullptr, nullptr),
      primitive_(nullptr, nullptr) {
  const ScopedThreads scoped(threads_);
  const Handle attributes = make(library_.primitive_attr_create, library_.primitive_attr_destroy);
  library_.primitive_attr_set_scratchpad_mode.checked(attributes.get(), kUserScratchpad);
  library_.primitive_attr_set_fpmath_mode.checked(attributes.get(), kStrictMath);
  const void* no_bias = nullptr;
  description_ = make(library_.matmul_primitive_desc_create, library_.primitive_desc_destroy, library_.engine,
                      a_.get(), b_.get(), no_bias, out_.get(), attributes.get());
  primitive_ = make(library_.primitive_create, library_.primitive_destroy, description_.get());
}

Handle Matmul::describe_matrix(int data_type, int64_t rows, int64_t cols, int64_t stride,
                               bool column_major) const {
  const int64_t shape[kMaxDimensions] = {rows, cols};
  const int64_t strides[kMaxDimensions] = {column_major ? 1 : stride, column_major ? stride : 1};
  return make(library_.memory_desc_create_with_strides, library_.memory_desc_destroy, 2, shape, data_type,
              strides);
}

std::string Matmul::implementation() const {
  const char* name = "";
  library_.primitive_desc_query.checked(description_.get(), kQueryImplementation, 0, &name);
  return name;
}

void Matmul::run(const void* a, const void* b, void* out) const {
  const ScopedThreads scoped(threads_);
  const auto wrap = [&](const void* descriptor, const void* data) {
    return make(library_.memory_create, library_.memory_destroy, descriptor, library_.engine,
                const_cast<void*>(data));
  };
  Workspace workspace;
  const void* scratch_descriptor = library_.primitive_desc_query_md(description_.get(), kQueryScratchpad, 0);
  const void* scratch = workspace.take<char>(library_.memory_desc_get_size(scratch_descriptor));
  const Handle source = wrap(a_.get(), a), weights = wrap(b_.get(), b), destination = wrap(out_.get(), out);
  const Handle scratchpad = wrap(scratch_descriptor, scratch);
  const Argument arguments[] = {{kSourceArgument, source.get()},
                                {kWeightsArgument, weights.get()},
                                {kDestinationArgument, destination.get()},
                                {kScratchpadArgument, scratchpad.get()}};
  const Handle stream =
      make(library_.stream_create, library_.stream_destroy, library_.engine, kInOrderStream);
  library_.primitive_execute.checked(primitive_.get(), stream.get(), int(std::size(arguments)), arguments);
  library_.stream_wait.checked(stream.get());
}

}  // namespace fp4::cpu
