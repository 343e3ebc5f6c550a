// Registers the op library's ops with Paddle, and gives traced programs access to Paddle's tensors. It
// converts tensors and allocates, and holds no other logic: the CPU and the GPU go through the same lines.
#include <sstream>

#include "api.h"
#include "op_names.h"
#include "paddle/extension.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"

// paddle::Tensor::stream(). Only GPU builds define it, and naming it in C++ would need CUDA's and cuBLAS's
// headers on every user's machine.
extern "C" void* tensor_stream(const paddle::Tensor*) __asm__("_ZNK6paddle6Tensor6streamEv")
    __attribute__((weak));

// Declared here, because Paddle's header for them needs Python's headers and, in a GPU build, CUDA's.
namespace paddle::pybind {
bool PyCheckTensor(_object* object);
paddle::Tensor& CastPyArg2Tensor(_object* object, ssize_t position);
_object* ToPyObject(const paddle::Tensor& tensor, bool none_if_empty);
}  // namespace paddle::pybind

namespace {

using paddle::DataType;
using Shapes = std::vector<std::vector<int64_t>>;
using Attributes = std::vector<paddle::any>;

// In the order of fp4::DType.
constexpr DataType kDataTypes[] = {DataType::FLOAT32, DataType::BFLOAT16, DataType::FLOAT16, DataType::UINT8,
                                   DataType::INT16,   DataType::INT32,    DataType::INT64};
constexpr Fp4Tensor kAbsent{nullptr, fp4::DType::u8, -1, {}};

std::vector<std::string> words(const char* text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::vector<std::string> optional_inputs(const char* op) {
  std::vector<std::string> names = words(fp4_op_inputs(op));
  for (std::string& name : names) name = paddle::Optional(name);
  return names;
}

// Paddle turns its own exceptions into Python's, and aborts on any other.
[[noreturn]] void throw_invalid(const std::string& message) {
  PADDLE_THROW(phi::errors::InvalidArgument("%s", message));
}
void check(const char* error) {
  if (error) PADDLE_THROW(phi::errors::PreconditionNotMet("%s", error));
}

Fp4Tensor describe(void* data, DataType dtype, const std::vector<int64_t>& shape) {
  const auto known = std::find(std::begin(kDataTypes), std::end(kDataTypes), dtype);
  if (known == std::end(kDataTypes) || shape.size() > Fp4Tensor::kMaxRank) {
    throw_invalid("An fp4 op got a tensor whose dtype or rank it does not take.");
  }
  Fp4Tensor tensor{data, fp4::DType(known - std::begin(kDataTypes)), int32_t(shape.size()), {}};
  std::copy(shape.begin(), shape.end(), tensor.shape);
  return tensor;
}

// Paddle requires every output, so one that is not produced becomes an empty bool tensor.
std::vector<int64_t> shape_of(const Fp4Tensor& t) {
  return t.rank < 0 ? std::vector<int64_t>{0} : std::vector<int64_t>(t.shape, t.shape + t.rank);
}
DataType dtype_of(const Fp4Tensor& t) { return t.rank < 0 ? DataType::BOOL : kDataTypes[int(t.dtype)]; }

std::vector<Fp4Tensor> infer(const char* op, const std::vector<Fp4Tensor>& inputs, const std::string& options,
                             bool unchecked = false) {
  const std::string_view names = fp4_op_outputs(op);
  std::vector<Fp4Tensor> outputs(std::count(names.begin(), names.end(), ' ') + 1);
  if (const char* error = fp4_infer(op, inputs.data(), options.c_str(), unchecked, outputs.data())) {
    throw_invalid(error);
  }
  return outputs;
}

// Paddle 3.0 refuses an output that has no memory, so an empty one gets room for one element.
paddle::Tensor allocate_output(const Fp4Tensor& tensor, const paddle::Place& place) {
  const std::vector<int64_t> shape = shape_of(tensor);
  if (std::find(shape.begin(), shape.end(), 0) == shape.end())
    return paddle::empty(shape, dtype_of(tensor), place);
  paddle::Tensor output = paddle::empty({1}, dtype_of(tensor), place);
  static_cast<phi::DenseTensor*>(output.impl().get())->Resize(phi::make_ddim(shape));
  return output;
}

// Paddle's `stream()` takes the current card whatever the tensor's is, and so do the kernels.
void make_current(const paddle::Tensor& tensor) {
  if (tensor.is_cpu()) return;
  const auto current = [&] { return phi::TransToPhiPlace(phi::TransToPhiBackend(tensor.place())); };
  // Paddle 3.3 switches to a tensor's card when it allocates there. Where a build does not, the call is
  // refused.
  if (current() != tensor.place()) paddle::empty({1}, DataType::UINT8, tensor.place());
  if (current() == tensor.place()) return;
  throw_invalid("An fp4 op got a tensor on " + tensor.place().DebugString() + ", but the current device is " +
                current().DebugString() + ". Call paddle.set_device with the tensor's device first.");
}

void* stream_of(const paddle::Tensor& tensor) {
  make_current(tensor);
  if (!tensor.is_gpu()) return nullptr;
  if (!tensor_stream) throw_invalid("This build of Paddle does not give a tensor's stream.");
  return tensor_stream(&tensor);
}

class PaddleArrays final : public Fp4Arrays {
  static const paddle::Tensor& tensor_of(_object* array) {
    if (!paddle::pybind::PyCheckTensor(array))
      throw std::invalid_argument("An fp4 op got an argument that is not a paddle.Tensor.");
    return paddle::pybind::CastPyArg2Tensor(array, 0);
  }

  bool describe(_object* array, Fp4Tensor& described) const override {
    const paddle::Tensor& tensor = tensor_of(array);
    if (!tensor.is_dense_tensor())
      throw std::invalid_argument("An fp4 op got a sparse or a distributed tensor.");
    described = ::describe(tensor.numel() ? const_cast<void*>(tensor.data()) : nullptr, tensor.dtype(),
                           tensor.shape());
    return !described.data ||
           static_cast<const phi::DenseTensor*>(tensor.impl().get())->meta().is_contiguous();
  }
  bool on_one_device(_object* array, _object* other) const override {
    return tensor_of(array).place() == tensor_of(other).place();
  }
  _object* allocate(_object* like, Fp4Tensor& tensor) const override {
    paddle::Tensor output = allocate_output(tensor, tensor_of(like).place());
    tensor.data = output.numel() ? output.data() : nullptr;
    return paddle::pybind::ToPyObject(output, false);
  }
  void* stream(_object* like) const override { return stream_of(tensor_of(like)); }
};

struct Scratch {
  paddle::Place place;
  std::vector<paddle::Tensor> held;

  static void* allocate(void* owner, int64_t bytes) {
    auto& self = *static_cast<Scratch*>(owner);
    self.held.push_back(paddle::empty({std::max<int64_t>(bytes, 1)}, DataType::UINT8, self.place));
    return self.held.back().data();
  }
};

template <const char* kOp>
void run(paddle::CustomOpKernelContext* call) {
  std::vector<Fp4Tensor> inputs;
  const paddle::Tensor* first = nullptr;
  for (const paddle::Tensor& tensor : *call->AllMutableInput()) {
    if (!tensor.defined()) {
      inputs.push_back(kAbsent);
      continue;
    }
    first = first ? first : &tensor;
    const bool empty = tensor.numel() == 0;
    if (!empty && tensor.place() != first->place()) {
      throw_invalid(std::string("fp4_") + kOp + ": the inputs are on different devices.");
    }
    inputs.push_back(
        describe(empty ? nullptr : const_cast<void*>(tensor.data()), tensor.dtype(), tensor.shape()));
  }
  const auto options = call->AttrAt<std::string>(0);
  std::vector<Fp4Tensor> outputs = infer(kOp, inputs, options);

  Scratch scratch{first->place(), {}};
  // Never destroyed: Paddle's allocator may be gone first.
  static const auto& not_produced = *new paddle::Tensor(allocate_output(kAbsent, paddle::CPUPlace()));
  for (size_t i = 0; i < outputs.size(); ++i) {
    paddle::Tensor output = outputs[i].rank < 0 ? not_produced : allocate_output(outputs[i], scratch.place);
    outputs[i].data = output.numel() ? output.data() : nullptr;
    paddle::AssignTensorImpl(output, call->MutableOutputAt(i));
  }
  const fp4::Context context{stream_of(*first), Scratch::allocate, &scratch};
  const char* device = first->is_gpu() ? "cuda" : first->is_cpu() ? "cpu" : "custom";
  check(fp4_run(kOp, inputs.data(), options.c_str(), outputs.data(), device, &context));
}

std::string options_of(const Attributes& attributes) { return paddle::any_cast<std::string>(attributes[0]); }

// Infers with two sizes for each unknown one. An output size that changes between them is unknown too.
template <const char* kOp>
Shapes infer_shapes(const Shapes& shapes, const std::vector<Shapes>&, const Attributes& attributes) {
  Shapes results[2];
  for (int trial = 0; trial < 2; ++trial) {
    std::vector<Fp4Tensor> inputs;
    for (std::vector<int64_t> shape : shapes) {
      std::replace(shape.begin(), shape.end(), int64_t(-1), int64_t(1024) << trial);
      inputs.push_back(shape.empty() ? kAbsent : describe(nullptr, DataType::FLOAT32, shape));
    }
    for (const Fp4Tensor& output : infer(kOp, inputs, options_of(attributes), true))
      results[trial].push_back(shape_of(output));
  }
  for (size_t i = 0; i < results[0].size(); ++i) {
    for (size_t axis = 0; axis < results[0][i].size(); ++axis) {
      if (results[0][i][axis] != results[1][i][axis]) results[0][i][axis] = -1;
    }
  }
  return results[0];
}

template <const char* kOp>
std::vector<DataType> infer_dtypes(const std::vector<DataType>& dtypes,
                                   const std::vector<std::vector<DataType>>&, const Attributes& attributes) {
  std::vector<Fp4Tensor> inputs;
  for (DataType dtype : dtypes)
    inputs.push_back(dtype == DataType::UNDEFINED ? kAbsent : describe(nullptr, dtype, {1, 1, 1}));
  std::vector<DataType> results;
  for (const Fp4Tensor& output : infer(kOp, inputs, options_of(attributes), true))
    results.push_back(dtype_of(output));
  return results;
}

}  // namespace

FP4_EXPORT const Fp4Arrays* fp4_paddle_arrays() {
  static const PaddleArrays arrays;
  return &arrays;
}

#define FP4_BIND(op)                         \
  constexpr char k_##op[] = #op;             \
  PD_BUILD_OP(fp4_##op)                      \
      .Inputs(optional_inputs(#op))          \
      .Outputs(words(fp4_op_outputs(#op)))   \
      .Attrs({"options: std::string"})       \
      .SetKernelFn(run<k_##op>)              \
      .SetInferShapeFn(infer_shapes<k_##op>) \
      .SetInferDtypeFn(infer_dtypes<k_##op>);

FP4_FOR_EACH_OP(FP4_BIND)
