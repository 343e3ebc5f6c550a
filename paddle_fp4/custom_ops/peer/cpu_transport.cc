// The transport of CPU ranks: shared memory, with every call run at once.
#include <map>
#include <memory>

#include "huge_pages.h"
#include "shared_memory.h"

namespace fp4::peer {
namespace {

class CpuTransport final : public Transport {
 public:
  void* allocate(int64_t bytes, MemoryHandle& handle) override {
    auto segment = std::make_unique<Segment>(bytes);
    memcpy(&handle, &segment->address(), sizeof(SegmentAddress));
    return keep(std::move(segment));
  }
  void* map(const MemoryHandle& handle) override {
    SegmentAddress address;
    memcpy(&address, &handle, sizeof address);
    return keep(std::make_unique<Segment>(address));
  }
  void free(void* memory) override { segments_.erase(memory); }
  void unmap(void* memory) override { segments_.erase(memory); }
  void add_flags(void*, int64_t) override {}

  bool queues_work() const override { return false; }
  void* fork(void* stream) override { return stream; }
  void mark(int) override {}
  void join(void*, int) override {}
  void copy(void*, void* to, const void* from, int64_t bytes) override {
    prefer_huge_pages(to, bytes);
    memcpy(to, from, bytes);
  }
  void signal(void*, Flag& flag, uint32_t value) override { raise_flag(flag, value); }
  void wait(void*, const Flag& flag, uint32_t value, const std::function<void()>& check) override {
    wait_for_flag(flag, value, check);
  }
  void drain() override {}

 private:
  void* keep(std::unique_ptr<Segment> segment) {
    void* memory = segment->data();
    segments_[memory] = std::move(segment);
    return memory;
  }

  std::map<void*, std::unique_ptr<Segment>> segments_;
};

}  // namespace

Transport* cpu_transport() { return new CpuTransport; }

}  // namespace fp4::peer
