// Lets a CPU kernel work on the device's tensors.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace sim {

using phi::DataType;
using phi::DenseTensor;
using Tensors = std::vector<DenseTensor*>;

inline bool is_half(DataType type) { return type == DataType::BFLOAT16 || type == DataType::FLOAT16; }

// One of the device's kernels.
struct Entry {
  std::string name;
  phi::Kernel inner;
  DataType half;  // UNDEFINED unless `inner` is the fp32 kernel standing in for this dtype
  bool on_host;   // false for those that Paddle has for every custom device, such as c_concat

  const phi::DeviceContext& context(const phi::DeviceContext& device) const;
};

// While it lives, a kernel's tensors are host tensors: the same memory marked as the CPU's, or an fp32 copy.
class HostView {
 public:
  HostView(const phi::DeviceContext& device, const Entry& entry, const Tensors& inputs,
           const Tensors& outputs);
  ~HostView();

 private:
  using Holder = std::shared_ptr<phi::Allocation>;
  struct Original {
    Holder holder;
    phi::DenseTensorMeta meta;
    bool widened, output;
  };

  void move_to_host(DenseTensor* t, bool output);
  Holder wide_copy(const DenseTensor& t);
  void move_to_device(DenseTensor* t, DenseTensor& result, bool widened);

  const phi::DeviceContext& device_;
  const phi::DeviceContext& inner_;
  phi::Generator* const host_generator_;
  const bool widens_;
  std::map<DenseTensor*, Original> originals_;
  std::map<Holder, Holder> labels_;
  std::map<std::pair<const void*, int64_t>, DenseTensor> copies_;
};

}  // namespace sim
