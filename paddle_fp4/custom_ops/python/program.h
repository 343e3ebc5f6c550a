// A recorded pass: op calls with typed options over numbered slots. core/recorder.py writes it.
//
// Each op works out its outputs' shapes as it runs, so one program serves any number of tokens.
#pragma once

#include <map>
#include <optional>

#include "experts.h"

namespace fp4::python {

// An argument or a result is None, an array, or a bundle: the tuple (form, tuple of arrays). The arguments'
// arrays fill the first slots, in order.
class Program {
 public:
  // `sizes` are the options that take the length of an array's axis: (slot, axis).
  void add_op(const std::string& op, const std::map<std::string, int>& inputs, const py::dict& options,
              const std::map<std::string, std::pair<int, int>>& sizes,
              const std::map<std::string, int>& outputs);
  // Calls Python, for a collective. The function returns a sequence, with an item for each output.
  void add_call(py::function function, std::vector<int> inputs, std::vector<int> outputs);
  // Takes each slot's `Parts`, and the results with slots in place of arrays. Every other slot is freed after
  // its last use.
  void finish(const std::vector<int>& parts, const py::tuple& results);

  // With `counts` of tokens it runs for that many experts, in step, on arrays that hold them all.
  py::tuple run(const Device& device, const py::tuple& arguments,
                const std::optional<std::vector<int64_t>>& counts) const;

 private:
  struct Size {
    int option, slot, axis;
  };
  struct Instruction {
    const Op* op;  // null for a call
    py::function function;
    std::vector<int> inputs, outputs;  // -1: not given, or not produced
    Options options;
    std::vector<Size> sizes;
    std::vector<int> last_uses;
  };

  static void call(const Instruction& instruction, std::vector<Slot>& slots);
  static void run_op(const Device& device, const Instruction& instruction, std::vector<Slot>& slots);
  void run_op(const Experts& experts, const Instruction& instruction, std::vector<Slot>& slots) const;

  std::vector<Instruction> instructions_;
  std::vector<Parts> parts_;  // of each slot
  py::tuple results_;
};

// All that a recording may depend on: each array's dtype and shape, and each bundle's form. The first
// `by_token` arguments may have any number of rows.
py::tuple recording_key(const Device& device, const py::tuple& arguments, size_t by_token);

}  // namespace fp4::python
