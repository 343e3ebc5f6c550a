// The part of CUDA that peer/cuda_transport.cu uses, and a device whose kernels are the CPU's, queued.
//
// Each stream is a thread that pauses at random, so work that a schedule has not ordered does get reordered.
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "shared_memory.h"
#include "wire_format.h"

using namespace fp4;
using namespace std::chrono_literals;

struct CUstream_st {
  CUstream_st() {
    std::thread([this] { work(); }).detach();
  }

  std::shared_future<void> push(std::function<void()> task) {
    const std::lock_guard<std::mutex> lock(mutex);
    tasks.emplace_back(std::move(task));
    has_work.notify_one();
    return tasks.back().get_future();
  }

  [[noreturn]] void work() {
    for (std::minstd_rand random(std::random_device{}());;) {
      std::unique_lock<std::mutex> lock(mutex);
      has_work.wait(lock, [&] { return !tasks.empty(); });
      std::packaged_task<void()> task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      if (random() % 40 == 0) std::this_thread::sleep_for(random() % 2000 * 1us);
      task();
    }
  }

  std::mutex mutex;
  std::condition_variable has_work;
  std::deque<std::packaged_task<void()>> tasks;
};

struct CUevent_st {
  std::shared_future<void> recorded;
};

namespace {

// Registered memory gets another address on the device, as it may on a real one.
constexpr uintptr_t kDeviceBit = uintptr_t(1) << 62;

std::vector<cudaStream_t> streams = {new CUstream_st};
auto& segments = *new std::map<void*, peer::Segment*>;
std::map<uintptr_t, uintptr_t> registered;  // from start to end

CUstream_st& queue(void* stream) { return stream ? *cudaStream_t(stream) : *streams[0]; }

peer::Flag* flag_at(CUdeviceptr address) {
  const auto after = registered.upper_bound(address ^ kDeviceBit);
  const bool is_known = after != registered.begin() && (address ^ kDeviceBit) < std::prev(after)->second;
  return is_known ? reinterpret_cast<peer::Flag*>(address ^ kDeviceBit) : nullptr;
}

CUresult write_value(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned int mode) {
  peer::Flag* flag = flag_at(address);
  if (!flag || mode != CU_STREAM_WRITE_VALUE_DEFAULT) return CUDA_ERROR_INVALID_VALUE;
  queue(stream).push([=] { peer::raise_flag(*flag, value); });
  return CUDA_SUCCESS;
}

CUresult wait_value(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned int mode) {
  peer::Flag* flag = flag_at(address);
  if (!flag || mode != CU_STREAM_WAIT_VALUE_GEQ) return CUDA_ERROR_INVALID_VALUE;
  queue(stream).push([=] { peer::wait_for_flag(*flag, value, [] {}); });
  return CUDA_SUCCESS;
}

cudaError_t keep(peer::Segment* segment, void** memory) {
  segments[*memory = segment->data()] = segment;
  return cudaSuccess;
}

class QueuedKernels final : public Kernels {
 public:
  explicit QueuedKernels(const Kernels* cpu) : cpu_(cpu) {}

  const char* describe() const override { return "the CPU's kernels on stand-in streams"; }
  void amax(const Context& context, const Source& source, bool finite_only, float* out) const override {
    push(context, [=](const Context& own) { cpu_->amax(own, source, finite_only, out); });
  }
#define QUEUED(kernel, Args)                                             \
  void kernel(const Context& context, const Args& args) const override { \
    push(context, [=](const Context& own) { cpu_->kernel(own, args); }); \
  }
  QUEUED(quantize, QuantizeArgs)
  QUEUED(expand, ExpandArgs)
  QUEUED(cast_transpose, CastTransposeArgs)
  QUEUED(evaluate, EvaluateArgs)
  QUEUED(balance, BalanceArgs)
  QUEUED(gemm, GemmArgs)
  QUEUED(dge, DgeArgs)
  QUEUED(sum, SumArgs)
  QUEUED(wire_encode, WireEncodeArgs)
  QUEUED(wire_sum, WireSumArgs)
  const OptimizerKernels& optimizer() const override { return cpu_->optimizer(); }
  void together(const Context& context, const std::vector<int64_t>& sizes,
                const NumberedCall& call) const override {
    for (size_t i = 0; i < sizes.size(); ++i) call(i, context);
  }

 private:
  static void push(const Context& context, std::function<void(const Context&)> kernel) {
    queue(context.stream).push([=]() noexcept {
      using Scratch = std::deque<std::vector<char>>;
      Scratch scratch;
      const auto allocate = [](void* owner, int64_t bytes) -> void* {
        return static_cast<Scratch*>(owner)->emplace_back(bytes + 1).data();
      };
      kernel({nullptr, allocate, &scratch});
    });
  }

  const Kernels* cpu_;
};

}  // namespace

// `setting` is the path of a CPU device.
const Kernels* fp4_device_kernels(const char* setting) {
  void* entry = dlsym(dlopen(setting, RTLD_NOW | RTLD_LOCAL), "fp4_device_kernels");
  return new QueuedKernels(reinterpret_cast<decltype(&fp4_device_kernels)>(entry)(""));
}

FP4_EXPORT void stand_in_stall(int seconds) {
  queue(nullptr).push([=] { std::this_thread::sleep_for(seconds * 1s); });
}

FP4_EXPORT void stand_in_finish_default_stream() {
  queue(nullptr).push([] {}).wait();
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "refused by the stand-in"; }
cudaError_t cudaGetDevice(int* gpu) { return *gpu = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned int,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  const std::map<std::string, void*> known = {{"cuStreamWriteValue32", (void*)write_value},
                                              {"cuStreamWaitValue32", (void*)wait_value}};
  return *function = known.at(name), cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned int, int) {
  // With one connection a GPU runs all streams' work in the order in which it was queued.
  *stream = getenv("CUDA_DEVICE_MAX_CONNECTIONS") ? streams[0] : streams.emplace_back(new CUstream_st);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  for (cudaStream_t stream : streams) stream->push([] {}).wait();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int) {
  return *event = new CUevent_st, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return event->recorded = queue(stream).push([] {}), cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int) {
  return queue(stream).push([recorded = event->recorded] { recorded.wait(); }), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return queue(stream).push([=] { memcpy(to, from, bytes); }), cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) { return keep(new peer::Segment(bytes), memory); }

cudaError_t cudaFree(void* memory) {
  delete segments.at(memory);
  return segments.erase(memory), cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* memory) {
  return memcpy(handle, &segments.at(memory)->address(), sizeof(peer::SegmentAddress)), cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** memory, cudaIpcMemHandle_t handle, unsigned int) {
  if (getenv("STAND_IN_NO_PEER_ACCESS")) return cudaErrorPeerAccessUnsupported;
  peer::SegmentAddress address;
  memcpy(&address, &handle, sizeof address);
  return keep(new peer::Segment(address), memory);
}

cudaError_t cudaIpcCloseMemHandle(void* memory) { return cudaFree(memory); }

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned int) {
  return registered[uintptr_t(memory)] = uintptr_t(memory) + bytes, cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* memory, unsigned int) {
  return *on_device = reinterpret_cast<void*>(uintptr_t(memory) | kDeviceBit), cudaSuccess;
}
