#!/usr/bin/env bash
# Builds and loads the Paddle binding against PyPI's paddlepaddle-gpu, in a throw-away environment.
# It needs no GPU. Build the libraries first: python setup.py build_ext --inplace.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work/venv"
echo "Installing paddlepaddle-gpu 2.6.2 (760 MB)."
"$work/venv/bin/pip" install --no-compile paddlepaddle-gpu==2.6.2 "numpy<2" setuptools filelock ml_dtypes \
  >"$work/pip.log" 2>&1 || { cat "$work/pip.log"; exit 1; }
PADDLE_FP4_CACHE="$work/cache" "$work/venv/bin/python" -m tests.gpu.binding_check
