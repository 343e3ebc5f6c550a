// Finds the exact quantiles that a group is clamped to, and stores and restores the outliers beyond them.
#pragma once

#include <vector>

#include "kernels.h"

namespace fp4::cpu {

struct GroupRange {
  float low, high;
  float amax;            // after clamping
  float unclamped_amax;  // before clamping
};

// It keeps its working memory between groups, so each thread needs its own.
class QuantileClamper {
 public:
  explicit QuantileClamper(const QuantizeArgs& args) : args_(args) {}
  // Also fills the group's bounds and outlier slots, where the output has them.
  GroupRange measure(const float* values, int64_t count, int64_t group);

 private:
  void find_candidates(const float* values, int64_t count);
  std::pair<float, float> select_bounds();
  void store_outliers(const float* values, const GroupRange& range, int64_t group);

  const QuantizeArgs& args_;
  std::vector<float> lane_low_, lane_high_, candidate_values_;
  std::vector<int64_t> candidates_;
};

// Writes a group's outliers over their codes' places in `out`, which `expand` has otherwise filled.
void restore_outliers(const ExpandArgs& args, int64_t group);

}  // namespace fp4::cpu
