#!/usr/bin/env bash
# Installs tfdist if need be, and trains: launch/run.sh CONFIG [key=value ...]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
if [ $# -eq 0 ]; then
  echo "usage: $0 CONFIG [key=value ...]    for example: $0 configs/cartpole.yaml" >&2
  exit 2
fi
prepare plot
exec "$python" -m tfdist train "$@"
