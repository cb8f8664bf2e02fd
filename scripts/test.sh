#!/bin/sh
# Installs the project into .venv (or $VENV) and runs the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
VENV="${VENV:-.venv}"
[ -x "$VENV/bin/python" ] || python3 -m venv "$VENV"
"$VENV/bin/python" -m pip install --quiet --editable ".[dev]"
# The tests' models are tiny, so more threads would only wait for each other.
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 TF_NUM_INTRAOP_THREADS=1
exec "$VENV/bin/python" -m pytest -n 2 --dist=loadfile "$@"
