// Runs an op once for each expert, on tensors that hold all the experts' parts back to back.
#pragma once

#include "device.h"

namespace fp4::python {

// How a tensor holds those parts. core/tracing/tracer.py has the same numbers.
enum class ExpertLayout {
  rows,     // each has a row for each of its tokens: [all tokens, ...]
  stacked,  // all have one shape: [experts, ...]
  flat,     // their shapes differ in another way: [all elements]. It never leaves its program
};

// An option whose value is the length of an axis of the expert's part of `slot`.
struct SizeOption {
  int option;
  const Slot* slot;
  int axis;
};

class Experts {
 public:
  // `counts` holds each expert's number of tokens.
  Experts(const Device& device, std::vector<int64_t> counts);

  // Finds each expert's part of an argument.
  void split(Slot& slot, ExpertLayout layout) const;
  // As `Device::run`. `layouts` has one entry for each output.
  void run(const Op& op, Slot* const* inputs, const Options& options,
           const std::vector<SizeOption>& size_options, Slot* const* outputs,
           const ExpertLayout* layouts) const;

 private:
  // Allocates one tensor for the slot's parts, whose shapes are known.
  void allocate(Slot& slot, ExpertLayout layout, PyObject* like) const;

  const Device& device_;
  const std::vector<int64_t> counts_;
  // For each expert, the first one with as many tokens. Shapes are inferred once for each distinct count.
  std::vector<size_t> first_alike_;
};

}  // namespace fp4::python
