// A traced function as a list of op calls over numbered slots. core/tracing/tracer.py writes it.
//
// Each op works out its output shapes as it runs, so one program serves any number of tokens.
#pragma once

#include <map>
#include <optional>

#include "experts.h"

namespace fp4::python {

class Program {
 public:
  // `inputs` and `outputs` map the op's names to slots. `sizes` maps each option that depends on the number
  // of tokens to the (slot, axis) whose length is its value.
  void add_op(const std::string& op, const std::map<std::string, int>& inputs, const py::dict& options,
              const std::map<std::string, std::pair<int, int>>& sizes,
              const std::map<std::string, int>& outputs);
  // Adds a call back into Python, for a collective. The function returns one item for each output.
  void add_callback(py::function function, std::vector<int> inputs, std::vector<int> outputs);
  // Takes each slot's `ExpertLayout`, and the result: nested tuples with a slot number for each tensor.
  // Every other slot is freed after its last use.
  void finish(const std::vector<int>& layouts, py::object result);

  // `arguments` are the tensors from `flatten_arguments`, and fill the first slots. With `counts` of tokens,
  // each op runs once for each expert, on tensors that hold all the experts' data.
  py::object run(const Device& device, const py::list& arguments,
                 const std::optional<std::vector<int64_t>>& counts) const;

 private:
  struct Size {
    int option, slot, axis;
  };
  struct Instruction {
    const Op* op;  // null for a callback
    py::function function;
    std::vector<int> inputs, outputs;  // -1: not given, or not produced
    Options options;
    std::vector<Size> sizes;
    std::vector<int> last_uses;
  };

  static void run_callback(const Instruction& instruction, std::vector<Slot>& slots);
  static void run_op(const Device& device, const Instruction& instruction, std::vector<Slot>& slots);
  void run_op(const Experts& experts, const Instruction& instruction, std::vector<Slot>& slots) const;

  std::vector<Instruction> instructions_;
  std::vector<ExpertLayout> layouts_;  // of each slot
  py::object result_;
};

}  // namespace fp4::python
