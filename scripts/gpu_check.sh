#!/usr/bin/env bash
# Everything that needs a GPU, on a host with nvcc and torch. It needs no Paddle. docs/gpu.md lists the stages.
# Usage: [WHEELS=folder] scripts/gpu_check.sh [COMMAND | STAGE ...]; every stage by default.
# Logs go to $OUT, or build/gpu-check. A stage that fails does not stop the later ones, unless they need it.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
out=${OUT:-build/gpu-check}
packages=$PWD/build/gpu-packages
export REQUIRE_GPU=1 PYTHONUNBUFFERED=1
export PYTHONPATH="$PWD:$packages${PYTHONPATH:+:$PYTHONPATH}" PATH="$packages/bin:$PATH"
pytest=("$python" -m pytest -q --confcutdir=tests/gpu)
# What a host that is set up for work with torch lacks, and what it usually has.
carried=(nvidia-cutlass==4.2.0.0 torchao==0.17.0)
usual=(ninja pybind11 filelock ml_dtypes)
testing=(pytest pytest-timeout)
sanitizers=(memcheck racecheck synccheck initcheck)
everything=(install build test large speed profile schedule peer "${sanitizers[@]}" kernels layers tiles train)
# The most useful first. Each starts with `install` and `build`, and ends within ten minutes.
declare -A commands=([correctness]="test large" [performance]="speed profile" [convergence]=schedule)
command_seconds=560

# Wheels with no compiled code, so that they suit the host's Python and processor, whatever this machine's are.
stage_download() {
  "$python" -m pip download -q -d "${WHEELS:?set it to the folder for the wheels}" --no-deps \
    --only-binary=:all: --platform any "${carried[@]}"
}

# Prints those of the requirements that are not met.
lacking() {
  "$python" - "$@" <<'END'
import sys
from importlib.metadata import distributions

for requirement in sys.argv[1:]:
    name, _, version = requirement.partition("==")
    found = next(iter(distributions(name=name)), None)
    if found is None or version not in ("", found.version):
        print(requirement)
END
}

# Takes one of pip's options, and then the requirements.
install_lacking() {
  local found wanted
  found=$(lacking "${@:2}") || return
  [[ $found ]] || return 0
  mapfile -t wanted <<<"$found"
  "$python" -m pip install -q --upgrade --no-compile --target "$packages" "$1" \
    ${WHEELS:+--no-index --find-links "$WHEELS"} "${wanted[@]}" && return
  [[ ${WHEELS:-} ]] || return 1
  local version
  version=$("$python" -c "import platform; print(platform.python_version())")
  echo "This host lacks ${wanted[*]}. To add their wheels, run this where there is a network:" >&2
  echo "pip download -d $WHEELS --only-binary=:all: --python-version $version $1 ${wanted[*]}" >&2
  return 1
}

stage_install() {
  # Dependencies of the second set would bring another torch or NumPy. It goes last, as each replaces bin/.
  install_lacking --prefer-binary "${testing[@]}" && install_lacking --no-deps "${carried[@]}" "${usual[@]}"
}

# For this host's card alone.
stage_build() {
  PADDLE_FP4_BUILD_CUDA=1 "$python" - <<'END'
from pathlib import Path

import torch

import native_build

major, minor = torch.cuda.get_device_capability()
native_build.build(Path("build/native"), native_build.SOURCES, 10 * major + minor)
END
}

stage_speed() { "$python" -m benchmarks.gpu.speed linear; }
stage_profile() { "$python" -m benchmarks.gpu.speed experts profile; }
stage_test() { "${pytest[@]}" tests/gpu -k real_gpu --ignore=tests/gpu/test_real_gpu.py; }
stage_large() { "${pytest[@]}" tests/gpu/test_real_gpu.py; }
stage_peer() { "${pytest[@]}" tests/gpu/test_peer.py -k torch_cuda && "$python" -m benchmarks.gpu.peer; }
stage_layers() { "$python" -m benchmarks.gpu.speed tokens recipes mlp block; }
stage_train() { "$python" -m benchmarks.gpu.train; }
stage_schedule() { "$python" -m benchmarks.gpu.train --size 109m --recipes schedule; }

stage_kernels() {
  "$python" -m benchmarks.gpu.speed gemms accumulation clamping kernels wire &&
    "$python" -m benchmarks.gpu.optimizer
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
  mkdir -p $copy && cp -pr paddle_fp4 harness benchmarks ./*.py pyproject.toml README.md $copy && cd $copy &&
    NVCC_APPEND_FLAGS=-DFP4_PROMOTED_COLS=192 stage_build && "$python" -m benchmarks.gpu.speed gemms
}

if [[ ${1:-} == --stage ]]; then
  "stage_$2"
  exit
fi

stages=()
deadline=
if (($# == 0)); then
  set -- "${everything[@]}"
elif [[ $# == 1 && $1 && ${commands[$1]:-} ]]; then
  read -ra own <<<"${commands[$1]}"
  set -- install build "${own[@]}"
  [[ ${STAGE_SECONDS:-} ]] || deadline=$command_seconds
fi
for stage in "$@"; do
  if [[ $stage == sanitize ]]; then
    stages+=("${sanitizers[@]}")
  elif [[ $stage == bench ]]; then
    stages+=(speed profile kernels layers)
  elif declare -F "stage_$stage" >/dev/null; then
    stages+=("$stage")
  else
    echo "There is no stage named '$stage'. The stages are: download ${everything[*]}." >&2
    echo "Or give one command alone: correctness, performance or convergence." >&2
    exit 2
  fi
done

mkdir -p "$out"
summary=() failed=0 gpu_found=
for stage in "${stages[@]}"; do
  if [[ ! $stage =~ ^(download|install)$ && ! $gpu_found ]]; then
    if ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())" 2>/dev/null; then
      echo "$python has no torch, or its torch finds no GPU. Without one, run: pytest tests/gpu" >&2
      exit 2
    fi
    gpu_found=1
  fi
  began=$SECONDS limit=${STAGE_SECONDS:-480}
  if [[ $deadline ]] && ((deadline - began < limit)); then
    limit=$((deadline - began))
    ((limit > 0)) || { summary+=("$stage: NOT RUN, for want of time") && failed=1 && continue; }
  fi
  # `timeout` gives the stage a process group of its own, which Ctrl-C would not reach. On SIGINT, pytest
  # still reports the failures so far.
  timeout --signal INT --kill-after 15 "$limit" scripts/gpu_check.sh --stage "$stage" \
    > >(tee "$out/$stage.log") 2>&1 &
  trap 'kill $!; exit 130' INT TERM
  wait $!
  status=$?
  if ((status == 0)); then
    summary+=("$stage: passed in $((SECONDS - began)) s")
    continue
  elif ((status == 124 || SECONDS - began > limit)); then
    summary+=("$stage: STOPPED after $limit s; STAGE_SECONDS gives it longer")
  else
    summary+=("$stage: FAILED, see $out/$stage.log")
  fi
  failed=1
  [[ $stage == install || $stage == build ]] && break
done
printf '%s\n' "" "${summary[@]}"
exit $failed
