// The ways in which a GPU can multiply, and which of them this one may use.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace fp4::gpu {

// Behind them all stands the fp32 kernel. `groups` is no path of its own: it is how `hopper` takes experts.
enum class Path { cublaslt_fp4, hopper, cublaslt_fp8, ampere, groups };

// Those that the current GPU has and the environment allows, best first.
std::vector<Path> gemm_paths();
// Whether a path loads and passes its self-check. The first call for a GPU finds out, and warns if not.
// A check that finds no memory gives false, and runs again at the next call.
bool is_sound(Path);
// What `is_sound` has found is forgotten.
void reset_gemm_paths();
// Which path this GPU takes and, if it has a faster one, why.
std::string describe_gemm();
TensorCoreFormats multiplies();

bool has_hopper_kernels();
// For operands that the path takes, none empty. Returns how many of the output's first rows it has queued.
int64_t multiply_by(Path, const Context&, const GemmArgs&);
// For `Path::groups`, which queues them all. The operands are already as `multiply_groups` needs them.
void multiply_in_one_launch(const Context&, const std::vector<GemmArgs>&);
// The experts' FP8 products, with each single scale on a 16-byte boundary, where cuBLASLt can apply it.
std::vector<GemmArgs> with_padded_scales(const Context&, std::vector<GemmArgs>);
// Returns how the path's products differ from the fp32 kernel's; empty if they don't. It waits for the GPU,
// and throws `OutOfMemory` if there is no room to find out.
std::string self_check(Path);

}  // namespace fp4::gpu
