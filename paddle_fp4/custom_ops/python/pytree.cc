#include "pytree.h"

namespace fp4::python {
namespace {

// Returns a class attribute, or null. Unlike `hasattr`, it never runs a property.
PyObject* class_attribute(py::handle object, py::handle name) {
  return _PyType_Lookup(Py_TYPE(object.ptr()), name.ptr());
}

class Flattener {
 public:
  Flattener(const Device& device, const py::dict& per_token, py::handle flat_tree_type)
      : device_(device), per_token_(per_token), flat_tree_type_(flat_tree_type) {
    structure_.reserve(128);
    statics_.reserve(32);
  }

  bool is_per_token(py::handle name) const { return PyDict_Contains(per_token_.ptr(), name.ptr()) == 1; }

  void visit(py::handle node, bool per_token) {
    static const py::handle shape = PyUnicode_InternFromString("shape");
    if (py::type::handle_of(node).is(flat_tree_type_)) {
      visit_flat_tree(node);
    } else if (PyTuple_Check(node.ptr()) || PyList_Check(node.ptr())) {
      visit_sequence(node, per_token);
    } else if (class_attribute(node, shape)) {
      visit_tensor(node, per_token);
    } else {
      visit_static(node);
    }
  }

  // The structure and the shapes as one string of bytes, followed by the static leaves.
  py::tuple key() const {
    py::tuple key(1 + statics_.size());
    py::bytes structure(reinterpret_cast<const char*>(structure_.data()),
                        structure_.size() * sizeof(int64_t));
    PyTuple_SET_ITEM(key.ptr(), 0, structure.release().ptr());
    size_t next = 1;
    for (const py::handle leaf : statics_) PyTuple_SET_ITEM(key.ptr(), next++, leaf.inc_ref().ptr());
    return key;
  }
  const py::list& tensors() const { return tensors_; }

 private:
  enum Node : int64_t { kSequence, kTensor, kStatic };

  void visit_flat_tree(py::handle node) {
    static const py::handle tensors = PyUnicode_InternFromString("tensors");
    static const py::handle treedef = PyUnicode_InternFromString("treedef");
    for (const py::handle tensor : node.attr(tensors)) tensors_.append(tensor);
    visit_static(node.attr(treedef));
  }

  void visit_sequence(py::handle node, bool per_token) {
    static const py::handle fields = PyUnicode_InternFromString("_fields");
    PyObject* names = class_attribute(node, fields);
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(node.ptr());
    structure_.insert(structure_.end(), {kSequence, count});
    for (Py_ssize_t i = 0; i < count; ++i) {
      const bool item_per_token = per_token || (names && is_per_token(PyTuple_GET_ITEM(names, i)));
      visit(PySequence_Fast_GET_ITEM(node.ptr(), i), item_per_token);
    }
  }

  void visit_tensor(py::handle node, bool per_token) {
    tensors_.append(node);
    Fp4Tensor tensor;
    device_.arrays().describe(node.ptr(), tensor);
    if (per_token) tensor.shape[0] = -1;
    structure_.insert(structure_.end(), {kTensor, int64_t(tensor.dtype), tensor.rank});
    structure_.insert(structure_.end(), tensor.shape, tensor.shape + tensor.rank);
  }

  void visit_static(py::handle node) {
    structure_.push_back(kStatic);
    statics_.push_back(node);
  }

  const Device& device_;
  const py::dict& per_token_;
  const py::handle flat_tree_type_;
  std::vector<int64_t> structure_;
  std::vector<py::handle> statics_;  // the arguments keep them alive
  py::list tensors_;
};

}  // namespace

py::tuple flatten_arguments(const Device& device, const py::dict& arguments, const py::dict& per_token,
                            py::handle flat_tree_type) {
  Flattener flattener(device, per_token, flat_tree_type);
  for (const auto& [name, value] : arguments) flattener.visit(value, flattener.is_per_token(name));
  return py::make_tuple(flattener.key(), flattener.tensors());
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
