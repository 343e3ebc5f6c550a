#include "program.h"

#include <algorithm>

#include "pytree.h"

namespace fp4::python {
namespace {

// Puts slots in the order of the op's inputs or outputs, with -1 for a name that has none.
std::vector<int> in_order(const Op& op, const Names& names, const std::map<std::string, int>& slots) {
  std::vector<int> ordered(names.size(), -1);
  for (const auto& [name, slot] : slots) ordered[op.position(names, name)] = slot;
  return ordered;
}

void find_slots(const std::vector<int>& numbers, std::vector<Slot>& slots, Slot** found) {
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

void Program::add_callback(py::function function, std::vector<int> inputs, std::vector<int> outputs) {
  instructions_.push_back({nullptr, std::move(function), std::move(inputs), std::move(outputs)});
}

void Program::finish(const std::vector<int>& layouts, py::object result) {
  for (const int layout : layouts) layouts_.push_back(ExpertLayout(layout));
  result_ = std::move(result);
  std::vector<bool> needed_later(layouts.size());
  for (const int slot : result_slots(result_)) needed_later.at(slot) = true;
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

py::object Program::run(const Device& device, const py::list& arguments,
                        const std::optional<std::vector<int64_t>>& counts) const {
  std::vector<Slot> slots(layouts_.size());
  std::optional<Experts> experts;
  if (counts) experts.emplace(device, *counts);
  for (size_t i = 0; i < arguments.size(); ++i) {
    slots.at(i).object = arguments[i];
    if (experts) experts->split(slots[i], layouts_[i]);
  }
  for (const Instruction& instruction : instructions_) {
    if (experts) {
      run_op(*experts, instruction, slots);
    } else if (instruction.op) {
      run_op(device, instruction, slots);
    } else {
      run_callback(instruction, slots);
    }
    for (const int slot : instruction.last_uses) slots[slot].object = {};
  }
  return fill_result(result_, slots);
}

void Program::run_callback(const Instruction& instruction, std::vector<Slot>& slots) {
  py::tuple inputs(instruction.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = slots[instruction.inputs[i]].object;
  const py::sequence outputs = instruction.function(*inputs);
  for (size_t i = 0; i < instruction.outputs.size(); ++i) slots[instruction.outputs[i]].object = outputs[i];
}

void Program::run_op(const Device& device, const Instruction& instruction, std::vector<Slot>& slots) {
  Slot *inputs[kMaxOpTensors], *outputs[kMaxOpTensors];
  find_slots(instruction.inputs, slots, inputs);
  find_slots(instruction.outputs, slots, outputs);
  if (instruction.sizes.empty()) return device.run(*instruction.op, inputs, instruction.options, outputs);
  Options options = instruction.options;
  for (const Size& size : instruction.sizes)
    options[size.option] = device.describe(slots[size.slot]).shape[size.axis];
  device.run(*instruction.op, inputs, options, outputs);
}

void Program::run_op(const Experts& experts, const Instruction& instruction, std::vector<Slot>& slots) const {
  if (!instruction.op)
    throw std::logic_error("A program that runs for each expert can't call back into Python.");
  Slot *inputs[kMaxOpTensors], *outputs[kMaxOpTensors];
  find_slots(instruction.inputs, slots, inputs);
  find_slots(instruction.outputs, slots, outputs);
  std::vector<ExpertLayout> layouts;
  for (const int slot : instruction.outputs)
    layouts.push_back(slot < 0 ? ExpertLayout::flat : layouts_[slot]);
  std::vector<SizeOption> sizes;
  for (const Size& size : instruction.sizes) sizes.push_back({size.option, &slots[size.slot], size.axis});
  experts.run(*instruction.op, inputs, instruction.options, sizes, outputs, layouts.data());
}

}  // namespace fp4::python
