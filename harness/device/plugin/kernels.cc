// Gives the device every kernel that the CPU has, and a bf16 and an fp16 form of every fp32 one.
//
// Paddle's own fallback to the CPU would not do: it copies, so an in-place op on a slice of a fused buffer
// leaves the buffer as it was. Here a CPU kernel works on the device's memory instead.
#include <map>
#include <set>

#include "host_view.h"
#include "paddle/phi/core/kernel_context.h"
#include "sim.h"

namespace sim {
namespace {

constexpr auto kAnyLayout = phi::DataLayout::ALL_LAYOUT;

// The CPU has 16-bit forms of these, but they add in 16 bits where an accelerator adds in fp32.
const std::set<std::string> kAlwaysWidened = {
    "sum",           "sum_raw",       "mean",        "mean_raw", "add_n", "embedding_grad",
    "multiply_grad", "subtract_grad", "expand_grad", "scale"};
// These put their results where they are told to, or on the host.
const std::set<std::string> kLeftAlone = {"memcpy", "memcpy_d2h", "memcpy_h2d", "shape", "shape64", "numel"};

std::vector<Entry> entries;

// Paddle calls a kernel through a plain pointer of the kernel's own type. On x86-64 Linux one signature can
// stand for them all: floats travel in their own registers, and every other argument is one word, in six
// registers and then on the stack. Each kernel gets a stub that puts its number in the last float register.
using Word = uintptr_t;
struct Stack {
  Word words[42];
};
using Call = void(Word, Word, Word, Word, Word, Word, double, double, double, double, double, double, double,
                  double, Stack);
constexpr size_t kStubs = 16384, kStubBytes = 16;
extern "C" const char sim_stubs[];
asm(R"(.pushsection .text
       .balign 16
       sim_stubs: .set number, 0
       .rept 16384
       mov $number, %eax; cvtsi2sd %eax, %xmm7; jmp sim_call; .balign 16; .set number, number + 1
       .endr
       .popsection)");

using Optional = paddle::optional<DenseTensor>;
using OptionalList = paddle::optional<std::vector<const DenseTensor*>>;

// Appends the tensors of one argument. With a null `word` it only says whether it knows the type.
bool unpack(std::type_index type, Word word, Tensors& to) {
  const auto add = [&](const Tensors* list) {
    if (list) to.insert(to.end(), list->begin(), list->end());
  };
  if (type == typeid(DenseTensor) || type == typeid(DenseTensor*)) {
    to.push_back(reinterpret_cast<DenseTensor*>(word));
  } else if (type == typeid(Optional)) {
    if (word) to.push_back(reinterpret_cast<Optional*>(word)->get_ptr());
  } else if (type == typeid(std::vector<const DenseTensor*>) || type == typeid(Tensors) ||
             type == typeid(std::vector<const phi::TensorBase*>)) {
    add(reinterpret_cast<Tensors*>(word));
  } else if (type == typeid(OptionalList)) {
    if (word) add(reinterpret_cast<Tensors*>(reinterpret_cast<OptionalList*>(word)->get_ptr()));
  } else {
    return false;
  }
  return true;
}

bool is_float(phi::AttributeArgDef attribute) {
  return attribute.type_index == phi::AttributeType::FLOAT32 ||
         attribute.type_index == phi::AttributeType::FLOAT64;
}

bool can_call(const phi::Kernel& kernel) {
  const phi::KernelArgsDef& args = kernel.args_def();
  Tensors none;
  size_t floats = 0, known = 0, tensors = args.input_defs().size() + args.output_defs().size();
  for (auto& arg : args.input_defs()) known += unpack(arg.type_index, 0, none);
  for (auto& arg : args.output_defs()) known += unpack(arg.type_index, 0, none);
  for (auto& arg : args.attribute_defs()) {
    if (arg.type_index == phi::AttributeType::PLACE) return false;
    floats += is_float(arg);
  }
  return kernel.GetVariadicKernelFn<void*>() && known == tensors && floats < 8 &&
         tensors + args.attribute_defs().size() < 48;
}

// Parallel cross-entropy needs a row of zeros for another rank's label, which the CPU's kernel refuses.
void one_hot(const phi::DeviceContext& host, const DenseTensor& labels, DenseTensor& out) {
  auto* to = static_cast<float*>(host.Alloc(&out, DataType::FLOAT32));
  const bool wide = labels.dtype() == DataType::INT64;
  for (int64_t i = 0, depth = out.dims(-1); i < out.numel(); ++i)
    to[i] = i % depth == (wide ? labels.data<int64_t>()[i / depth] : labels.data<int>()[i / depth]);
}

extern "C" __attribute__((used, visibility("hidden"))) void sim_call(Word w0, Word w1, Word w2, Word w3,
                                                                     Word w4, Word w5, double f0, double f1,
                                                                     double f2, double f3, double f4,
                                                                     double f5, double f6, double number,
                                                                     Stack stack) {
  const Entry& entry = entries[size_t(number)];
  const phi::KernelArgsDef& args = entry.inner.args_def();
  Word w[6] = {w0, w1, w2, w3, w4, w5};
  size_t next = 1;
  const auto take = [&]() -> Word& { return next < 6 ? w[next++] : stack.words[next++ - 6]; };
  Tensors inputs, outputs;
  for (auto& arg : args.input_defs()) unpack(arg.type_index, take(), inputs);
  for (auto& arg : args.attribute_defs()) {
    if (is_float(arg)) continue;
    Word& word = take();
    if (arg.type_index == phi::AttributeType::DATA_TYPE && is_half(entry.half) &&
        is_half(DataType(int(word))))
      word = Word(DataType::FLOAT32);
  }
  for (auto& arg : args.output_defs()) unpack(arg.type_index, take(), outputs);

  const auto& device = *reinterpret_cast<phi::DeviceContext*>(w0);
  HostView view(device, entry, inputs, outputs);
  if (entry.name == "one_hot") return one_hot(entry.context(device), *inputs[0], *outputs[0]);
  // The CPU's AdamW knows no master weight, so it is given that for the weight.
  DenseTensor* master = entry.name == "adamw" && is_half(entry.half) ? inputs[8] : nullptr;
  if (master) memcpy(inputs[0]->data(), master->data(), master->numel() * sizeof(float));
  w[0] = Word(&entry.context(device));
  entry.inner.GetVariadicKernelFn<Call*>()(w[0], w[1], w[2], w[3], w[4], w[5], f0, f1, f2, f3, f4, f5, f6, 0,
                                           stack);
  if (master) memcpy(outputs[6]->data(), outputs[0]->data(), master->numel() * sizeof(float));
}

// The legacy ops and the static graph call this way.
void call_with_context(const Entry& entry, phi::KernelContext* call) {
  Tensors inputs, outputs;
  for (size_t i = 0; i < call->InputsSize(); ++i)
    inputs.push_back(static_cast<DenseTensor*>(const_cast<phi::TensorBase*>(call->MutableInputAt(i))));
  for (size_t i = 0; i < call->OutputsSize(); ++i) outputs.push_back(call->MutableOutputAt<DenseTensor>(i));
  const auto& device = call->GetDeviceContext<phi::DeviceContext>();
  HostView view(device, entry, inputs, outputs);
  phi::KernelContext inner = *call;
  inner.SetDeviceContext(const_cast<phi::DeviceContext*>(&entry.context(device)));
  entry.inner(&inner);
}

phi::Kernel wrap(const Entry& entry, phi::Backend device) {
  const size_t number = entries.size();
  if (number == kStubs) abort();
  entries.push_back(entry);
  phi::Kernel kernel([number](phi::KernelContext* call) { call_with_context(entries[number], call); },
                     const_cast<char*>(sim_stubs + number * kStubBytes));
  phi::KernelArgsDef& args = *kernel.mutable_args_def() = entry.inner.args_def();
  const auto retarget = [&](phi::TensorArgDef& arg) {
    if (arg.backend == phi::Backend::CPU || arg.backend == phi::Backend::CUSTOM) arg.backend = device;
    if (is_half(entry.half) && arg.dtype == DataType::FLOAT32) arg.dtype = entry.half;
  };
  for (auto& arg : args.input_defs()) retarget(arg);
  for (auto& arg : args.output_defs()) retarget(arg);
  return kernel;
}

}  // namespace

void add_kernels() {
  const phi::Backend device = paddle::experimental::StringToBackend("npu");
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) {
    const auto has_own = [&](DataType dtype) {
      return kernels.count({phi::Backend::CUSTOM, kAnyLayout, dtype});
    };
    const bool on_host = !has_own(DataType::FLOAT32);
    std::map<DataType, Entry> chosen;
    for (auto& [key, kernel] : kernels) {
      if (key.backend() != (on_host ? phi::Backend::CPU : phi::Backend::CUSTOM) || key.layout() != kAnyLayout)
        continue;
      if (kLeftAlone.count(name) || !can_call(kernel)) continue;
      if (!(is_half(key.dtype()) && kAlwaysWidened.count(name)))
        chosen[key.dtype()] = {name, kernel, DataType::UNDEFINED, on_host};
      if (key.dtype() == DataType::FLOAT32)
        for (DataType half : {DataType::BFLOAT16, DataType::FLOAT16})
          chosen.insert({half, {name, kernel, half, on_host}});
    }
    for (auto& [dtype, entry] : chosen)
      if (!has_own(dtype)) kernels[{device, kAnyLayout, dtype}] = wrap(entry, device);
  }
}

}  // namespace sim
