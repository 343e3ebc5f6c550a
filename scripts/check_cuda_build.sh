#!/usr/bin/env bash
# Installs the package with its CUDA code for every supported GPU, and checks the GPU binding on the result.
# It needs nvcc and no GPU. The checkout gains the CUDA library, and its other libraries stay as they are,
# so tests may run meanwhile.
set -euo pipefail
cd "$(dirname "$0")/.."

target=build/with-cuda
rm -rf $target
PADDLE_FP4_BUILD_CUDA=1 pip install --no-deps --target $target .
mv $target/paddle_fp4/custom_ops/libpaddle_fp4_cuda.so paddle_fp4/custom_ops/
scripts/check_gpu_binding.sh
