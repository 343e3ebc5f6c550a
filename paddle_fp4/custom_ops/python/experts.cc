#include "experts.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "huge_pages.h"

namespace fp4::python {
namespace {

int64_t elements_of(const Fp4Tensor& tensor) {
  if (tensor.rank < 0) return 0;
  return std::accumulate(tensor.shape, tensor.shape + tensor.rank, int64_t(1), std::multiplies<>());
}

int64_t bytes_of(const Fp4Tensor& tensor) { return elements_of(tensor) * size_of(tensor.dtype); }

// Points each expert's part into the slot's tensor, which the parts must fill. An empty part has no memory.
void place_parts(Slot& slot) {
  int64_t offset = 0;
  for (Fp4Tensor& part : slot.per_expert) {
    part.data = bytes_of(part) ? static_cast<char*>(slot.tensor.data) + offset : nullptr;
    offset += bytes_of(part);
  }
  if (offset != bytes_of(slot.tensor))
    throw std::invalid_argument("A tensor's size does not match the experts' counts of tokens.");
}

}  // namespace

Experts::Experts(const Device& device, std::vector<int64_t> counts)
    : device_(device), counts_(std::move(counts)) {
  if (counts_.empty() || *std::min_element(counts_.begin(), counts_.end()) < 0)
    throw std::invalid_argument("counts needs at least one expert, and 0 or more tokens for each.");
  std::unordered_map<int64_t, size_t> first_with_count;
  for (size_t e = 0; e < counts_.size(); ++e) {
    first_with_count.emplace(counts_[e], e);
    first_alike_.push_back(first_with_count.at(counts_[e]));
  }
}

void Experts::split(Slot& slot, ExpertLayout layout) const {
  Fp4Tensor part = device_.describe(slot);
  if (layout == ExpertLayout::flat || part.rank < 1)
    throw std::logic_error("An argument can't be split by expert.");
  if (layout == ExpertLayout::stacked) std::copy_n(slot.tensor.shape + 1, --part.rank, part.shape);
  for (const int64_t count : counts_) {
    if (layout == ExpertLayout::rows) part.shape[0] = count;
    slot.per_expert.push_back(part);
  }
  place_parts(slot);
}

void Experts::allocate(Slot& slot, ExpertLayout layout, PyObject* like) const {
  const Fp4Tensor& first = slot.per_expert[0];
  Fp4Tensor& whole = slot.tensor = first;
  if (layout == ExpertLayout::stacked) {
    std::copy_n(first.shape, whole.rank++, whole.shape + 1);
    whole.shape[0] = int64_t(counts_.size());
  } else {
    if (layout == ExpertLayout::flat) whole.rank = 1;
    whole.shape[0] = 0;
    for (const Fp4Tensor& part : slot.per_expert)
      whole.shape[0] += layout == ExpertLayout::rows ? part.shape[0] : elements_of(part);
  }
  slot.object = py::reinterpret_steal<py::object>(device_.arrays().allocate(like, whole));
  // Asked for here, because a kernel sees only its expert's part, which is too small for huge pages.
  if (device_.is_cpu()) prefer_huge_pages(whole.data, bytes_of(whole));
  place_parts(slot);
}

void Experts::run(const Op& op, Slot* const* inputs, const Options& options,
                  const std::vector<SizeOption>& size_options, Slot* const* outputs,
                  const ExpertLayout* layouts) const {
  const size_t experts = counts_.size(), num_inputs = op.inputs.size(), num_outputs = op.outputs.size();
  std::vector<Fp4Tensor> input_parts(experts * num_inputs, Slot{}.tensor),
      output_parts(experts * num_outputs, Slot{}.tensor);
  PyObject* like = nullptr;
  for (size_t i = 0; i < num_inputs; ++i) {
    if (!inputs[i]) continue;
    like = like ? like : inputs[i]->object.ptr();
    if (inputs[i]->tensor.data && !device_.arrays().on_one_device(like, inputs[i]->object.ptr()))
      op.fail("the inputs are on different devices");
    for (size_t e = 0; e < experts; ++e) input_parts[e * num_inputs + i] = inputs[i]->per_expert[e];
  }
  if (!like) op.fail("it needs an input");

  std::vector<Options> expert_options(experts);
  for (size_t e = 0; e < experts; ++e) {
    if (first_alike_[e] != e) continue;
    expert_options[e] = options;
    for (const SizeOption& size : size_options)
      expert_options[e][size.option] = size.slot->per_expert[e].shape[size.axis];
    infer(op, &input_parts[e * num_inputs], expert_options[e], &output_parts[e * num_outputs]);
  }
  for (size_t i = 0; i < num_outputs; ++i) {
    if (!outputs[i]) continue;
    for (const size_t alike : first_alike_)
      outputs[i]->per_expert.push_back(output_parts[alike * num_outputs + i]);
    allocate(*outputs[i], layouts[i], like);
    for (size_t e = 0; e < experts; ++e) output_parts[e * num_outputs + i] = outputs[i]->per_expert[e];
  }

  std::vector<int64_t> expert_bytes(experts);
  for (size_t i = 0; i < input_parts.size(); ++i) expert_bytes[i / num_inputs] += bytes_of(input_parts[i]);
  for (size_t i = 0; i < output_parts.size(); ++i) expert_bytes[i / num_outputs] += bytes_of(output_parts[i]);
  Scratch scratch(device_.arrays(), like);
  const Context context = scratch.context();
  const Kernels& kernels = device_.kernels();
  const py::gil_scoped_release release_gil;
  kernels.together(context, expert_bytes, [&](size_t e, const Context& expert_context) {
    fp4::run(op, &input_parts[e * num_inputs], expert_options[first_alike_[e]],
             &output_parts[e * num_outputs], kernels, expert_context);
  });
}

}  // namespace fp4::python
