#include "host_view.h"

#include <set>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "sim.h"

namespace sim {
namespace {

// Only these may be given two float dtypes, as on an accelerator.
const std::set<std::string> kMixed = {
    "adamw",           "add",      "add_n", "check_finite_and_unscale", "update_loss_scaling", "layer_norm",
    "layer_norm_grad", "sum_grad", "scale"};

phi::DeviceContext& context_of(const phi::Place& place) {
  return *phi::DeviceContextPool::Instance().Get(place);
}
phi::DeviceContext& host() { return context_of(phi::CPUPlace()); }

// Reaches a tensor's protected members, whose setters would refuse these changes.
struct Fields : DenseTensor {
  static std::shared_ptr<phi::Allocation>& holder(DenseTensor* t) { return t->*&Fields::holder_; }
  static phi::DenseTensorMeta& meta(DenseTensor* t) { return t->*&Fields::meta_; }
};

void refuse_mixed_dtypes(const Entry& entry, const Tensors& inputs) {
  if (!is_half(entry.half) || kMixed.count(entry.name)) return;
  for (const DenseTensor* t : inputs) {
    if (!t || !t->initialized() || t->dtype() == entry.half) continue;
    if (is_half(t->dtype()) || t->dtype() == DataType::FLOAT32)
      PADDLE_THROW(
          common::errors::InvalidArgument("npu_sim: %s got %s and %s.", entry.name, entry.half, t->dtype()));
  }
}

// fp32 + bf16 is how master gradients are added up.
bool adds_to_fp32(const Entry& entry) {
  return entry.name == "add" && entry.inner.InputAt(0).dtype == DataType::FLOAT32;
}

}  // namespace

const phi::DeviceContext& Entry::context(const phi::DeviceContext& device) const {
  return on_host ? host() : device;
}

HostView::HostView(const phi::DeviceContext& device, const Entry& entry, const Tensors& inputs,
                   const Tensors& outputs)
    : device_(device),
      inner_(entry.context(device)),
      host_generator_(host().GetGenerator()),
      widens_(is_half(entry.half) || adds_to_fp32(entry)) {
  before_kernel(static_cast<C_Stream>(static_cast<const phi::CustomContext&>(device).stream()));
  refuse_mixed_dtypes(entry, inputs);
  host().SetGenerator(context_of(device.GetPlace()).GetGenerator());  // the one that `recompute` rewinds
  for (DenseTensor* t : inputs) move_to_host(t, false);
  for (DenseTensor* t : outputs) move_to_host(t, true);
  if (entry.name != "multiply_grad") return;
  // Off the CPU, Paddle drops the data of a factor that no gradient needs. The CPU's kernel still asks for
  // it.
  for (DenseTensor* t : inputs)
    if (t && !t->initialized()) inner_.Alloc(t, t->dtype());
}

HostView::~HostView() {
  host().SetGenerator(host_generator_);
  for (auto& [t, original] : originals_) {
    DenseTensor result = *t;
    Fields::holder(t) = original.holder;
    Fields::meta(t) = original.meta;
    if (original.output && !std::uncaught_exceptions()) move_to_device(t, result, original.widened);
  }
}

void HostView::move_to_host(DenseTensor* t, bool output) {
  if (!t || !DenseTensor::classof(t)) return;
  const bool widened = widens_ && is_half(t->dtype());
  const auto [original, first] = originals_.try_emplace(t, Original{t->Holder(), t->meta(), widened, false});
  original->second.output |= output;
  if (!first) return;
  Holder& holder = Fields::holder(t);
  if (widened) {
    const bool filled = t->initialized() && t->numel() > 0 && t->offset() + 2 * t->numel() <= holder->size();
    holder = filled ? wide_copy(*t) : nullptr;
    Fields::meta(t).dtype = DataType::FLOAT32;
    Fields::meta(t).offset = 0;
  } else if (holder) {
    Holder& label = labels_[holder];
    if (!label) label = std::make_shared<phi::Allocation>(holder->ptr(), holder->size(), inner_.GetPlace());
    holder = label;
  }
}

// Tensors that are one share their copy, since a kernel may be in place.
HostView::Holder HostView::wide_copy(const DenseTensor& t) {
  const auto* from = static_cast<const uint16_t*>(t.data());
  DenseTensor& copy = copies_[{from, t.numel()}];
  if (!copy.initialized()) {
    auto* to = static_cast<float*>(inner_.Alloc(&copy.Resize(t.dims()), DataType::FLOAT32));
    const bool bfloat = t.dtype() == DataType::BFLOAT16;
    for (int64_t i = 0, n = t.numel(); i < n; ++i) to[i] = widen(from[i], bfloat);
  }
  return copy.Holder();
}

// Makes the kernel's result a device tensor: it lies in the device's memory already, or is copied to new
// memory.
void HostView::move_to_device(DenseTensor* t, DenseTensor& result, bool widened) {
  if (!result.has_allocation()) return;
  phi::DenseTensorMeta meta = result.meta();
  for (auto& [holder, label] : labels_) {
    if (label != result.Holder()) continue;
    Fields::holder(t) = holder;
    Fields::meta(t) = meta;
    return;
  }
  const bool narrows = widened && meta.dtype == DataType::FLOAT32;
  if (narrows) meta.dtype = t->dtype();
  meta.offset = t->offset();
  Fields::meta(t) = meta;
  void* to = device_.Alloc(t, meta.dtype);
  if (t->numel() <= 0 || !result.initialized()) return;
  if (!narrows) {
    memcpy(to, result.data(), t->numel() * phi::SizeOf(meta.dtype));
    return;
  }
  const float* from = result.data<float>();
  const bool bfloat = meta.dtype == DataType::BFLOAT16;
  for (int64_t i = 0, n = t->numel(); i < n; ++i) static_cast<uint16_t*>(to)[i] = narrow(from[i], bfloat);
}

}  // namespace sim
