#!/usr/bin/env bash
# Runs the fast tests on other dependencies than CI's: versions.sh lowest|highest|without-litert [pytest arguments]
# PYTHON names the interpreter. Each case gets an environment of its own, in TFDIST_PEERS or .peers.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
case=${1:-}
[[ $case =~ ^(lowest|highest|without-litert)$ ]] || { echo "Usage: $0 lowest|highest|without-litert" >&2; exit 2; }
venv=${TFDIST_PEERS:-.peers}/$case
unset PYTHONDONTWRITEBYTECODE

"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet uv
install=("$venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" --editable '.[dev]')
if [[ $case == lowest ]]; then
  # Each lower bound outside the test tools, as an exact pin.
  sed -n '/^install_requires/,/^dev =/s/^ \+\([A-Za-z][^>]*\)>=\([0-9.]*\).*/\1==\2/p' setup.cfg >"$venv/pins.txt"
  "${install[@]}" --requirements "$venv/pins.txt"
else
  "${install[@]}"
  [[ $case == highest ]] || "$venv/bin/pip" uninstall --quiet --yes ai-edge-litert
fi
exec "$venv/bin/python" -m pytest --numprocesses 2 "${@:2}"
