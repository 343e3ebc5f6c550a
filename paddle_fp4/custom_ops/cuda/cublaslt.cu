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
constexpr size_t kOfCuda13_2 = 130300, kOfCuda13_2Update1 = 130400;
constexpr uint64_t kMostWorkspaceBytes = 32 << 20;
// The number of tokens is part of a plan, and may be new at every call.
constexpr size_t kMostPlans = 1024;

std::string dotted(size_t version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

size_t first_version_for(int sm, bool four_bit) {
  if (sm == 89) return 120103;
  if (sm < 100) return 111100;
  return four_bit && sm >= 120 ? 120804 : 120800;
}

Type type_of(DType dtype) {
  if (dtype == DType::e2m1) return kE2m1;
  if (size_of(dtype) == 1) return dtype == DType::e4m3 ? kE4m3 : kE5m2;
  return dtype == DType::f32 ? kF32 : dtype == DType::f16 ? kF16 : kBf16;
}

using Descriptor = std::unique_ptr<void, Status (*)(void*)>;

struct Plan {
  Descriptor product, a, b, out;
  std::optional<Candidate> chosen;
};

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
    std::unique_lock<std::mutex> lock(mutex_);
    const std::shared_ptr<Plan> plan = plan_for(p);
    if (!plan->chosen) return false;
    // The allocator may need Python's lock, which a thread that waits for ours may hold.
    lock.unlock();
    const size_t bytes = plan->chosen->workspace_bytes;
    const auto scratch = reinterpret_cast<int64_t>(bytes ? context.scratch<char>(bytes + 255) : nullptr);
    lock.lock();
    point(plan->product, p);
    require(Matmul(handle(), plan->product.get(), p.alpha_and_beta, p.b.values.data, plan->b.get(),
                   p.a.values.data, plan->a.get(), p.alpha_and_beta + 1, p.addend ? p.addend : p.out.data,
                   plan->out.get(), p.out.data, plan->out.get(), &plan->chosen->algorithm,
                   reinterpret_cast<void*>(round_up(scratch, 256)), bytes, stream_of(context)),
            "multiply");
    return true;
  }

  size_t version;

 private:
  // A copy that the framework has loaded comes first, since that one suits the driver.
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
    throw std::runtime_error("cuBLASLt " + dotted(version) + " failed to " + what + ": " +
                             GetStatusName(status));
  }

  void* handle() {
    void*& of_gpu = handles_[current_gpu()];
    if (!of_gpu) require(Create(&of_gpu), "start");
    return of_gpu;
  }

  template <typename Make, typename... Arguments>
  Descriptor make(Make create, Status (*destroy)(void*), Arguments... arguments) const {
    void* made = nullptr;
    require(create(&made, arguments...), "make a descriptor");
    return {made, destroy};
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

  void point(const Descriptor& product, const Product& p) const {
    if (p.b.scales) set(product, kScaleA, p.b.scales);
    if (p.a.scales) set(product, kScaleB, p.a.scales);
    if (p.bias.data) set(product, kBias, p.bias.data);
  }

  std::shared_ptr<Plan> plan_for(const Product& p) {
    const Key key{current_gpu(), p.depth,
                  p.a.rows,      p.a.stride,
                  p.b.rows,      p.b.stride,
                  !p.a.scales,   type_of(p.a.values.dtype),
                  !p.b.scales,   type_of(p.b.values.dtype),
                  !p.bias.data,  type_of(p.out.dtype),
                  p.fast_sums,   p.processors};
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (plans_.size() == kMostPlans) plans_.clear();
    return plans_[key] = std::make_shared<Plan>(new_plan(p));
  }

  Plan new_plan(const Product& p) {
    const auto layout = [&](DType dtype, int64_t length, int64_t lines, int64_t stride) {
      return make(MatrixLayoutCreate, MatrixLayoutDestroy, type_of(dtype), length, lines, stride);
    };
    Plan plan{make(MatmulDescCreate, MatmulDescDestroy, kComputeF32, kF32),
              layout(p.a.values.dtype, p.depth, p.a.rows, p.a.stride),
              layout(p.b.values.dtype, p.depth, p.b.rows, p.b.stride),
              layout(p.out.dtype, p.b.rows, p.a.rows, p.b.rows)};
    set(plan.product, kOperationA, kTransposed);
    if (p.fast_sums) set(plan.product, kFastSums, 1);
    if (p.processors) set(plan.product, kProcessors, p.processors);
    if (p.bias.data) {
      set(plan.product, kEpilogue, kEpilogueBias);
      set(plan.product, kBiasType, type_of(p.bias.dtype));
    }
    if (p.a.values.dtype == DType::e2m1) {
      set(plan.product, kPointerMode, kPointersOnDevice);
      set(plan.product, kScaleModeA, kScalesOf16InE4m3);
      set(plan.product, kScaleModeB, kScalesOf16InE4m3);
      // These versions get such widths wrong on a B300.
      if (compute_capability() == 103 && version < kOfCuda13_2 && p.b.rows % 64 != 0) return plan;
    }
    point(plan.product, p);
    plan.chosen = choose(plan);
    return plan;
  }

  // The library's first choice, never a timed one, so that every run and every rank gets the same bits.
  std::optional<Candidate> choose(const Plan& plan) {
    const Descriptor preference = make(MatmulPreferenceCreate, MatmulPreferenceDestroy);
    prefer(preference, kWorkspaceLimit, kMostWorkspaceBytes);
    // The other ways to add up a split depth round each part to the output's dtype.
    prefer(preference, kReductions, kReduceInComputeType);
    for (const auto alignment : kAlignments) prefer(preference, alignment, 16);

    // Algorithm 66 goes wrong while another kernel uses tensor memory.
    const int sm = compute_capability();
    const bool avoids_66 = version < kOfCuda13_2 && 100 <= sm && sm < 120;
    std::vector<Candidate> candidates(avoids_66 ? 128 : 1);
    int count = 0;
    const Status status = MatmulAlgoGetHeuristic(handle(), plan.product.get(), plan.b.get(), plan.a.get(),
                                                 plan.out.get(), plan.out.get(), preference.get(),
                                                 int(candidates.size()), candidates.data(), &count);
    if (status == kNotSupported) return {};
    require(status, "find an algorithm");
    candidates.resize(count);
    for (const Candidate& candidate : candidates) {
      if (candidate.state != kSuccess) continue;
      if (!avoids_66 || id_of(candidate.algorithm) != 66) return candidate;
      warn_once("algorithm 66", "cuBLASLt " + dotted(version) + "'s algorithm 66 can give wrong results on " +
                                    gpu_name() +
                                    ", so a slower one is used. CUDA 13.2's cuBLAS has it mended.");
    }
    return {};
  }

  int32_t id_of(const Algorithm& algorithm) const {
    decltype(kAlgorithmId)::Value id;
    size_t written;
    require(MatmulAlgoConfigGetAttribute(&algorithm, kAlgorithmId.number, &id, sizeof id, &written),
            "name an algorithm");
    return id;
  }

#define FP4_DECLARE(name, type) std::add_pointer_t<type> name;
  FP4_FOR_EACH_CUBLASLT_FUNCTION(FP4_DECLARE)
#undef FP4_DECLARE

  using Key = std::array<int64_t, 14>;
  // A plan's descriptor holds the pointers of one call at a time.
  std::mutex mutex_;
  std::map<int, void*> handles_;
  std::map<Key, std::shared_ptr<Plan>> plans_;
};

std::mutex opening;
std::string location;
Library* opened;  // never destroyed: at exit, the library may be gone first

Library& library() {
  const std::lock_guard<std::mutex> lock(opening);
  return *(opened ? opened : opened = new Library(location));
}

}  // namespace

void locate(const std::string& path) {
  const std::lock_guard<std::mutex> lock(opening);
  location = path;
  opened = nullptr;
}

std::string name() { return "cuBLASLt " + dotted(library().version); }

std::string why_unavailable(bool four_bit) try {
  const size_t version = library().version, first = first_version_for(compute_capability(), four_bit);
  if (version < first) return name() + " is too old: this GPU needs " + dotted(first) + " or later";
  if (four_bit && version == kOfCuda13_2Update1)
    return name() + " can ignore NVFP4's scales: 13.4.1 mends that";
  return "";
} catch (const std::runtime_error& error) {
  return error.what();
}

bool multiply(const Context& context, const Product& product) { return library().multiply(context, product); }

}  // namespace fp4::gpu::cublaslt
