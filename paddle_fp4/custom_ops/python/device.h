// Runs ops on a framework's tensors, which it reaches as Python objects.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "op.h"

namespace fp4::python {

namespace py = pybind11;

// One value of a program: a Python object and, once an op has used it, its dtype, shape and memory.
struct Slot {
  py::object object;
  Fp4Tensor tensor{nullptr, DType::u8, -1, {}};
  std::vector<Fp4Tensor> per_expert;  // each expert's part, when the program runs for experts
};

// Converts Python options to the op's. An option that is None counts as not given.
Options read_options(const Op& op, const py::dict& given);

// Reaches NumPy's or torch's tensors through an object with the methods dtype, is_dense, address, empty and
// stream. Paddle's binding implements `Fp4Arrays` in C++ instead.
std::shared_ptr<const Fp4Arrays> arrays_through(py::object methods);
DType dtype_named(const std::string& name);
py::list shape_of(const Fp4Tensor& tensor);

// Temporary memory that kernels ask for as they run, on the device of the tensor `like`.
class Scratch {
 public:
  Scratch(const Fp4Arrays& arrays, PyObject* like) : arrays_(arrays), like_(like) {}
  Context context() { return {arrays_.stream(like_), allocate, this}; }

 private:
  static void* allocate(void* owner, int64_t bytes);

  const Fp4Arrays& arrays_;
  PyObject* const like_;
  std::vector<py::object> held_;
};

class Device {
 public:
  // `name` is the name under which `load_device` registered the kernels.
  Device(std::string name, std::shared_ptr<const Fp4Arrays> arrays)
      : name_(std::move(name)), arrays_(std::move(arrays)) {}

  const Fp4Arrays& arrays() const { return *arrays_; }
  bool is_cpu() const { return name_ == "cpu"; }
  const Kernels& kernels() const { return find_device(name_); }
  // Returns the slot's dtype, shape and memory. A tensor that is not contiguous is first replaced by a copy.
  const Fp4Tensor& describe(Slot& slot) const;
  // Inputs and outputs are in the op's order. A null input is not given, and a null output is not kept.
  void run(const Op& op, Slot* const* inputs, const Options& options, Slot* const* outputs) const;
  py::dict run_by_name(const std::string& op, const py::dict& inputs, const py::dict& options) const;

 private:
  const std::string name_;
  const std::shared_ptr<const Fp4Arrays> arrays_;
};

// The most inputs, and the most outputs, that an op may have.
constexpr size_t kMaxOpTensors = 24;

}  // namespace fp4::python
