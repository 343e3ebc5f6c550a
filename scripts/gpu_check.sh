#!/usr/bin/env bash
# Everything that needs a GPU, on a host with nvcc and torch. It needs no Paddle. docs/gpu.md lists the stages.
# Usage: [WHEELS=folder] scripts/gpu_check.sh [STAGE ...]; all of them by default.
# Logs go to $OUT, or build/gpu-check. A stage that fails does not stop the later ones, unless they need it.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
out=${OUT:-build/gpu-check}
limit=${STAGE_SECONDS:-480}
packages=$PWD/build/gpu-packages
export REQUIRE_GPU=1 PYTHONPATH="$PWD:$packages${PYTHONPATH:+:$PYTHONPATH}" PATH="$packages/bin:$PATH"
pytest=("$python" -m pytest -q --confcutdir=tests/gpu)
# Installed without their dependencies, which would bring another torch or NumPy.
needed=(setuptools ninja pybind11 filelock ml_dtypes nvidia-cutlass==4.2.0.0 torchao==0.17.0)
testing=(pytest pytest-timeout)
sanitizers=(memcheck racecheck synccheck initcheck)
everything=(install build speed test large peer "${sanitizers[@]}" kernels layers tiles train schedule)

stage_download() {
  local download=("$python" -m pip download -q -d "${WHEELS:?set it to the folder for the wheels}")
  "${download[@]}" --no-deps "${needed[@]}" && "${download[@]}" "${testing[@]}"
}

stage_install() {
  local install=("$python" -m pip install -q --target "$packages" ${WHEELS:+--no-index --find-links "$WHEELS"})
  rm -rf "$packages"
  "${install[@]}" --no-deps "${needed[@]}" && "${install[@]}" "${testing[@]}"
}

stage_build() { PADDLE_FP4_BUILD_CUDA=1 "$python" setup.py build_ext --inplace; }
stage_speed() { "$python" -m scripts.bench_gpu linear; }
stage_test() { "${pytest[@]}" tests/gpu -k "not emulator" --ignore=tests/gpu/test_{scripts,real_gpu,peer}.py; }
stage_large() { "${pytest[@]}" tests/gpu/test_real_gpu.py; }
stage_peer() { "${pytest[@]}" tests/gpu/test_peer.py -k torch_cuda && "$python" -m scripts.bench_gpu_peer; }
stage_layers() { "$python" -m scripts.bench_gpu tokens recipes mlp experts block; }
stage_train() { "$python" -m scripts.train_gpu; }
stage_schedule() { "$python" -m scripts.train_gpu --size 109m --recipes schedule; }

stage_kernels() {
  "$python" -m scripts.bench_gpu profile gemms accumulation clamping kernels &&
    "$python" -m scripts.bench_gpu_optimizer
}

# Only the second set of tests is large enough to reach Hopper's wide FP8 kernel.
sanitize() {
  # Each buffer is an allocation of its own, so that the tools know where it ends.
  SANITIZED=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 "${pytest[@]}" \
    --timeout=0 tests/gpu/test_{quantize,casts,arithmetic,steps,experts,optimizer,real_gpu}.py \
    -k "(real_gpu and not test_real_gpu and not one_sign and ($2)) or (tma_epilogues and no_spare)"
}
# The slower tools take the steps, and the kernels that share the most.
sharing="(steps or by_token or every_granularity or delayed) and not misaligned"
stage_memcheck() { sanitize memcheck real_gpu; }
stage_racecheck() { sanitize racecheck "$sharing"; }
stage_synccheck() { sanitize synccheck "$sharing"; }
stage_initcheck() { sanitize initcheck "$sharing"; }

# In a copy, so that a stage that is cut short leaves no other kernel behind.
stage_tiles() {
  local copy=build/gpu-tiles
  mkdir -p $copy && cp -pr paddle_fp4 harness scripts ./*.py pyproject.toml README.md $copy && cd $copy &&
    NVCC_APPEND_FLAGS=-DFP4_PROMOTED_COLS=192 stage_build && "$python" -m scripts.bench_gpu gemms
}

if [[ ${1:-} == --stage ]]; then
  "stage_$2"
  exit
fi

stages=()
(($#)) || set -- "${everything[@]}"
for stage in "$@"; do
  if [[ $stage == sanitize ]]; then
    stages+=("${sanitizers[@]}")
  elif [[ $stage == bench ]]; then
    stages+=(speed kernels layers)
  elif declare -F "stage_$stage" >/dev/null; then
    stages+=("$stage")
  else
    echo "There is no stage named '$stage'. The stages are: download ${everything[*]}." >&2
    exit 2
  fi
done

mkdir -p "$out"
summary=() failed=0 gpu_found=
for stage in "${stages[@]}"; do
  if [[ ! $stage =~ ^(download|install|build)$ && ! $gpu_found ]]; then
    if ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())" 2>/dev/null; then
      echo "$python has no torch, or its torch finds no GPU. Without one, run: pytest tests/gpu" >&2
      exit 2
    fi
    gpu_found=1
  fi
  SECONDS=0
  # `timeout` gives the stage a process group of its own, which Ctrl-C would not reach.
  timeout "$limit" scripts/gpu_check.sh --stage "$stage" > >(tee "$out/$stage.log") 2>&1 &
  trap 'kill $!; exit 130' INT TERM
  wait $!
  case $? in
    0) summary+=("$stage: passed in $SECONDS s") && continue ;;
    124) summary+=("$stage: STOPPED after $limit s; STAGE_SECONDS gives it longer") ;;
    *) summary+=("$stage: FAILED, see $out/$stage.log") ;;
  esac
  failed=1
  [[ $stage == install || $stage == build ]] && break
done
printf '%s\n' "" "${summary[@]}"
exit $failed
