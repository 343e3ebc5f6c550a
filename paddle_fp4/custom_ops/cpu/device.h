// The CPU's implementation of the kernel interface.
#pragma once

#include <string>

#include "gemm_paths.h"
#include "kernels.h"
#include "scales.h"

namespace fp4::cpu {

const OptimizerKernels& optimizer_kernels();

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(const char* onednn_path);

  const char* describe() const override { return description_.c_str(); }
  void amax(const Context&, const Source&, bool finite_only, float* out) const override;
  void quantize(const Context&, const QuantizeArgs&) const override;
  void expand(const Context&, const ExpandArgs&) const override;
  void cast_transpose(const Context&, const CastTransposeArgs&) const override;
  void evaluate(const Context&, const EvaluateArgs&) const override;
  void balance(const Context&, const BalanceArgs&) const override;
  void gemm(const Context&, const GemmArgs&) const override;
  void dge(const Context&, const DgeArgs&) const override;
  void sum(const Context&, const SumArgs&) const override;
  void wire_encode(const Context&, const WireEncodeArgs&) const override;
  void wire_sum(const Context&, const WireSumArgs&) const override;
  const OptimizerKernels& optimizer() const override { return optimizer_kernels(); }
  void together(const Context&, const std::vector<int64_t>& sizes, const NumberedCall&) const override;
  void warn_through(void (*warn)(const char*)) const override;

 private:
  GemmPaths paths_;
  std::string description_;
};

// The amax that a source's scale comes from, given its current one. Advances the history.
inline float ranged_amax(const TensorRange& range, const Source& source, float current) {
  if (!range.history) return current;
  const bool is_empty = source.rows * source.cols == 0;
  advance_history(range.history, range.history_length, is_empty ? quiet_nan() : current, range.next_history);
  return delayed_amax(history_amax(range.history, range.history_length), current, range.margin,
                      range.corrects);
}

}  // namespace fp4::cpu
