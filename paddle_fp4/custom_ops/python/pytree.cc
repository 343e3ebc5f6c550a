#include "pytree.h"

#include <algorithm>

namespace fp4::python {
namespace {

class Flattener {
 public:
  Flattener(const Device& device, const py::dict& per_token, py::handle flat_tree_type)
      : device_(device), per_token_(per_token), flat_tree_type_(flat_tree_type) {}

  bool is_per_token(py::handle name) const { return PyDict_Contains(per_token_.ptr(), name.ptr()) == 1; }

  // Returns the key of `node`, and appends its tensors to `tensors`.
  py::object visit(py::handle node, bool per_token) {
    static const py::handle shape = PyUnicode_InternFromString("shape");
    if (py::type::handle_of(node).is(flat_tree_type_)) return visit_flat_tree(node);
    if (PyTuple_Check(node.ptr()) || PyList_Check(node.ptr())) return visit_sequence(node, per_token);
    if (py::hasattr(node, shape)) return visit_tensor(node, per_token);
    return py::reinterpret_borrow<py::object>(node);
  }

  py::list tensors;

 private:
  py::object visit_flat_tree(py::handle node) {
    static const py::handle tensors_field = PyUnicode_InternFromString("tensors");
    static const py::handle treedef_field = PyUnicode_InternFromString("treedef");
    for (const py::handle tensor : node.attr(tensors_field)) tensors.append(tensor);
    return node.attr(treedef_field);
  }

  py::object visit_sequence(py::handle node, bool per_token) {
    static const py::handle fields = PyUnicode_InternFromString("_fields");
    const bool is_named = !PyTuple_CheckExact(node.ptr()) && !PyList_Check(node.ptr());
    const py::tuple names = is_named ? py::tuple(node.attr(fields)) : py::tuple();
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(node.ptr());
    py::tuple key(count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      const bool item_per_token = per_token || (is_named && is_per_token(PyTuple_GET_ITEM(names.ptr(), i)));
      py::object item_key = visit(PySequence_Fast_GET_ITEM(node.ptr(), i), item_per_token);
      PyTuple_SET_ITEM(key.ptr(), i, item_key.release().ptr());
    }
    return std::move(key);
  }

  py::object visit_tensor(py::handle node, bool per_token) {
    tensors.append(node);
    Fp4Tensor tensor;
    device_.arrays().describe(node.ptr(), tensor);
    int64_t dtype_and_shape[1 + Fp4Tensor::kMaxRank] = {int64_t(tensor.dtype)};
    int64_t* shape = dtype_and_shape + 1;
    std::copy_n(tensor.shape, tensor.rank, shape);
    if (per_token) shape[0] = -1;
    return py::bytes(reinterpret_cast<const char*>(dtype_and_shape), (1 + tensor.rank) * sizeof(int64_t));
  }

  const Device& device_;
  const py::dict& per_token_;
  const py::handle flat_tree_type_;
};

}  // namespace

py::tuple flatten_arguments(const Device& device, const py::dict& arguments, const py::dict& per_token,
                            py::handle flat_tree_type) {
  Flattener flattener(device, per_token, flat_tree_type);
  py::tuple key(arguments.size());
  size_t next = 0;
  for (const auto& [name, value] : arguments)
    key[next++] = flattener.visit(value, flattener.is_per_token(name));
  return py::make_tuple(key, flattener.tensors);
}

std::vector<int> result_slots(py::handle result) {
  if (PyLong_Check(result.ptr())) return {result.cast<int>()};
  std::vector<int> slots;
  if (!PyTuple_Check(result.ptr())) return slots;
  for (const py::handle item : result) {
    for (const int slot : result_slots(item)) slots.push_back(slot);
  }
  return slots;
}

py::object fill_result(py::handle result, const std::vector<Slot>& slots) {
  if (PyLong_Check(result.ptr())) return slots[PyLong_AsLong(result.ptr())].object;
  if (!PyTuple_Check(result.ptr())) return py::reinterpret_borrow<py::object>(result);
  const Py_ssize_t count = PyTuple_GET_SIZE(result.ptr());
  py::tuple items(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(items.ptr(), i, fill_result(PyTuple_GET_ITEM(result.ptr(), i), slots).release().ptr());
  }
  if (PyTuple_CheckExact(result.ptr())) return std::move(items);
  // `tuple.__new__(type, items)`, which makes a named tuple without running its Python constructor.
  PyObject* named = PyTuple_Type.tp_new(Py_TYPE(result.ptr()), py::make_tuple(items).ptr(), nullptr);
  if (!named) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(named);
}

}  // namespace fp4::python
