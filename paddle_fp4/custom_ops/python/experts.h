// Runs an op once for each expert, on arrays that hold all the experts' parts end to end.
#pragma once

#include "device.h"

namespace fp4::python {

// How an array holds those parts. core/recorder.py has the same numbers.
enum class Parts {
  rows,     // each has a row for each of its tokens: [all tokens, ...]
  stacked,  // all have one shape: [experts, ...]
  flat,     // their shapes differ in another way: [all elements]. It never leaves its program
};

// An option that takes the length of an axis of each expert's own part.
struct OwnLength {
  int option;
  const Slot* slot;
  int axis;
};

class Experts {
 public:
  // `counts` are the experts' tokens.
  Experts(const Device& device, std::vector<int64_t> counts);

  // Finds each expert's part of an argument.
  void split(Slot& slot, Parts parts) const;
  // As `Device::run`. `parts` is that of each output.
  void run(const Op& op, Slot* const* inputs, const Options& options, const std::vector<OwnLength>& lengths,
           Slot* const* outputs, const Parts* parts) const;

 private:
  // Allocates one array for the slot's parts, whose shapes are known.
  void join(Slot& slot, Parts parts, PyObject* like) const;

  const Device& device_;
  const std::vector<int64_t> counts_;
  std::vector<size_t> twins_;  // for each expert, the first with as many tokens, and so with the same shapes
};

}  // namespace fp4::python
