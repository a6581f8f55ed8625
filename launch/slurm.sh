#!/usr/bin/env bash
# Trains, or sweeps, on Slurm: sbatch --ntasks 9 --cpus-per-task 4 --time 4:00:00 launch/slurm.sh CONFIG [key=value ...]
# Task 0 is the chief, and each of the others runs a worker process on each of its CPUs. Shortly before the time limit
# the job saves and goes back into the queue, and then resumes.
#
# TFDIST_PYTHON  a Python that has tfdist, at the same path on every node (default: python3)
# TFDIST_TOKEN   the run's token (default: ~/.tfdist/token on the first node)
#
#SBATCH --job-name tfdist
#SBATCH --ntasks 3
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal B:USR1@120
set -euo pipefail

python=${TFDIST_PYTHON:-python3}

# Waits for the tasks to end. A save that hangs is given up just before the time limit, so that the job still comes back.
wait_for_the_save() {
  while kill -0 "$step" 2>/dev/null; do
    case $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %L 2>/dev/null) in 0:[01]? | INVALID) return ;; esac
    sleep 2
  done
}

# Every task gets this node's token, since the nodes may not share a home.
if [ -z "${TFDIST_TOKEN:-}" ]; then
  unset TFDIST_TOKEN
  TFDIST_TOKEN=$("$python" -c 'from tfdist.cluster.wire.token import find_token; print(find_token(None).text)')
fi
export TFDIST_TOKEN

# The signal ends the `wait` below.
time_is_short=false
trap 'time_is_short=true' USR1

# --export hands the token on, whatever sbatch was told. The next two keep a worker's exit from killing a chief that saves.
srun --export=ALL --kill-on-bad-exit=0 --wait=0 --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
  "$python" -m tfdist task "$@" &
step=$!
wait "$step" && exit 0 || code=$?
$time_is_short || exit "$code"

# A requeue kills the tasks after Slurm's KillWait, which a large save outlasts. So the tasks are stopped first.
scancel --signal=TERM "$SLURM_JOB_ID" || true
wait_for_the_save
if ! kill -0 "$step" 2>/dev/null && wait "$step"; then exit 0; fi # the run has finished meanwhile
scontrol requeue "$SLURM_JOB_ID"
