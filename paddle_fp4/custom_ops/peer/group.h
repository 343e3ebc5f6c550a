// A peer group, and the base of the ops that use one.
#pragma once

#include "call.h"
#include "window.h"

namespace fp4::peer {

struct Group {
  // `library` holds the transport, unless it is empty. A group is never destroyed: its watching thread runs
  // until the process ends.
  static Group& create(const std::string& library, int rank, int size);
  Group(int rank, int size, std::unique_ptr<Transport> transport);
  int64_t bytes_sent() const;

  int number = -1;  // an op's option `group`
  Ranks ranks;
  std::vector<Window> windows;
  std::string next_call;  // the caller's description of it, which the ranks compare
};

// On a GPU: how many ranks' rows one GEMM should take. A small GEMM leaves multiprocessors idle, and a large
// one waits for more copies that nothing hides. `bytes` and `flops` are those of one rank's rows.
int ranks_per_gemm(int ranks, double bytes, double flops);

#define FP4_PEER_OPTIONS "group ranks slot phase split_rows wire"

// What the three fused ops share. Ranks form subgroups of neighbours, and one GEMM takes a subgroup's rows:
// at least `split_rows` of them where there are so many, or with 0 as `ranks_per_gemm` says.
//
// phase=start queues the sends and gives no output. phase=finish, with the same inputs, gives the outputs.
// Between the two, the copies run beside whatever else is computed. The default does both.
class Operation {
 public:
  explicit Operation(const Call& call);

  const int size;
  const bool is_8_bit;  // with wire=8, what is sent is in the format of wire_format.h
  bool starts() const { return phase_ != Phase::finish; }
  bool finishes() const { return phase_ != Phase::start; }

  // Calls `start` and `finish` as the phase asks, with the window open. The members below are for them.
  void run(int64_t window_bytes, const std::function<void()>& start, const std::function<void()>& finish);

  int rank() const { return group_->ranks.rank; }
  int subgroup_size(int64_t rows, int64_t row_bytes, const GemmArgs& gemm) const;
  // The rank to talk to at a step. Steps go through this rank's own subgroup, then through each later one on
  // the ring; negative steps through the earlier ones. Each step is a permutation of the ranks, so no link is
  // shared.
  int partner(int step, int subgroup) const {
    const int first_of_subgroup = (rank() / subgroup * subgroup + step / subgroup * subgroup + size) % size;
    const int within_subgroup = (rank() + size + step) % subgroup;
    return first_of_subgroup + within_subgroup;
  }
  Window& window() const { return *window_; }
  void* stream() const { return call_.context().stream; }
  void* fork() const { return group_->ranks.transport().fork(stream()); }

 private:
  enum class Phase { whole, start, finish };

  const Call& call_;
  const Phase phase_;
  Group* group_ = nullptr;
  Window* window_ = nullptr;
};

}  // namespace fp4::peer
