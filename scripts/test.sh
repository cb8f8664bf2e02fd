#!/bin/sh
# Installs the project into .venv (or $VENV) and runs the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
VENV="${VENV:-.venv}"
[ -x "$VENV/bin/python" ] || python3 -m venv "$VENV"
"$VENV/bin/python" -m pip install --quiet --editable ".[dev]"
exec "$VENV/bin/python" -m pytest -n 2 --dist=loadfile "$@"
