// The library's entry point. Every call runs on the thread's current GPU.
#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>
#include <utility>

#include "cublaslt.h"
#include "gemm_paths.h"
#include "runtime.cuh"

namespace fp4::gpu {
namespace {

void print(const char* message) { fprintf(stderr, "%s\n", message); }

// They wait for the end of a call, since passing one on may need Python's lock.
class Warnings {
 public:
  void add(const std::string& topic, const std::string& message) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (topics_.insert(topic).second) waiting_.push_back(message);
  }
  void pass_on() {
    std::unique_lock<std::mutex> lock(mutex_);
    const std::vector<std::string> messages = std::exchange(waiting_, {});
    lock.unlock();
    for (const std::string& message : messages) listener.load()(message.c_str());
  }
  void forget() {
    const std::lock_guard<std::mutex> lock(mutex_);
    topics_.clear();
  }

  std::atomic<void (*)(const char*)> listener{print};

 private:
  std::mutex mutex_;
  std::set<std::string> topics_;
  std::vector<std::string> waiting_;
} warnings;

class CudaKernels final : public Kernels {
 public:
  const char* describe() const override {
    thread_local std::string description;
    description = gpu_name() + ", " + describe_gemm();
    warnings.pass_on();
    return description.c_str();
  }
  bool has_gpu_operands() const override { return true; }
  TensorCoreFormats multiplies() const override {
    const TensorCoreFormats found = gpu::multiplies();
    warnings.pass_on();
    return found;
  }
  void warn_through(void (*warn)(const char*)) const override { warnings.listener = warn; }

  void amax(const Context& context, const Source& source, bool finite_only, float* out) const override {
    gpu::amax(context, source, finite_only, out);
  }
  void quantize(const Context& context, const QuantizeArgs& args) const override {
    gpu::quantize(context, args);
  }
  void expand(const Context& context, const ExpandArgs& args) const override { gpu::expand(context, args); }
  void cast_transpose(const Context& context, const CastTransposeArgs& args) const override {
    gpu::cast_transpose(context, args);
  }
  void evaluate(const Context& context, const EvaluateArgs& args) const override {
    gpu::evaluate(context, args);
  }
  void gemm(const Context& context, const GemmArgs& args) const override {
    gpu::gemm(context, args);
    warnings.pass_on();
  }
  void balance(const Context& context, const BalanceArgs& args) const override {
    gpu::balance(context, args);
  }
  void dge(const Context& context, const DgeArgs& args) const override { gpu::dge(context, args); }
  void sum(const Context& context, const SumArgs& args) const override { gpu::sum(context, args); }
  void wire_encode(const Context& context, const WireEncodeArgs& args) const override {
    gpu::wire_encode(context, args);
  }
  void wire_sum(const Context& context, const WireSumArgs& args) const override {
    gpu::wire_sum(context, args);
  }
  const OptimizerKernels& optimizer() const override { return optimizer_kernels(); }
  void together(const Context& context, const std::vector<int64_t>& sizes,
                const NumberedCall& call) const override {
    gpu::together(context, sizes.size(), call);
    warnings.pass_on();
  }
};

}  // namespace

std::string gpu_name() {
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, current_gpu()), "query the GPU");
  return std::string(gpu.name) + " (sm_" + std::to_string(compute_capability()) + ")";
}

void warn_once(const std::string& topic, const std::string& message) { warnings.add(topic, message); }

}  // namespace fp4::gpu

// Not safe against a concurrent GEMM; loads are rare and come first.
const fp4::Kernels* fp4_device_kernels(const char* cublaslt_path) {
  using namespace fp4::gpu;
  if (compute_capability() < 80) {
    throw std::runtime_error(gpu_name() + " is too old: the CUDA kernels need Ampere (sm_80) or later.");
  }
  cublaslt::locate(cublaslt_path);
  reset_gemm_paths();
  warnings.forget();
  static const CudaKernels kernels;
  return &kernels;
}
