#!/usr/bin/env bash
# Installs everything, then runs the tests. Arguments go to pytest: scripts/test.sh tests/ops -k nvfp4
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh cpu,nlp,test
exec python -m pytest "$@"
