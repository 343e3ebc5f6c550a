// The collectives. A message is a file in $NPU_SIM_MESSAGES, so a send never waits.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <vector>

#include "sim.h"

struct C_CCLComm_st {
  std::string name;
  size_t size, rank;
  using Counts = std::map<std::string, size_t>;
  Counts sent, received;

  // `kind` keeps sends and receives apart from collectives.
  std::string next(Counts& counts, char kind, size_t from, size_t to) {
    const char* folder = getenv("NPU_SIM_MESSAGES");
    if (!folder) fail("NPU_SIM_MESSAGES names no folder");
    const std::string box = name + kind + std::to_string(from) + "-" + std::to_string(to);
    return std::string(folder) + "/" + box + "." + std::to_string(counts[box]++);
  }

  void send(size_t to, const void* data, size_t bytes, char kind = 'c') {
    const std::string path = next(sent, kind, rank, to);
    if (!std::ofstream(path + "~").write(static_cast<const char*>(data), bytes).flush())
      fail("cannot write " + path);
    std::filesystem::rename(path + "~", path);
  }

  void receive(size_t from, void* data, size_t bytes, char kind = 'c') {
    const std::string path = next(received, kind, from, rank);
    const time_t start = time(nullptr);
    for (int pause = 50; access(path.c_str(), F_OK); pause = std::min(2 * pause, 2000)) {
      if (time(nullptr) - start > 120) fail(path + " was not sent in 120 s");
      usleep(pause);
    }
    if (std::filesystem::file_size(path) != bytes) fail(path + " is not " + std::to_string(bytes) + " bytes");
    std::ifstream(path).read(static_cast<char*>(data), bytes);
    std::filesystem::remove(path);
  }

  [[noreturn]] void fail(const std::string& why) const {
    fprintf(stderr, "npu_sim, rank %zu of %zu: %s\n", rank, size, why.c_str());
    abort();
  }
};

namespace sim {
namespace {

size_t size_of(C_DataType type) {
  // In the order of C_DataType.
  constexpr size_t sizes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2, 8, 16};
  return sizes[type];
}

template <typename T>
T combine(T a, T b, C_CCLReduceOp op) {
  return op == MAX ? std::max(a, b) : op == MIN ? std::min(a, b) : op == PRODUCT ? a * b : a + b;
}

// Takes every rank's part, and reduces in rank order.
template <typename T, typename Wide = T>
void fold(C_CCLComm comm, void* out, size_t count, C_CCLReduceOp op, bool bfloat = false) {
  constexpr bool half = !std::is_same_v<T, Wide>;
  std::vector<T> part(count);
  std::vector<Wide> total(count);
  for (size_t from = 0; from < comm->size; ++from) {
    comm->receive(from, part.data(), count * sizeof(T));
    for (size_t i = 0; i < count; ++i) {
      const Wide value = half ? Wide(widen(part[i], bfloat)) : Wide(part[i]);
      total[i] = from ? combine(total[i], value, op) : value;
    }
  }
  for (size_t i = 0; i < count; ++i) {
    const Wide value = op == AVG ? total[i] / Wide(comm->size) : total[i];
    static_cast<T*>(out)[i] = half ? T(narrow(value, bfloat)) : T(value);
  }
}

// Each rank is sent `stride` elements further on. Only `root` gets a result, or every rank if it is -1.
C_Status reduce(void* in, void* out, size_t count, size_t stride, C_DataType type, C_CCLReduceOp op, int root,
                C_CCLComm comm, C_Stream stream) {
  enqueue(stream, [=] {
    for (int to = 0; to < int(comm->size); ++to)
      if (root < 0 || root == to)
        comm->send(to, static_cast<char*>(in) + to * stride * size_of(type), count * size_of(type));
    if (root >= 0 && root != int(comm->rank)) return;
    switch (type) {
      case BFLOAT16:
      case FLOAT16:
        return fold<uint16_t, float>(comm, out, count, op, type == BFLOAT16);
      case FLOAT32:
        return fold<float>(comm, out, count, op);
      case FLOAT64:
        return fold<double>(comm, out, count, op);
      case INT32:
        return fold<int32_t>(comm, out, count, op);
      case INT64:
        return fold<int64_t>(comm, out, count, op);
      case BOOL:
      case UINT8:
        return fold<uint8_t>(comm, out, count, op);
      default:
        comm->fail("no reduction for this dtype");
    }
  });
  return C_SUCCESS;
}

}  // namespace

void add_collectives(C_DeviceInterface& d) {
  d.xccl_get_unique_id_size = [](size_t* size) {
    *size = 16;
    return C_SUCCESS;
  };
  d.xccl_get_unique_id = [](C_CCLRootId* id) {
    std::random_device random;
    std::generate_n(static_cast<char*>(id->data), id->sz, [&] { return 'a' + random() % 26; });
    return C_SUCCESS;
  };
  d.xccl_comm_init_rank = [](size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
    *comm = new C_CCLComm_st{{static_cast<char*>(id->data), id->sz}, size, rank};
    return C_SUCCESS;
  };
  d.xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
  d.xccl_get_comm_name = [](C_CCLComm comm, char* name) {
    strcpy(name, comm->name.c_str());
    return C_SUCCESS;
  };

  d.xccl_all_reduce = [](void* in, void* out, size_t n, C_DataType type, C_CCLReduceOp op, C_CCLComm comm,
                         C_Stream stream) { return reduce(in, out, n, 0, type, op, -1, comm, stream); };
  d.xccl_reduce_scatter = [](void* in, void* out, size_t n, C_DataType type, C_CCLReduceOp op, C_CCLComm comm,
                             C_Stream stream) { return reduce(in, out, n, n, type, op, -1, comm, stream); };
  d.xccl_reduce = [](void* in, void* out, size_t n, C_DataType type, C_CCLReduceOp op, size_t root,
                     C_CCLComm comm,
                     C_Stream stream) { return reduce(in, out, n, 0, type, op, root, comm, stream); };
  d.xccl_all_gather = [](void* in, void* out, size_t n, C_DataType type, C_CCLComm comm, C_Stream stream) {
    enqueue(stream, [=, bytes = n * size_of(type)] {
      for (size_t to = 0; to < comm->size; ++to) comm->send(to, in, bytes);
      for (size_t from = 0; from < comm->size; ++from)
        comm->receive(from, static_cast<char*>(out) + from * bytes, bytes);
    });
    return C_SUCCESS;
  };
  d.xccl_broadcast = [](void* data, size_t n, C_DataType type, size_t root, C_CCLComm comm, C_Stream stream) {
    enqueue(stream, [=] {
      if (comm->rank != root) return comm->receive(root, data, n * size_of(type));
      for (size_t to = 0; to < comm->size; ++to)
        if (to != root) comm->send(to, data, n * size_of(type));
    });
    return C_SUCCESS;
  };

  // Paddle makes all-to-all, scatter and gather of these.
  d.xccl_send = [](void* data, size_t n, C_DataType type, size_t to, C_CCLComm comm, C_Stream stream) {
    enqueue(stream, [=] { comm->send(to, data, n * size_of(type), 'p'); });
    return C_SUCCESS;
  };
  d.xccl_recv = [](void* data, size_t n, C_DataType type, size_t from, C_CCLComm comm, C_Stream stream) {
    enqueue(stream, [=] { comm->receive(from, data, n * size_of(type), 'p'); });
    return C_SUCCESS;
  };
}

}  // namespace sim
