// The library's entry point. Every call runs on the thread's current GPU.
#include "runtime.cuh"

namespace fp4::gpu {
namespace {

cudaDeviceProp current_properties() {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, current_gpu()), "query the GPU");
  return properties;
}

std::string name_of(const cudaDeviceProp& gpu) {
  return std::string(gpu.name) + " (sm_" + std::to_string(gpu.major) + std::to_string(gpu.minor) + ")";
}

class CudaKernels final : public Kernels {
 public:
  // Not safe against a concurrent `describe`; loads are rare and come first.
  void open() {
    const cudaDeviceProp gpu = current_properties();
    if (gpu.major < 8) {
      throw std::runtime_error(name_of(gpu) + " is too old: the CUDA kernels need Ampere (sm_80) or later.");
    }
    description_ = name_of(gpu) + ", " + describe_gemm();
  }

  const char* describe() const override { return description_.c_str(); }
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
  void gemm(const Context& context, const GemmArgs& args) const override { gpu::gemm(context, args); }
  void dge(const Context& context, const DgeArgs& args) const override { gpu::dge(context, args); }
  void sum(const Context& context, const SumArgs& args) const override { gpu::sum(context, args); }
  const OptimizerKernels& optimizer() const override { return optimizer_kernels(); }

 private:
  std::string description_;
};

}  // namespace
}  // namespace fp4::gpu

const fp4::Kernels* fp4_device_kernels(const char*) {
  static fp4::gpu::CudaKernels kernels;
  kernels.open();
  return &kernels;
}
