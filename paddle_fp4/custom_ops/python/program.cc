#include "program.h"

#include <algorithm>

namespace fp4::python {
namespace {

bool is_bundle(py::handle argument) { return PyTuple_Check(argument.ptr()); }
py::handle form_of(py::handle bundle) { return PyTuple_GET_ITEM(bundle.ptr(), 0); }

template <typename Visit>
void for_each_array(const py::tuple& arguments, Visit visit) {
  for (const py::handle argument : arguments) {
    if (is_bundle(argument)) {
      for (const py::handle array : py::handle(PyTuple_GET_ITEM(argument.ptr(), 1))) visit(array);
    } else if (!argument.is_none()) {
      visit(argument);
    }
  }
}

py::object fill_in(py::handle result, const std::vector<Slot>& slots) {
  if (result.is_none()) return py::none();
  if (!is_bundle(result)) return slots[PyLong_AsLong(result.ptr())].object;
  const auto numbers = py::reinterpret_borrow<py::tuple>(PyTuple_GET_ITEM(result.ptr(), 1));
  py::tuple arrays(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) arrays[i] = fill_in(numbers[i], slots);
  return py::make_tuple(form_of(result), arrays);
}

std::vector<int> in_order(const Op& op, const Names& names, const std::map<std::string, int>& slots) {
  std::vector<int> ordered(names.size(), -1);
  for (const auto& [name, slot] : slots) ordered[op.position(names, name)] = slot;
  return ordered;
}

void locate(const std::vector<int>& numbers, std::vector<Slot>& slots, Slot** found) {
  for (const int number : numbers) *found++ = number < 0 ? nullptr : &slots[number];
}

}  // namespace

void Program::add_op(const std::string& name, const std::map<std::string, int>& inputs,
                     const py::dict& options, const std::map<std::string, std::pair<int, int>>& sizes,
                     const std::map<std::string, int>& outputs) {
  const Op& op = Op::named(name);
  Instruction instruction{
      &op, {}, in_order(op, op.inputs, inputs), in_order(op, op.outputs, outputs), read_options(op, options)};
  for (const auto& [option, place] : sizes) {
    instruction.sizes.push_back({op.position(op.options, option), place.first, place.second});
  }
  instructions_.push_back(std::move(instruction));
}

void Program::add_call(py::function function, std::vector<int> inputs, std::vector<int> outputs) {
  instructions_.push_back({nullptr, std::move(function), std::move(inputs), std::move(outputs)});
}

void Program::finish(const std::vector<int>& parts, const py::tuple& results) {
  for (const int kind : parts) parts_.push_back(Parts(kind));
  results_ = results;
  std::vector<bool> needed_later(parts.size());
  for_each_array(results, [&](py::handle slot) { needed_later.at(slot.cast<int>()) = true; });
  for (auto instruction = instructions_.rbegin(); instruction != instructions_.rend(); ++instruction) {
    const auto use = [&](int slot) {
      if (slot < 0 || needed_later.at(slot)) return;
      needed_later[slot] = true;
      instruction->last_uses.push_back(slot);
    };
    std::for_each(instruction->inputs.begin(), instruction->inputs.end(), use);
    std::for_each(instruction->outputs.begin(), instruction->outputs.end(), use);
    for (const Size& size : instruction->sizes) use(size.slot);
  }
}

py::tuple Program::run(const Device& device, const py::tuple& arguments,
                       const std::optional<std::vector<int64_t>>& counts) const {
  std::vector<Slot> slots(parts_.size());
  std::optional<Experts> experts;
  if (counts) experts.emplace(device, *counts);
  size_t next = 0;
  for_each_array(arguments, [&](py::handle array) {
    slots.at(next).object = py::reinterpret_borrow<py::object>(array);
    if (experts) experts->split(slots[next], parts_[next]);
    ++next;
  });
  for (const Instruction& instruction : instructions_) {
    if (experts) {
      run_op(*experts, instruction, slots);
    } else {
      instruction.op ? run_op(device, instruction, slots) : call(instruction, slots);
    }
    for (const int slot : instruction.last_uses) slots[slot].object = {};
  }
  py::tuple results(results_.size());
  for (size_t i = 0; i < results_.size(); ++i) results[i] = fill_in(results_[i], slots);
  return results;
}

void Program::call(const Instruction& instruction, std::vector<Slot>& slots) {
  py::tuple inputs(instruction.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = slots[instruction.inputs[i]].object;
  const py::sequence outputs = instruction.function(*inputs);
  for (size_t i = 0; i < instruction.outputs.size(); ++i) slots[instruction.outputs[i]].object = outputs[i];
}

void Program::run_op(const Device& device, const Instruction& instruction, std::vector<Slot>& slots) {
  Slot *inputs[kMostArrays], *outputs[kMostArrays];
  locate(instruction.inputs, slots, inputs);
  locate(instruction.outputs, slots, outputs);
  if (instruction.sizes.empty()) return device.run(*instruction.op, inputs, instruction.options, outputs);
  Options options = instruction.options;
  for (const Size& size : instruction.sizes)
    options[size.option] = device.describe(slots[size.slot]).shape[size.axis];
  device.run(*instruction.op, inputs, options, outputs);
}

void Program::run_op(const Experts& experts, const Instruction& instruction, std::vector<Slot>& slots) const {
  if (!instruction.op) throw std::logic_error("A pass over experts can't call Python.");
  Slot *inputs[kMostArrays], *outputs[kMostArrays];
  locate(instruction.inputs, slots, inputs);
  locate(instruction.outputs, slots, outputs);
  std::vector<Parts> parts;
  for (const int slot : instruction.outputs) parts.push_back(slot < 0 ? Parts::flat : parts_[slot]);
  std::vector<OwnLength> lengths;
  for (const Size& size : instruction.sizes) lengths.push_back({size.option, &slots[size.slot], size.axis});
  experts.run(*instruction.op, inputs, instruction.options, lengths, outputs, parts.data());
}

py::tuple recording_key(const Device& device, const py::tuple& arguments, size_t by_token) {
  py::tuple key(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const py::handle argument = arguments[i];
    if (argument.is_none() || is_bundle(argument)) {
      key[i] = argument.is_none() ? argument : form_of(argument);
      continue;
    }
    Fp4Tensor tensor;
    device.arrays().describe(argument.ptr(), tensor);
    int64_t facts[1 + Fp4Tensor::kMaxRank] = {int64_t(tensor.dtype)};
    std::copy_n(tensor.shape, tensor.rank, facts + 1);
    if (i < by_token) facts[1] = -1;
    key[i] = py::bytes(reinterpret_cast<const char*>(facts), (1 + tensor.rank) * sizeof facts[0]);
  }
  return key;
}

}  // namespace fp4::python
