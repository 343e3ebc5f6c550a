// paddle_fp4.custom_ops._native: devices, programs and peer groups as Python objects. It knows no framework.
#include <pybind11/stl.h>

#include "../peer/group.h"
#include "program.h"
#include "pytree.h"

namespace fp4::python {
namespace {

using ShapeAndDtype = std::pair<std::vector<int64_t>, std::string>;

// Returns the shape and dtype of each output that the op would produce, without running it.
py::dict infer_by_name(const std::string& name, const std::map<std::string, ShapeAndDtype>& inputs,
                       const py::dict& options) {
  const Op& op = Op::named(name);
  std::vector<Fp4Tensor> input_tensors(op.inputs.size(), Slot{}.tensor), output_tensors(op.outputs.size());
  for (const auto& [input, described] : inputs) {
    const auto& [shape, dtype] = described;
    if (shape.size() > Fp4Tensor::kMaxRank) op.fail(input + " has too many axes");
    Fp4Tensor& tensor = input_tensors[op.position(op.inputs, input)];
    tensor = {nullptr, dtype_named(dtype), int32_t(shape.size()), {}};
    std::copy(shape.begin(), shape.end(), tensor.shape);
  }
  infer(op, input_tensors.data(), read_options(op, options), output_tensors.data());
  py::dict outputs;
  for (size_t i = 0; i < output_tensors.size(); ++i) {
    if (output_tensors[i].rank < 0) continue;
    outputs[py::str(op.outputs.words[i])] =
        py::make_tuple(shape_of(output_tensors[i]), kDTypeNames[int(output_tensors[i].dtype)]);
  }
  return outputs;
}

// Returns the widest instruction set of this CPU: 0 baseline, 1 AVX2, 2 AVX-512.
int cpu_level() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

void bind_ops(py::module_& module) {
  module.def("cpu_level", cpu_level);
  module.def("load_device", [](const std::string& name, const std::string& path, const std::string& setting) {
    const Kernels& kernels = load_device(name, path, setting);
    kernels.warn_through([](const char* message) {
      const py::gil_scoped_acquire gil;
      py::module_::import("logging").attr("getLogger")("paddle_fp4").attr("warning")("%s", message);
    });
    return kernels.describe();
  });
  module.def("describe", [](const std::string& name) { return find_device(name).describe(); });
  module.def("multiplies", [](const std::string& name) {
    const TensorCoreFormats found = find_device(name).multiplies();
    return std::tuple(found.fp4, found.fp8, found.e5m2_pairs);
  });
  module.def("signature", [](const std::string& name) {
    return std::pair(Op::named(name).inputs.words, Op::named(name).outputs.words);
  });
  module.def("infer", infer_by_name);

  py::class_<Device>(module, "Device")
      // The address of a binding's Fp4Arrays, which lives as long as the process.
      .def(py::init([](std::string name, uintptr_t arrays) {
        return Device(std::move(name), {reinterpret_cast<const Fp4Arrays*>(arrays), [](const Fp4Arrays*) {}});
      }))
      .def(py::init([](std::string name, py::object methods) {
        return Device(std::move(name), arrays_through(std::move(methods)));
      }))
      .def("run", &Device::run_by_name)
      .def("flatten_arguments", flatten_arguments);

  py::class_<Program>(module, "Program")
      .def(py::init())
      .def("add_op", &Program::add_op)
      .def("add_callback", &Program::add_callback)
      .def("finish", &Program::finish)
      .def("run", &Program::run);
}

void bind_peer(py::module_& module) {
  using peer::Group;
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const peer::BufferUnavailable& error) {
      py::set_error(py::module_::import("paddle_fp4.core.agreement").attr("PeerBufferError"), error.what());
    } catch (const peer::Failure& failure) {
      py::set_error(py::module_::import("paddle_fp4.core.agreement").attr("CommError"), failure.what());
    }
  });
  peer::check_interrupt = [] {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals()) throw py::error_already_set();
  };
  module.def("ranks_per_gemm", peer::ranks_per_gemm);

  py::class_<Group, std::unique_ptr<Group, py::nodelete>>(module, "PeerGroup")
      // An empty `library` stands for the CPU's shared memory.
      .def(py::init(
          [](const std::string& library, int rank, int size) { return &Group::create(library, rank, size); }))
      .def_readonly("number", &Group::number)
      .def_property_readonly("address", [](const Group& group) { return group.ranks.address(); })
      .def_property_readonly("bytes_sent", &Group::bytes_sent)
      .def("connect", [](Group& group, const std::string& addresses) { group.ranks.connect(addresses); })
      // Describes the operation that is about to start, and sets how long to wait for a rank.
      .def("announce",
           [](Group& group, std::string call, double timeout) {
             group.next_call = std::move(call);
             group.ranks.set_timeout(timeout);
           })
      // Waits for the other ranks, and fails unless all have announced the same.
      .def(
          "compare_calls", [](Group& group) { group.ranks.rendezvous(group.next_call); },
          py::call_guard<py::gil_scoped_release>())
      .def("free_buffers",
           [](Group& group) {
             for (peer::Window& window : group.windows) window.free_memory();
           })
      .def("drain", [](Group& group) { group.ranks.transport().drain(); });
}

}  // namespace
}  // namespace fp4::python

PYBIND11_MODULE(_native, module) {
  fp4::python::bind_ops(module);
  fp4::python::bind_peer(module);
}
