// The transport of GPU ranks: CUDA IPC buffers, a copy stream, and stream memory operations on the flags.
// No kernel spins, and the host waits for the device only in `drain`.
#include <cuda.h>
#include <cuda_runtime.h>

#include <map>
#include <stdexcept>
#include <string>

#include "../cuda/errors.h"
#include "transport.h"

namespace fp4::peer {
namespace {

static_assert(sizeof(cudaIpcMemHandle_t) <= sizeof(MemoryHandle));

// The runtime has no form of these two. Looking them up lets the library load where there is no driver.
using ValueOperation = CUresult (*)(CUstream, CUdeviceptr, cuuint32_t, unsigned int);

ValueOperation find_in_driver(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  gpu::check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
             "reach the driver");
#else
  gpu::check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "reach the driver");
#endif
  if (!function) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return reinterpret_cast<ValueOperation>(function);
}

class CudaTransport final : public Transport {
 public:
  CudaTransport() {
    gpu::check(cudaGetDevice(&gpu_), "find a GPU");
    int least, greatest;
    gpu::check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "query stream priorities");
    gpu::check(cudaStreamCreateWithPriority(&copies_, cudaStreamNonBlocking, greatest), "create a stream");
    gpu::check(cudaEventCreateWithFlags(&forked_, cudaEventDisableTiming), "create an event");
    for (cudaEvent_t& mark : marks_)
      gpu::check(cudaEventCreateWithFlags(&mark, cudaEventDisableTiming), "create an event");
  }

  void* allocate(int64_t bytes, MemoryHandle& handle) override {
    void* memory;
    cudaIpcMemHandle_t exported;
    gpu::check(cudaMalloc(&memory, bytes), "allocate a peer buffer");
    gpu::check(cudaIpcGetMemHandle(&exported, memory), "export a peer buffer");
    memcpy(&handle, &exported, sizeof exported);
    return memory;
  }
  void* map(const MemoryHandle& handle) override {
    void* memory;
    cudaIpcMemHandle_t exported;
    memcpy(&exported, &handle, sizeof exported);
    gpu::check(cudaIpcOpenMemHandle(&memory, exported, cudaIpcMemLazyEnablePeerAccess),
               "map another rank's buffer, which needs peer access between their GPUs");
    return memory;
  }
  void free(void* memory) override { gpu::check(cudaFree(memory), "free a peer buffer"); }
  void unmap(void* memory) override { gpu::check(cudaIpcCloseMemHandle(memory), "unmap a peer buffer"); }
  void add_flags(void* memory, int64_t bytes) override {
    void* on_device;
    gpu::check(cudaHostRegister(memory, bytes, cudaHostRegisterMapped), "register the flags");
    gpu::check(cudaHostGetDevicePointer(&on_device, memory, 0), "map the flags");
    regions_[uintptr_t(memory)] = uintptr_t(on_device);
  }

  bool queues_work() const override { return true; }
  void* fork(void* stream) override {
    // A wait refers to the record before it, so one event serves every fork.
    gpu::check(cudaEventRecord(forked_, cudaStream_t(stream)), "record an event");
    gpu::check(cudaStreamWaitEvent(copies_, forked_, 0), "wait for an event");
    return copies_;
  }
  void mark(int slot) override { gpu::check(cudaEventRecord(marks_[slot], copies_), "record an event"); }
  void join(void* stream, int slot) override {
    gpu::check(cudaStreamWaitEvent(cudaStream_t(stream), marks_[slot], 0), "wait for an event");
  }
  void copy(void* stream, void* to, const void* from, int64_t bytes) override {
    gpu::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, cudaStream_t(stream)), "copy");
  }
  void signal(void* stream, Flag& flag, uint32_t value) override {
    // By default the write comes after a fence, so whoever sees it also sees the copies before it.
    enqueue(write_value_, stream, flag, value, CU_STREAM_WRITE_VALUE_DEFAULT);
  }
  void wait(void* stream, const Flag& flag, uint32_t value, const std::function<void()>&) override {
    cudaStreamCaptureStatus capture;
    gpu::check(cudaStreamIsCapturing(cudaStream_t(stream), &capture), "query a stream");
    if (capture != cudaStreamCaptureStatusNone) {
      throw std::runtime_error("a CUDA graph can't capture the peer backend, whose flags count its calls");
    }
    enqueue(wait_value_, stream, flag, value, CU_STREAM_WAIT_VALUE_GEQ);
  }
  void drain() override {
    gpu::check(cudaSetDevice(gpu_), "select the GPU");
    gpu::check(cudaDeviceSynchronize(), "finish its work");
  }

 private:
  void enqueue(ValueOperation operation, void* stream, const Flag& flag, uint32_t value, unsigned int mode) {
    const auto [host, on_device] = *std::prev(regions_.upper_bound(uintptr_t(&flag)));
    const CUresult status = operation(CUstream(stream), on_device + (uintptr_t(&flag) - host), value, mode);
    if (status != CUDA_SUCCESS) {
      throw std::runtime_error("a stream memory operation failed with CUDA error " + std::to_string(status));
    }
  }

  const ValueOperation write_value_ = find_in_driver("cuStreamWriteValue32");
  const ValueOperation wait_value_ = find_in_driver("cuStreamWaitValue32");
  int gpu_;
  cudaStream_t copies_;
  cudaEvent_t forked_, marks_[kSlots];
  std::map<uintptr_t, uintptr_t> regions_;  // from the host's address to the device's
};

}  // namespace
}  // namespace fp4::peer

fp4::peer::Transport* fp4_peer_cuda_transport() { return new fp4::peer::CudaTransport; }
