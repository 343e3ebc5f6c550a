// Runs one FP8 or FP4 GEMM in cuBLASLt: loads the library, avoids its known bugs, and picks and caches an
// algorithm for each shape.
//
// cuBLASLt's matrices are column-major, so its A is our b, its B is our a, and its m counts our columns.
#include <dlfcn.h>

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cublaslt.h"
#include "cublaslt_api.h"
#include "runtime.cuh"

namespace fp4::gpu::cublaslt {
namespace {

// Versions are the library's own, as 10000 * major + 100 * minor + patch. They run ahead of CUDA's.
constexpr size_t kVersionInCuda13_2 = 130300, kVersionInCuda13_2Update1 = 130400;
constexpr uint64_t kMaxWorkspaceBytes = 32 << 20;
constexpr size_t kMaxPlans = 1024;

std::string version_string(size_t version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

size_t first_version_for(int sm, bool four_bit) {
  if (sm == 89) return 120103;
  if (sm < 100) return 111100;
  return four_bit && sm >= 120 ? 120804 : 120800;
}

// Before these releases, algorithm 66 gives wrong results while another kernel uses tensor memory.
bool fixes_algorithm_66(size_t version) {
  for (const size_t patch : {120805, 120902, 130101, 130202}) {
    if (version / 100 == patch / 100) return version >= patch;
  }
  return version >= kVersionInCuda13_2;
}

// The nearest release with that fix, for the same CUDA version.
const char* wheel_that_fixes_algorithm_66(size_t version) {
  if (version < 130000) return version < 120900 ? "nvidia-cublas-cu12~=12.8.5" : "nvidia-cublas-cu12~=12.9.2";
  return version < 130200 ? "nvidia-cublas~=13.1.1" : "nvidia-cublas~=13.2.2";
}

// The number of tokens may change with every call, so plans are cached by bucket: four for each power of two.
int64_t bucket_of(int64_t tokens) {
  int64_t step = 32;
  while (8 * step < tokens) step *= 2;
  return round_up(tokens, step);
}

// The GEMM whose plan serves this one's whole bucket. It is only planned, never run.
Product bucketed(Product p) {
  if (p.sums_over_tokens) {
    p.a.stride = p.b.stride = p.depth = bucket_of(p.depth);
  } else {
    p.a.rows = bucket_of(p.a.rows);
  }
  return p;
}

Type type_of(DType dtype) {
  if (dtype == DType::e2m1) return kE2m1;
  if (size_of(dtype) == 1) return dtype == DType::e4m3 ? kE4m3 : kE5m2;
  if (dtype == DType::f32) return kF32;
  return dtype == DType::f16 ? kF16 : kBf16;
}

using Descriptor = std::unique_ptr<void, Status (*)(void*)>;

// The library's descriptors for one GEMM.
struct Descriptors {
  Descriptor product, a, b, out;
};

// An algorithm and its workspace. Empty if there is none that is known to be right.
using Plan = std::optional<Candidate>;

class Library {
 public:
  explicit Library(const std::string& path) {
    void* const opened = open(path);
    const auto find = [&](const char* symbol) {
      if (void* const function = dlsym(opened, symbol)) return function;
      throw std::runtime_error(std::string("this cuBLASLt is too old to have ") + symbol);
    };
#define FP4_FIND(name, type) name = reinterpret_cast<std::add_pointer_t<type>>(find("cublasLt" #name));
    FP4_FOR_EACH_CUBLASLT_FUNCTION(FP4_FIND)
#undef FP4_FIND
    version = GetVersion();
  }

  bool multiply(const Context& context, const Product& p) {
    const Descriptors exact = describe(p);
    std::unique_lock<std::mutex> lock(mutex_);
    void* const gpu_handle = handle();
    Plan plan = adapt_plan(plan_for(bucketed(p)), exact, p.depth);
    if (!plan) plan = plan_for(p);
    // Unlock before allocating: the allocator may need Python's GIL, and a thread that holds it may be
    // waiting for this mutex.
    lock.unlock();
    if (!plan) return false;
    const size_t bytes = plan->workspace_bytes;
    const auto scratch = reinterpret_cast<int64_t>(bytes ? context.scratch<char>(bytes + 255) : nullptr);
    void* const workspace = reinterpret_cast<void*>(round_up(scratch, 256));
    require(Matmul(gpu_handle, exact.product.get(), p.alpha_and_beta, p.b.values.data, exact.b.get(),
                   p.a.values.data, exact.a.get(), p.alpha_and_beta + 1, p.addend ? p.addend : p.out.data,
                   exact.out.get(), p.out.data, exact.out.get(), &plan->algorithm, workspace, bytes,
                   stream_of(context)),
            "multiply");
    return true;
  }

  size_t version;

 private:
  // Prefers a copy that the framework has already loaded, because that one is compatible with the driver.
  static void* open(const std::string& path) {
    for (const int loaded_only : {RTLD_NOLOAD, 0}) {
      if (!loaded_only && !path.empty()) {
        if (void* const opened = dlopen(path.c_str(), RTLD_NOW)) return opened;
        throw std::runtime_error(std::string("cuBLASLt did not load: ") + dlerror());
      }
      for (const char* soname : {"libcublasLt.so.13", "libcublasLt.so.12", "libcublasLt.so.11"}) {
        if (void* const opened = dlopen(soname, RTLD_NOW | loaded_only)) return opened;
      }
    }
    throw std::runtime_error("libcublasLt.so.13, .12 and .11 are not on the library path");
  }

  void require(Status status, const char* what) const {
    if (status == kSuccess) return;
    const std::string message =
        "cuBLASLt " + version_string(version) + " failed to " + what + ": " + GetStatusName(status);
    if (status == kAllocationFailed) throw OutOfMemory(message);
    throw std::runtime_error(message);
  }

  void* handle() {
    void*& gpu_handle = handles_[current_gpu()];
    if (!gpu_handle) require(Create(&gpu_handle), "start");
    return gpu_handle;
  }

  template <typename Make, typename... Arguments>
  Descriptor make(Make create, Status (*destroy)(void*), Arguments... arguments) const {
    void* created = nullptr;
    require(create(&created, arguments...), "make a descriptor");
    return {created, destroy};
  }

  template <typename T>
  void set(const Descriptor& product, Attribute<T> attribute, typename Attribute<T>::Value value) const {
    require(MatmulDescSetAttribute(product.get(), attribute.number, &value, sizeof value),
            "set an attribute");
  }

  template <typename T>
  void prefer(const Descriptor& preference, Attribute<T> attribute,
              typename Attribute<T>::Value value) const {
    require(MatmulPreferenceSetAttribute(preference.get(), attribute.number, &value, sizeof value),
            "set a preference");
  }

  Descriptors describe(const Product& p) const {
    const auto layout = [&](DType dtype, int64_t rows, int64_t cols, int64_t stride) {
      return make(MatrixLayoutCreate, MatrixLayoutDestroy, type_of(dtype), rows, cols, stride);
    };
    Descriptors created{make(MatmulDescCreate, MatmulDescDestroy, kComputeF32, kF32),
                        layout(p.a.values.dtype, p.depth, p.a.rows, p.a.stride),
                        layout(p.b.values.dtype, p.depth, p.b.rows, p.b.stride),
                        layout(p.out.dtype, p.b.rows, p.a.rows, p.b.rows)};
    set(created.product, kOperationA, kTransposed);
    if (p.fast_sums) set(created.product, kFastSums, 1);
    if (p.processors) set(created.product, kProcessors, p.processors);
    if (p.bias.data) {
      set(created.product, kEpilogue, kEpilogueBias);
      set(created.product, kBiasType, type_of(p.bias.dtype));
      set(created.product, kBias, p.bias.data);
    }
    if (p.a.values.dtype == DType::e2m1) {
      set(created.product, kPointerMode, kPointersOnDevice);
      set(created.product, kScaleModeA, kScalesOf16InE4m3);
      set(created.product, kScaleModeB, kScalesOf16InE4m3);
    }
    if (p.b.scales) set(created.product, kScaleA, p.b.scales);
    if (p.a.scales) set(created.product, kScaleB, p.a.scales);
    return created;
  }

  Plan plan_for(const Product& p) {
    const Key key{current_gpu(), p.depth,
                  p.a.rows,      p.a.stride,
                  p.b.rows,      p.b.stride,
                  !p.a.scales,   type_of(p.a.values.dtype),
                  !p.b.scales,   type_of(p.b.values.dtype),
                  !p.bias.data,  type_of(p.out.dtype),
                  p.fast_sums,   p.processors};
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (plans_.size() == kMaxPlans) plans_.clear();
    return plans_[key] = choose(p);
  }

  // A bucket's plan, with the workspace that this exact shape needs. Empty if it fails the library's check.
  Plan adapt_plan(const Plan& plan, const Descriptors& exact, int64_t depth) {
    if (!plan) return {};
    // A split-K with unequal parts is left to the library's own heuristic.
    const int32_t splits = read(plan->algorithm, kDepthSplits);
    if (splits > 1 && depth % splits != 0) return {};
    Candidate checked = *plan;
    const Status status = MatmulAlgoCheck(handle(), exact.product.get(), exact.b.get(), exact.a.get(),
                                          exact.out.get(), exact.out.get(), &plan->algorithm, &checked);
    if (status != kSuccess || checked.workspace_bytes > kMaxWorkspaceBytes) return {};
    return Candidate{plan->algorithm, checked.workspace_bytes};
  }

  // Takes the heuristic's first choice and never autotunes, so every run and rank gets the same bits.
  Plan choose(const Product& p) {
    const int sm = compute_capability();
    // These versions get such widths wrong on a B300.
    if (p.a.values.dtype == DType::e2m1 && sm == 103 && version < kVersionInCuda13_2 && p.b.rows % 64 != 0)
      return {};

    const Descriptor preference = make(MatmulPreferenceCreate, MatmulPreferenceDestroy);
    prefer(preference, kWorkspaceLimit, kMaxWorkspaceBytes);
    // The other split-K reductions round each partial sum to the output's dtype.
    prefer(preference, kReductions, kReduceInComputeType);
    for (const auto alignment : kAlignments) prefer(preference, alignment, 16);

    const bool avoids_66 = 100 <= sm && sm < 120 && !fixes_algorithm_66(version);
    std::vector<Candidate> candidates(avoids_66 ? 128 : 1);
    int count = 0;
    const Descriptors descriptors = describe(p);
    const Status status = MatmulAlgoGetHeuristic(
        handle(), descriptors.product.get(), descriptors.b.get(), descriptors.a.get(), descriptors.out.get(),
        descriptors.out.get(), preference.get(), int(candidates.size()), candidates.data(), &count);
    if (status == kNotSupported) return {};
    require(status, "find an algorithm");
    candidates.resize(count);
    for (const Candidate& candidate : candidates) {
      if (candidate.state != kSuccess) continue;
      if (!avoids_66 || read(candidate.algorithm, kAlgorithmId) != 66) return candidate;
      warn_once("algorithm 66", "cuBLASLt " + version_string(version) +
                                    "'s algorithm 66 can give wrong results on " + gpu_name() +
                                    ", so a slower one is used. For a release that mends it: " +
                                    "pip install '" + wheel_that_fixes_algorithm_66(version) + "'");
    }
    return {};
  }

  int32_t read(const Algorithm& algorithm, Attribute<int32_t> attribute) const {
    int32_t value;
    size_t written;
    require(MatmulAlgoConfigGetAttribute(&algorithm, attribute.number, &value, sizeof value, &written),
            "describe an algorithm");
    return value;
  }

#define FP4_DECLARE(name, type) std::add_pointer_t<type> name;
  FP4_FOR_EACH_CUBLASLT_FUNCTION(FP4_DECLARE)
#undef FP4_DECLARE

  using Key = std::array<int64_t, 14>;
  std::mutex mutex_;  // for the handles and the plans
  std::map<int, void*> handles_;
  std::map<Key, Plan> plans_;
};

std::mutex library_mutex;
std::string library_path;
Library* opened;  // never destroyed: at exit, the library may be gone first

Library& library() {
  const std::lock_guard<std::mutex> lock(library_mutex);
  if (!opened) opened = new Library(library_path);
  return *opened;
}

}  // namespace

void locate(const std::string& path) {
  const std::lock_guard<std::mutex> lock(library_mutex);
  library_path = path;
  opened = nullptr;
}

std::string name() { return "cuBLASLt " + version_string(library().version); }

std::string why_unavailable(bool four_bit) try {
  const size_t version = library().version;
  const size_t first = first_version_for(compute_capability(), four_bit);
  if (version < first) return name() + " is too old: this GPU needs " + version_string(first) + " or later";
  if (four_bit && version == kVersionInCuda13_2Update1)
    return name() + " can ignore NVFP4's scales: 13.4.1 mends that";
  return "";
} catch (const std::runtime_error& error) {
  return error.what();
}

bool multiply(const Context& context, const Product& product) { return library().multiply(context, product); }

}  // namespace fp4::gpu::cublaslt
