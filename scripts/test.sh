#!/usr/bin/env bash
# Installs everything, then runs the tests. Arguments go to pytest: scripts/test.sh tests/ops -k nvfp4
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh cpu,nlp,test
# Many tests start Python processes, each of which would otherwise compile the package again.
unset PYTHONDONTWRITEBYTECODE
# Whole files to each worker, since the tests of one file share their launches. tests/conftest.py orders them.
exec python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
