#!/bin/sh
# Installs this checkout for the runner's own architecture, and runs a stage of ci/stage.py with it.
set -eu
cd "$(dirname "$0")/.."
python3 -m venv .venv
env -u KILN_SSH_KEY .venv/bin/python -m pip install --quiet .
exec .venv/bin/python ci/stage.py "$@"
