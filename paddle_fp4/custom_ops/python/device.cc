#include "device.h"

#include <algorithm>

namespace fp4::python {
namespace {

class ArraysThroughMethods final : public Fp4Arrays {
 public:
  explicit ArraysThroughMethods(py::object methods) : methods_(std::move(methods)) {}

  bool describe(PyObject* object, Fp4Tensor& tensor) const override {
    const py::handle array(object);
    const py::tuple shape(array.attr("shape"));
    if (shape.size() > Fp4Tensor::kMaxRank)
      throw std::invalid_argument("An fp4 op got a tensor with too many axes.");
    tensor = {nullptr, dtype_named(py::str(methods_.attr("dtype")(array))), int32_t(shape.size()), {}};
    for (size_t axis = 0; axis < shape.size(); ++axis) tensor.shape[axis] = shape[axis].cast<int64_t>();
    if (!methods_.attr("is_dense")(array).cast<bool>()) return false;
    tensor.data = pointer(methods_.attr("address")(array));
    return true;
  }
  bool on_one_device(PyObject*, PyObject*) const override { return true; }
  PyObject* allocate(PyObject*, Fp4Tensor& tensor) const override {
    py::object array = methods_.attr("empty")(shape_of(tensor), kDTypeNames[int(tensor.dtype)]);
    tensor.data = pointer(methods_.attr("address")(array));
    return array.release().ptr();
  }
  void* stream(PyObject*) const override { return pointer(methods_.attr("stream")()); }

 private:
  static void* pointer(const py::object& address) {
    return reinterpret_cast<void*>(address.cast<uintptr_t>());
  }

  const py::object methods_;
};

}  // namespace

void* Scratch::allocate(void* owner, int64_t bytes) {
  const py::gil_scoped_acquire gil;
  auto& self = *static_cast<Scratch*>(owner);
  Fp4Tensor tensor{nullptr, DType::u8, 1, {std::max<int64_t>(bytes, 1)}};
  self.held_.push_back(py::reinterpret_steal<py::object>(self.arrays_.allocate(self.like_, tensor)));
  return tensor.data;
}

Options read_options(const Op& op, const py::dict& by_name) {
  Options options(op.options.size());
  for (const auto& [name, value] : by_name) {
    Value& option = options[op.position(op.options, name.cast<std::string_view>())];
    if (py::isinstance<py::str>(value)) {
      option = value.cast<std::string>();
    } else if (PyIndex_Check(value.ptr())) {
      option = value.cast<int64_t>();
    } else if (!value.is_none()) {
      option = value.cast<double>();
    }
  }
  return options;
}

std::shared_ptr<const Fp4Arrays> arrays_through(py::object methods) {
  return std::make_shared<ArraysThroughMethods>(std::move(methods));
}

DType dtype_named(const std::string& name) {
  const auto found = std::find(std::begin(kDTypeNames), std::end(kDTypeNames), name);
  if (found == std::end(kDTypeNames)) throw std::invalid_argument("No fp4 op takes the dtype " + name + ".");
  return DType(found - std::begin(kDTypeNames));
}

py::list shape_of(const Fp4Tensor& tensor) {
  py::list shape;
  for (int axis = 0; axis < tensor.rank; ++axis) shape.append(tensor.shape[axis]);
  return shape;
}

const Fp4Tensor& Device::describe(Slot& slot) const {
  if (slot.tensor.rank < 0 && !arrays_->describe(slot.object.ptr(), slot.tensor)) {
    // Paddle and torch make a contiguous copy with `contiguous`, and NumPy with `copy`.
    slot.object = slot.object.attr(py::hasattr(slot.object, "contiguous") ? "contiguous" : "copy")();
    if (!arrays_->describe(slot.object.ptr(), slot.tensor))
      throw std::invalid_argument("An fp4 op could not make a tensor contiguous.");
  }
  return slot.tensor;
}

void Device::run(const Op& op, Slot* const* inputs, const Options& options, Slot* const* outputs) const {
  Fp4Tensor input_tensors[kMaxOpTensors] = {}, output_tensors[kMaxOpTensors];
  PyObject* like = nullptr;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    input_tensors[i] = inputs[i] ? describe(*inputs[i]) : Slot{}.tensor;
    if (!inputs[i]) continue;
    like = like ? like : inputs[i]->object.ptr();
    if (input_tensors[i].data && !arrays_->on_one_device(like, inputs[i]->object.ptr())) {
      op.fail("the inputs are on different devices");
    }
  }
  infer(op, input_tensors, options, output_tensors);
  if (!like) op.fail("it needs an input");

  Scratch scratch(*arrays_, like);
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (output_tensors[i].rank < 0) continue;
    if (!outputs[i]) throw std::logic_error("An op gave an output that it did not give when it was traced.");
    outputs[i]->object = py::reinterpret_steal<py::object>(arrays_->allocate(like, output_tensors[i]));
    outputs[i]->tensor = output_tensors[i];
  }
  const Context context = scratch.context();
  // gloo's collectives run on a Python thread beside the kernels.
  const py::gil_scoped_release release_gil;
  fp4::run(op, input_tensors, options, output_tensors, kernels(), context);
}

py::dict Device::run_by_name(const std::string& name, const py::dict& inputs, const py::dict& options) const {
  const Op& op = Op::named(name);
  Slot input_slots[kMaxOpTensors], output_slots[kMaxOpTensors];
  Slot *from[kMaxOpTensors] = {}, *to[kMaxOpTensors];
  for (const auto& [input, array] : inputs) {
    if (array.is_none()) continue;
    const int i = op.position(op.inputs, input.cast<std::string_view>());
    input_slots[i].object = py::reinterpret_borrow<py::object>(array);
    from[i] = &input_slots[i];
  }
  for (size_t i = 0; i < op.outputs.size(); ++i) to[i] = &output_slots[i];
  run(op, from, read_options(op, options), to);
  py::dict outputs;
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (output_slots[i].object) outputs[py::str(op.outputs.words[i])] = output_slots[i].object;
  }
  return outputs;
}

}  // namespace fp4::python
