// Runs ops on a framework's tensors, which it reaches as Python objects.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "op.h"

namespace fp4::python {

namespace py = pybind11;

// A Python object and, once an op has looked at it, its memory.
struct Slot {
  py::object object;
  Fp4Tensor tensor{nullptr, DType::u8, -1, {}};
  std::vector<Fp4Tensor> of_experts;  // each one's part of it, in a pass over experts
};

// None is an option that is not given.
Options read_options(const Op& op, const py::dict& given);

// Arrays through an object with the methods dtype, is_dense, address, empty and stream.
std::shared_ptr<const Fp4Arrays> arrays_through(py::object methods);
DType dtype_named(const std::string& name);
py::list shape_of(const Fp4Tensor& tensor);

// Holds what kernels ask for as they run, on the device of `like`.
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
  // `name` is that of loaded kernels.
  Device(std::string name, std::shared_ptr<const Fp4Arrays> arrays)
      : name_(std::move(name)), arrays_(std::move(arrays)) {}

  const Fp4Arrays& arrays() const { return *arrays_; }
  bool is_cpu() const { return name_ == "cpu"; }
  const Kernels& kernels() const { return find_device(name_); }
  // Replaces an array that is not dense with a copy.
  const Fp4Tensor& describe(Slot& slot) const;
  // Inputs and outputs are in the op's order. A null input is not given, and a null output is not kept.
  void run(const Op& op, Slot* const* inputs, const Options& options, Slot* const* outputs) const;
  py::dict run_by_name(const std::string& op, const py::dict& inputs, const py::dict& options) const;

 private:
  const std::string name_;
  const std::shared_ptr<const Fp4Arrays> arrays_;
};

// No op has more inputs, or more outputs.
constexpr size_t kMostArrays = 24;

}  // namespace fp4::python
