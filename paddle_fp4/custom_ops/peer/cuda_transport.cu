// The transport of GPU ranks: CUDA IPC buffers, a copy stream, and stream memory operations on the flags.
// No kernel spins, and the host waits for the device only in `drain`.
#include <cuda.h>
#include <cuda_runtime.h>

#include <map>
#include <stdexcept>
#include <string>

#include "transport.h"

namespace fp4::peer {
namespace {

static_assert(sizeof(cudaIpcMemHandle_t) <= sizeof(MemoryHandle));

void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA failed to ") + what + ": " + cudaGetErrorString(status));
}

// The runtime has no form of these two. Looking them up lets the library load where there is no driver.
using ValueOperation = CUresult (*)(CUstream, CUdeviceptr, cuuint32_t, unsigned int);

ValueOperation find_in_driver(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
             "reach the driver");
#else
  check_cuda(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "reach the driver");
#endif
  if (!function) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return reinterpret_cast<ValueOperation>(function);
}

class CudaTransport final : public Transport {
 public:
  CudaTransport() {
    check_cuda(cudaGetDevice(&gpu_), "find a GPU");
    int least, greatest;
    check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest), "query stream priorities");
    check_cuda(cudaStreamCreateWithPriority(&copies_, cudaStreamNonBlocking, greatest), "create a stream");
    check_cuda(cudaEventCreateWithFlags(&forked_, cudaEventDisableTiming), "create an event");
  }

  void* allocate(int64_t bytes, MemoryHandle& handle) override {
    void* memory;
    cudaIpcMemHandle_t exported;
    check_cuda(cudaMalloc(&memory, bytes), "allocate a peer buffer");
    check_cuda(cudaIpcGetMemHandle(&exported, memory), "export a peer buffer");
    memcpy(&handle, &exported, sizeof exported);
    return memory;
  }
  void* map(const MemoryHandle& handle) override {
    void* memory;
    cudaIpcMemHandle_t exported;
    memcpy(&exported, &handle, sizeof exported);
    check_cuda(cudaIpcOpenMemHandle(&memory, exported, cudaIpcMemLazyEnablePeerAccess),
               "map another rank's buffer, which needs peer access between their GPUs");
    return memory;
  }
  void free(void* memory) override { check_cuda(cudaFree(memory), "free a peer buffer"); }
  void unmap(void* memory) override { check_cuda(cudaIpcCloseMemHandle(memory), "unmap a peer buffer"); }
  void add_flags(void* memory, int64_t bytes) override {
    void* on_device;
    check_cuda(cudaHostRegister(memory, bytes, cudaHostRegisterMapped), "register the flags");
    check_cuda(cudaHostGetDevicePointer(&on_device, memory, 0), "map the flags");
    regions_[uintptr_t(memory)] = uintptr_t(on_device);
  }

  bool queues_work() const override { return true; }
  void* fork(void* stream) override {
    // A wait refers to the record before it, so one event serves every fork.
    check_cuda(cudaEventRecord(forked_, cudaStream_t(stream)), "record an event");
    check_cuda(cudaStreamWaitEvent(copies_, forked_, 0), "wait for an event");
    return copies_;
  }
  void copy(void* stream, void* to, const void* from, int64_t bytes) override {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, cudaStream_t(stream)), "copy");
  }
  void signal(void* stream, Flag& flag, uint32_t value) override {
    // By default the write comes after a fence, so whoever sees it also sees the copies before it.
    enqueue(write_value_, stream, flag, value, CU_STREAM_WRITE_VALUE_DEFAULT);
  }
  void wait(void* stream, const Flag& flag, uint32_t value, const std::function<void()>&) override {
    cudaStreamCaptureStatus capture;
    check_cuda(cudaStreamIsCapturing(cudaStream_t(stream), &capture), "query a stream");
    if (capture != cudaStreamCaptureStatusNone) {
      throw std::runtime_error("a CUDA graph can't capture the peer backend, whose flags count its calls");
    }
    enqueue(wait_value_, stream, flag, value, CU_STREAM_WAIT_VALUE_GEQ);
  }
  void drain() override {
    check_cuda(cudaSetDevice(gpu_), "select the GPU");
    check_cuda(cudaDeviceSynchronize(), "finish its work");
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
  cudaEvent_t forked_;
  std::map<uintptr_t, uintptr_t> regions_;  // from the host's address to the device's
};

}  // namespace
}  // namespace fp4::peer

fp4::peer::Transport* fp4_peer_cuda_transport() { return new fp4::peer::CudaTransport; }
