#!/usr/bin/env bash
# Installs tfdist if need be, and runs one task of a cluster: launch/task.sh JOB INDEX [CONFIG] [key=value ...]
# The cluster comes from `cluster` in the config, or from TF_CONFIG.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
if [ $# -lt 2 ]; then
  echo "usage: $0 chief|ps|worker|evaluator|learner INDEX [CONFIG] [key=value ...]" >&2
  exit 2
fi
prepare plot
exec "$python" -m tfdist task --job "$1" --index "$2" "${@:3}"
