#!/usr/bin/env bash
# Sets up .venv-X.Y if necessary, and runs `fgreg demo`. Arguments go to it.
set -euo pipefail
source "$(dirname "$0")/setup_env.sh"
fgreg demo "$@"
