#!/usr/bin/env bash
# Makes .venv-formers, which has the extras cpu and formers: PaddleFormers and PaddleNLP can't share an
# environment. scripts/test_formers.sh runs this itself.
set -euo pipefail
cd "$(dirname "$0")/.."
# The first environment builds the native libraries into the checkout, where the second finds them.
source scripts/setup.sh cpu,nlp,test
requirements=$(
  python - <<'PYTHON'
from importlib.metadata import requires

from packaging.requirements import Requirement

for requirement in map(Requirement, requires("paddle-fp4")):
    marker, requirement.marker = requirement.marker, None
    if marker is None or any(marker.evaluate({"extra": extra}) for extra in ("cpu", "formers")):
        print(requirement)
PYTHON
)
[[ -x .venv-formers/bin/pip ]] || python -m venv .venv-formers
.venv-formers/bin/pip install --quiet --no-compile --requirement <(echo "$requirements") \
  pytest pytest-timeout "pytest-xdist>=3.8"
