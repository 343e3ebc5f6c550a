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

// Points the parts into the slot's array, which they must fill. An empty one has no memory.
void place_parts(Slot& slot) {
  int64_t offset = 0;
  for (Fp4Tensor& part : slot.of_experts) {
    part.data = bytes_of(part) ? static_cast<char*>(slot.tensor.data) + offset : nullptr;
    offset += bytes_of(part);
  }
  if (offset != bytes_of(slot.tensor)) throw std::invalid_argument("The experts' parts don't fill an array.");
}

}  // namespace

Experts::Experts(const Device& device, std::vector<int64_t> counts)
    : device_(device), counts_(std::move(counts)) {
  if (counts_.empty() || *std::min_element(counts_.begin(), counts_.end()) < 0)
    throw std::invalid_argument("A pass over experts needs a count of 0 or more for each.");
  std::unordered_map<int64_t, size_t> firsts;
  for (const int64_t count : counts_) twins_.push_back(firsts.emplace(count, twins_.size()).first->second);
}

void Experts::split(Slot& slot, Parts parts) const {
  Fp4Tensor part = device_.describe(slot);
  if (parts == Parts::flat || part.rank < 1) throw std::logic_error("An argument can't be split by expert.");
  if (parts == Parts::stacked) std::copy_n(slot.tensor.shape + 1, --part.rank, part.shape);
  for (const int64_t count : counts_) {
    if (parts == Parts::rows) part.shape[0] = count;
    slot.of_experts.push_back(part);
  }
  place_parts(slot);
}

void Experts::join(Slot& slot, Parts parts, PyObject* like) const {
  const Fp4Tensor& first = slot.of_experts[0];
  Fp4Tensor& whole = slot.tensor = first;
  if (parts == Parts::stacked) {
    std::copy_n(first.shape, whole.rank++, whole.shape + 1);
    whole.shape[0] = int64_t(counts_.size());
  } else {
    if (parts == Parts::flat) whole.rank = 1;
    whole.shape[0] = 0;
    for (const Fp4Tensor& part : slot.of_experts)
      whole.shape[0] += parts == Parts::rows ? part.shape[0] : elements_of(part);
  }
  slot.object = py::reinterpret_steal<py::object>(device_.arrays().allocate(like, whole));
  // A kernel sees only its expert's part, which holds few whole huge pages.
  if (device_.is_cpu()) prefer_huge_pages(whole.data, bytes_of(whole));
  place_parts(slot);
}

void Experts::run(const Op& op, Slot* const* inputs, const Options& options,
                  const std::vector<OwnLength>& lengths, Slot* const* outputs, const Parts* parts) const {
  const size_t experts = counts_.size(), taken = op.inputs.size(), produced = op.outputs.size();
  std::vector<Fp4Tensor> given(experts * taken, Slot{}.tensor), made(experts * produced, Slot{}.tensor);
  PyObject* like = nullptr;
  for (size_t i = 0; i < taken; ++i) {
    if (!inputs[i]) continue;
    like = like ? like : inputs[i]->object.ptr();
    if (inputs[i]->tensor.data && !device_.arrays().on_one_device(like, inputs[i]->object.ptr()))
      op.fail("the inputs are on different devices");
    for (size_t e = 0; e < experts; ++e) given[e * taken + i] = inputs[i]->of_experts[e];
  }
  if (!like) op.fail("it needs an input");

  std::vector<Options> own_options(experts);
  for (size_t e = 0; e < experts; ++e) {
    if (twins_[e] != e) continue;
    own_options[e] = options;
    for (const OwnLength& length : lengths)
      own_options[e][length.option] = length.slot->of_experts[e].shape[length.axis];
    infer(op, &given[e * taken], own_options[e], &made[e * produced]);
  }
  for (size_t i = 0; i < produced; ++i) {
    if (!outputs[i]) continue;
    for (const size_t twin : twins_) outputs[i]->of_experts.push_back(made[twin * produced + i]);
    join(*outputs[i], parts[i], like);
    for (size_t e = 0; e < experts; ++e) made[e * produced + i] = outputs[i]->of_experts[e];
  }

  std::vector<int64_t> sizes(experts);
  for (size_t i = 0; i < given.size(); ++i) sizes[i / taken] += bytes_of(given[i]);
  for (size_t i = 0; i < made.size(); ++i) sizes[i / produced] += bytes_of(made[i]);
  Scratch scratch(device_.arrays(), like);
  const Context context = scratch.context();
  const Kernels& kernels = device_.kernels();
  const py::gil_scoped_release others_run;
  kernels.together(context, sizes, [&](size_t e, const Context& own) {
    fp4::run(op, &given[e * taken], own_options[twins_[e]], &made[e * produced], kernels, own);
  });
}

}  // namespace fp4::python
