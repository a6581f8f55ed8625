#!/usr/bin/env bash
# Installs the development tools if need be, then lints, checks types and tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
prepare dev --no-compile # most of what the tools hold is never imported
cd "$root"
# Hundreds of processes start, and each would otherwise compile the sources again.
unset PYTHONDONTWRITEBYTECODE
"$python" -m ruff check .
"$python" -m ruff format --check .
"$(dirname "$python")/lint-imports" --no-cache >/dev/null || "$(dirname "$python")/lint-imports" --no-cache
"$python" -m mypy
# A third process keeps 2 cores busy while a test waits for a timeout.
exec "$python" -m pytest --numprocesses 3 "$@"
