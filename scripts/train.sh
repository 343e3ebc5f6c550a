#!/usr/bin/env bash
# Installs everything, then trains a small Llama in FP4 on two tensor- and sequence-parallel ranks.
# Arguments go to `paddle-fp4 train`: scripts/train.sh --recipe nvfp4 --data book.txt
set -euo pipefail
source "$(dirname "$0")/setup.sh" cpu,nlp

# Each rank needs a GPU of its own.
gpus=$(python -W ignore -c 'import paddle; print(paddle.device.cuda.device_count())' 2>/dev/null | tail -n 1)
exec paddle-fp4 train "$@" $([[ $gpus == 1 || " $*" == *" --nproc"* ]] || echo --nproc=2)
