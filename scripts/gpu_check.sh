#!/usr/bin/env bash
# Everything that needs a GPU, on a host with nvcc, torch and pybind11. It needs no Paddle. See docs/gpu.md.
# Usage: scripts/gpu_check.sh [build] [test] [sanitize] [bench] [train]; all of them by default.
# Logs go to $OUT, or build/gpu-check. A stage that fails does not stop the later ones, unless it is the build.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-build/gpu-check}
export REQUIRE_GPU=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
pytest=("$python" -m pytest -q --confcutdir=tests/gpu)

stage_build() {
  PADDLE_FP4_BUILD_CUDA=1 "$python" setup.py build_ext --inplace
}

stage_test() {
  "${pytest[@]}" tests/gpu -k "not emulator and not test_scripts"
}

stage_sanitize() {
  local tool tests status=0
  for tool in memcheck racecheck synccheck initcheck; do
    # memcheck takes every case. The slower tools take the steps, and the kernels that share the most.
    tests="real_gpu and (steps or by_token or every_granularity or delayed) and not misaligned"
    [[ $tool == memcheck ]] && tests=real_gpu
    # Each buffer is an allocation of its own, so that the tools know where it ends.
    SANITIZED=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
      "${pytest[@]}" --timeout=0 tests/gpu/test_{quantize,casts,arithmetic,steps,optimizer}.py -k "$tests" || status=1
  done
  return $status
}

stage_bench() {
  local status=0
  "$python" -m scripts.bench_gpu || status=1
  "$python" -m scripts.bench_gpu_peer || status=1
  "$python" -m scripts.bench_gpu_optimizer || status=1
  return $status
}

stage_train() {
  "$python" -m scripts.train_gpu
}

stages=("$@")
((${#stages[@]})) || stages=(build test sanitize bench train)
for stage in "${stages[@]}"; do
  if ! declare -F "stage_$stage" >/dev/null; then
    echo "There is no stage named '$stage'. The stages are: build test sanitize bench train." >&2
    exit 2
  fi
done
if ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())" 2>/dev/null; then
  echo "$python has no torch, or its torch finds no GPU. Without one, run: pytest tests/gpu" >&2
  exit 2
fi

mkdir -p "$out"
summary=() failed=0
for stage in "${stages[@]}"; do
  if "stage_$stage" 2>&1 | tee "$out/$stage.log"; then
    summary+=("$stage: passed")
  else
    summary+=("$stage: FAILED, see $out/$stage.log") failed=1
    [[ $stage == build ]] && break
  fi
done
printf '%s\n' "" "${summary[@]}"
exit $failed
