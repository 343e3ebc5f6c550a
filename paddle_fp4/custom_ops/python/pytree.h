// Walks a traced function's arguments and results natively, because Python would be too slow at every call.
// `map_tensors` in core/tracing/pytree.py visits the tensors in the same order.
#pragma once

#include "device.h"

namespace fp4::python {

// Returns (key, tensors) for arguments that are nested tuples, named tuples and lists.
//
// The key holds all that a trace may depend on: each tensor's dtype and shape, each `flat_tree_type`'s
// treedef, and every other leaf as it is. It leaves out the number of rows of any tensor under an argument
// or a field whose name is in `per_token`.
py::tuple flatten_arguments(const Device& device, const py::dict& arguments, const py::dict& per_token,
                            py::handle flat_tree_type);

// Returns the slot numbers in a traced result.
std::vector<int> result_slots(py::handle result);

// Returns a copy of a traced result, with each slot number replaced by that slot's tensor.
py::object fill_result(py::handle result, const std::vector<Slot>& slots);

}  // namespace fp4::python
