#!/usr/bin/env bash
# Runs tests/formers in .venv-formers, as scripts/test.sh runs the other tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup_formers.sh
unset PYTHONDONTWRITEBYTECODE
exec .venv-formers/bin/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder tests/formers "$@"
