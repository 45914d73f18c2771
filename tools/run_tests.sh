#!/usr/bin/env bash
# Sets up .venv-X.Y if necessary, and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup_env.sh"
cd "$(dirname "$0")/.."
pytest --numprocesses=2 --dist=worksteal "$@"
